// Products with one long side and one of a few elements, and the transposition that they need.
//
// A tile of `multiply` would spend more on its start and end than on so short a sum. Here one vector of each row of
// the factor, or of its gradient, stays in registers while the tokens go by.

// Calls body with `side` as a constant if vectors can be dealt out to that many, and otherwise with 0.
template <class Body>
M2A_INLINE void with_side(int64_t side, Body body) {
  if (side == 2) return body(std::integral_constant<int, 2>());
  if (side == 4) return body(std::integral_constant<int, 4>());
  if (side == 8) return body(std::integral_constant<int, 8>());
  body(std::integral_constant<int, 0>());
}

// Transposes each of `count` matrices of [length, side] into `side` rows of `to`, which are written in whole vectors.
template <class T>
__attribute__((noinline)) void to_long_rows(const T* from, int64_t count, int64_t length, int64_t side, float* to,
                                            int64_t stride) {
  with_side(side, [&](auto constant) __attribute__((always_inline)) {
    constexpr int kSide = constant;
    for (int64_t matrix = 0; matrix < count; ++matrix, from += length * side, to += side * stride) {
      int64_t i = 0;
      if constexpr (kSide > 0) {
        for (; i + kLanes <= length; i += kLanes) {
          Vec rows[kSide];
          M2A_UNROLL for (int k = 0; k < kSide; ++k) rows[k] = load(from + i * kSide + k * kLanes, kLanes);
          unzip(rows, kEachLane);
          M2A_UNROLL for (int k = 0; k < kSide; ++k) store_whole(to + k * stride + i, rows[k]);
        }
      }
      if (i < length) copy_transposed<T, false>(dense(from + i * side, length - i, side), to + i, stride);
    }
  });
}

// The reverse, which adds to `to` or overwrites it.
__attribute__((noinline)) inline void from_long_rows(const float* from, int64_t stride, int64_t count, int64_t length,
                                                     int64_t side, float* to, bool accumulate) {
  with_side(side, [&](auto constant) __attribute__((always_inline)) {
    constexpr int kSide = constant;
    for (int64_t matrix = 0; matrix < count; ++matrix, from += side * stride, to += length * side) {
      int64_t i = 0;
      if constexpr (kSide > 0) {
        for (; i + kLanes <= length; i += kLanes) {
          Vec rows[kSide];
          M2A_UNROLL for (int k = 0; k < kSide; ++k) rows[k] = read_whole<Vec>(from + k * stride + i);
          zip(rows, kEachLane);
          M2A_UNROLL for (int k = 0; k < kSide; ++k) {
            float* out = to + i * kSide + k * kLanes;
            store_whole(out, accumulate ? rows[k] + read_whole<Vec>(out) : rows[k]);
          }
        }
      }
      for (int64_t k = 0; k < side && i < length; ++k) {
        for (int64_t j = i; j < length; ++j) {
          to[j * side + k] = from[k * stride + j] + (accumulate ? to[j * side + k] : 0);
        }
      }
    }
  });
}

// Rows go four at a time. If *zipped*, they lie in memory as one matrix of [cols, 4], and cols is in whole vectors.
constexpr int kQuad = 4;

struct Thin {
  Words small;  // [rows, rank], in words along the side that is summed
  int64_t rows, rank, cols;
  int64_t stride;         // between the rows of `in` or `out`; `cols` if they are zipped
  int64_t factor_stride;  // between the factor's rows, which have whole vectors
};

// out [rows, cols] (+)= small · factor [rank, cols], from the factor's row `done` on. `rank` counts words.
template <bool kZipped, int kRank = 8>
__attribute__((noinline)) void spread(const Thin thin, const Word* factor, float* out, bool accumulate,
                                      int64_t done = 0) {
  for (; done + kRank <= thin.rank; done += kRank, accumulate = true) {
    for (int64_t col = 0; col < thin.cols; col += kLanes) {
      const int64_t count = kZipped ? kLanes : thin.cols - col;
      Vec held[kRank];
      M2A_UNROLL for (int u = 0; u < kRank; ++u) {
        held[u] = read_whole<Vec>(factor + (done + u) * thin.factor_stride + col);
      }
      const Word* small = thin.small.data + done;
      float* to = out + col * (kZipped ? kQuad : 1);
      const auto step = [&](auto constant) __attribute__((always_inline)) {
        constexpr int kRows = constant;
        Vec sums[kRows];
        M2A_UNROLL for (int i = 0; i < kRows; ++i, small += thin.small.stride) {
          small = opaque(small);
          sums[i] = Vec{};
          M2A_UNROLL for (int u = 0; u < kRank; ++u) sums[i] = multiply_add(held[u], broadcast(small + u), sums[i]);
        }
        if constexpr (kZipped) zip(sums, kEachLane);
        if (accumulate) {
          M2A_UNROLL for (int i = 0; i < kRows; ++i) sums[i] += load(to + i * (kZipped ? kLanes : thin.stride), count);
        }
        M2A_UNROLL for (int i = 0; i < kRows; ++i) store(to + i * (kZipped ? kLanes : thin.stride), sums[i], count);
        to += kRows * thin.stride;
      };
      int64_t rows = thin.rows;
      for (; rows >= kQuad; rows -= kQuad) step(std::integral_constant<int, kQuad>());
      for (; !kZipped && rows > 0; --rows) step(std::integral_constant<int, 1>());
    }
  }
  if constexpr (kRank > 1) {
    if (done < thin.rank) spread<kZipped, kRank / 2>(thin, factor, out, accumulate, done);
  }
}

