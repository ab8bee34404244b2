// The register-blocked products that every kernel is made of.

// A panel is the columns of one tile. Tiles fill the registers: 24 sums of 32 with AVX-512, 12 of 16 with AVX2.
constexpr int kPanelVectors = kLanes == 16 ? 4 : kLanes == 8 ? 3 : 2;
constexpr int kPanel = kPanelVectors * kLanes;
constexpr int tile_rows(int vectors) {
  if (kLanes == 16) return vectors == 4 ? 6 : 8;
  return vectors == 1 ? 8 : vectors == 2 && kLanes == 8 ? 6 : 4;
}

// The operand that is broadcast a word at a time, so any strides will do.
struct Left {
  const Word* data;
  int64_t row, step;  // words between rows, and between terms of the sum
  int64_t group = 0;
};

// The operand that is read in whole vectors: its rows must be readable up to a multiple of kLanes.
struct Right {
  const Word* data;
  int64_t step;
  int64_t group = 0;
  int64_t panel = kPanel;  // words between panels; the default is a plain row-major matrix
};

// Memory that a later step will need, which a product fetches into the L2 cache a little at a time as it goes. The
// hardware's prefetcher only runs ahead of loads, so it rests while a product works on what is already in the cache.
struct Ahead {
  uintptr_t address = 0;
  int64_t step = 0;  // bytes for each word of each tile's sum
};

// out[i, j] (+)= Σ over groups and `depth` words of left[i, ·] · right[·, j]
struct Product {
  Left left;
  Right right;
  float* out;
  int64_t out_stride;
  int64_t rows, cols, depth;
  bool accumulate;
  int64_t groups = 1;
};

// The step that spreads `bytes` over a product of these sizes.
inline int64_t ahead_step(int64_t bytes, int64_t rows, int64_t cols, int64_t depth) {
  const int vectors = std::min<int64_t>(kPanelVectors, ceil_div(cols, kLanes));
  const int64_t steps = ceil_div(rows, tile_rows(vectors)) * ceil_div(cols, kPanel) * depth;
  return std::min<int64_t>(64, ceil_div(bytes, steps));
}

// The address need not be valid: a prefetch never faults.
template <class T>
M2A_INLINE Ahead ahead_of(const T* data, int64_t elements, int64_t step) {
  return {reinterpret_cast<uintptr_t>(data) + elements * sizeof(T), step};
}

// Memory to fetch during a product whose sizes the caller does not know.
struct Span {
  Span() = default;
  template <class T>
  Span(const T* data, int64_t first, int64_t count)
      : address(ahead_of(data, first, 0).address), bytes(data ? count * sizeof(T) : 0) {}

  // Share number `index` of `count`, spread over the product.
  Ahead during(const Product& product, int64_t index = 0, int64_t count = 1) const {
    if (!bytes) return {};
    return {address + bytes * index / count, ahead_step(bytes / count, product.rows, product.cols, product.depth)};
  }

  uintptr_t address = 0;
  int64_t bytes = 0;
};

// Stops the compiler from working out all of a tile's addresses ahead of the loop, and spilling them.
template <class T>
M2A_INLINE T* opaque(T* pointer) {
  asm volatile("" : "+r"(pointer));
  return pointer;
}

template <int kRows, int kVectors>
M2A_INLINE void multiply_tile(const Product& product, const Word* left, const Word* right, float* out, int64_t cols,
                              Ahead& ahead) {
  Vec sums[kRows][kVectors];
  M2A_UNROLL for (int i = 0; i < kRows; ++i) {
    M2A_UNROLL for (int j = 0; j < kVectors; ++j) sums[i][j] = Vec{};
  }
  const int64_t left_row = product.left.row, left_step = product.left.step, right_step = product.right.step;
  // Loops that run at least once let the compiler keep the sums in registers from start to end.
  int64_t groups = product.groups;
  do {
    const Word* a = left;
    const Word* b = right;
    int64_t remaining = product.depth;
    do {
      Vec row[kVectors];
      M2A_UNROLL for (int j = 0; j < kVectors; ++j) row[j] = read_whole<Vec>(b + j * kLanes);
      M2A_UNROLL for (int i = 0; i < kRows; ++i) {
        const Vec word = broadcast(a + i * left_row);
        M2A_UNROLL for (int j = 0; j < kVectors; ++j) sums[i][j] = multiply_add(word, row[j], sums[i][j]);
      }
      __builtin_prefetch(reinterpret_cast<const void*>(ahead.address), 0, 2);
      ahead.address += ahead.step;
      a += left_step;
      b += right_step;
    } while (--remaining);
    left += product.left.group;
    right += product.right.group;
  } while (--groups);

  const int64_t out_stride = product.out_stride, tail = cols - (kVectors - 1) * kLanes;
  if (product.accumulate) {
    const float* old = out;
    M2A_UNROLL for (int i = 0; i < kRows; ++i, old += out_stride) {
      old = opaque(old);
      M2A_UNROLL for (int j = 0; j + 1 < kVectors; ++j) sums[i][j] += read_whole<Vec>(old + j * kLanes);
      sums[i][kVectors - 1] += load(old + (kVectors - 1) * kLanes, tail);
    }
  }
  M2A_UNROLL for (int i = 0; i < kRows; ++i, out += out_stride) {
    out = opaque(out);
    M2A_UNROLL for (int j = 0; j + 1 < kVectors; ++j) store_whole(out + j * kLanes, sums[i][j]);
    store(out + (kVectors - 1) * kLanes, sums[i][kVectors - 1], tail);
  }
}

template <int kVectors, int kRows = tile_rows(kVectors)>
__attribute__((noinline)) uintptr_t multiply_panel(const Product& product, int64_t row, const Word* right, float* out,
                                                   int64_t cols, Ahead ahead) {
  for (; row + kRows <= product.rows; row += kRows) {
    multiply_tile<kRows, kVectors>(product, product.left.data + row * product.left.row, right,
                                   out + row * product.out_stride, cols, ahead);
  }
  if constexpr (kRows > 1) {
    constexpr int kFewer = kRows > 4 ? 4 : kRows / 2;
    if (row < product.rows) return multiply_panel<kVectors, kFewer>(product, row, right, out, cols, ahead);
  }
  return ahead.address;
}

inline void multiply(const Product& product, Ahead ahead = {}) {
  if (!ahead.step) ahead.address = reinterpret_cast<uintptr_t>(&product);
  const Word* right = product.right.data;
  for (int64_t col = 0; col < product.cols; col += kPanel, right += product.right.panel) {
    const int64_t cols = std::min<int64_t>(kPanel, product.cols - col);
    float* out = product.out + col;
    if (cols <= kLanes) {
      ahead.address = multiply_panel<1>(product, 0, right, out, cols, ahead);
    } else if (cols <= 2 * kLanes) {
      ahead.address = multiply_panel<2>(product, 0, right, out, cols, ahead);
    } else if (cols <= 3 * kLanes) {
      ahead.address = multiply_panel<std::min(3, kPanelVectors)>(product, 0, right, out, cols, ahead);
    } else {
      ahead.address = multiply_panel<kPanelVectors>(product, 0, right, out, cols, ahead);
    }
  }
}

struct Words {
  const Word* data;
  int64_t stride;
};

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

// The machine's peak, as benchmarks measure it: one tile's multiply-adds with no memory traffic.
inline double spin(int64_t steps) {
  constexpr int kSums = kLanes == 16 ? 24 : 12;
  const int workers = workers_for(steps * kSums * kLanes);
  run_workers(workers, [steps](int worker) {
    volatile float unknown = worker;
    const Vec factor = Vec{} + unknown;
    Vec sums[kSums];
    M2A_UNROLL for (int i = 0; i < kSums; ++i) sums[i] = Vec{} + unknown;
    for (int64_t step = 0; step < steps; ++step) {
      M2A_UNROLL for (int i = 0; i < kSums; ++i) sums[i] = multiply_add(sums[i], factor, sums[i]);
    }
    M2A_UNROLL for (int i = 0; i < kSums; ++i) unknown = sums[i][0];
  });
  return 2.0 * kPerWord * kLanes * kSums * steps * workers;
}