// grad [rank, cols] (+)= smallᵀ · in [rows, cols], from the gradient's row `done` on
template <bool kZipped, class T, int kRank = 8>
__attribute__((noinline)) void collect(const Thin thin, const T* in, float* grad, bool accumulate, int64_t done = 0) {
  for (; done + kRank <= thin.rank; done += kRank) {
    for (int64_t col = 0; col < thin.cols; col += kLanes) {
      const int64_t count = kZipped ? kLanes : thin.cols - col;
      Vec sums[kRank];
      M2A_UNROLL for (int u = 0; u < kRank; ++u) sums[u] = Vec{};
      const Word* small = thin.small.data + done;
      const T* from = in + col * (kZipped ? kQuad : 1);
      const auto step = [&](auto constant) __attribute__((always_inline)) {
        constexpr int kRows = constant, kWords = words(kRows);
        Vec values[kWords];
        M2A_UNROLL for (int i = 0; i < kWords; ++i) {
          values[i] = kZipped ? words_along(from + i * kPerWord * kLanes, kPerWord * kLanes, 1)
                              : words_down(from + i * kPerWord * thin.stride, thin.stride, kRows > 1, count, 1);
        }
        if constexpr (kZipped) unzip(values, kEachLane);
        M2A_UNROLL for (int i = 0; i < kWords; ++i, small += thin.small.stride) {
          small = opaque(small);
          M2A_UNROLL for (int u = 0; u < kRank; ++u) sums[u] = multiply_add(values[i], broadcast(small + u), sums[u]);
        }
        from += kRows * thin.stride;
      };
      int64_t rows = thin.rows;
      for (; rows >= kQuad; rows -= kQuad) step(std::integral_constant<int, kQuad>());
      for (; !kZipped && rows >= kPerWord; rows -= kPerWord) step(std::integral_constant<int, kPerWord>());
      if (!kZipped && rows > 0) step(std::integral_constant<int, 1>());
      M2A_UNROLL for (int u = 0; u < kRank; ++u) {
        float* to = grad + (done + u) * thin.factor_stride + col;
        store_whole(to, accumulate ? sums[u] + read_whole<Vec>(to) : sums[u]);
      }
    }
  }
  if constexpr (kRank > 1) {
    if (done < thin.rank) collect<kZipped, T, kRank == 8 ? 4 : 1>(thin, in, grad, accumulate, done);
  }
}

// A tile of `multiply_rows` has one sum for each lane.
constexpr int kDotCols = 4, kDotRows = kLanes / kDotCols;

// out[i, j] = Σ over `depth` words of left[i, ·] · right[j, ·], for too few columns to fill a vector: here the lanes
// lie along the sum. `out` is written in whole tiles, and its stride is `cols` rounded up to them.
__attribute__((noinline)) inline void multiply_rows(Words left, int64_t rows, Words right, int64_t cols, int64_t depth,
                                                    float* out, Ahead ahead) {
  const int64_t out_stride = round_up(cols, kDotCols);
  for (int64_t row = 0; row < rows; row += kDotRows) {
    for (int64_t col = 0; col < cols; col += kDotCols) {
      const Word *a[kDotRows], *b[kDotCols];
      Vec sums[kLanes];
      M2A_UNROLL for (int i = 0; i < kDotRows; ++i) a[i] = left.data + std::min(row + i, rows - 1) * left.stride;
      M2A_UNROLL for (int j = 0; j < kDotCols; ++j) b[j] = right.data + std::min(col + j, cols - 1) * right.stride;
      M2A_UNROLL for (int i = 0; i < kLanes; ++i) sums[i] = Vec{};
      const auto add_step = [&](int64_t at, int64_t count) __attribute__((always_inline)) {
        Vec column[kDotCols];
        M2A_UNROLL for (int j = 0; j < kDotCols; ++j) column[j] = load(b[j] + at, count);
        M2A_UNROLL for (int i = 0; i < kDotRows; ++i) {
          const Vec words = load(a[i] + at, count);
          M2A_UNROLL for (int j = 0; j < kDotCols; ++j) {
            sums[i * kDotCols + j] = multiply_add(words, column[j], sums[i * kDotCols + j]);
          }
        }
      };
      int64_t at = 0;
      for (; at + kLanes <= depth; at += kLanes) {
        add_step(at, kLanes);
        M2A_UNROLL for (int i = 0; i < 2; ++i, ahead.address += ahead.step) {
          __builtin_prefetch(reinterpret_cast<const void*>(ahead.address), 0, 2);
        }
      }
      if (at < depth) add_step(at, depth - at);
      float tile[kLanes];
      store_whole(tile, sum_each(sums));
      M2A_UNROLL for (int i = 0; i < kDotRows; ++i) {
        __builtin_memcpy(out + (row + i) * out_stride + col, tile + i * kDotCols, kDotCols * sizeof(float));
      }
    }
  }
}

// As `ahead_step`, for `multiply_rows`.
inline int64_t rows_ahead_step(int64_t bytes, int64_t rows, int64_t cols, int64_t depth) {
  const int64_t steps = 2 * ceil_div(rows, kDotRows) * ceil_div(cols, kDotCols) * ceil_div(depth, kLanes);
  return std::min<int64_t>(64, ceil_div(bytes, steps));
}
