// Turning matrices of any dtype into the words that `multiply` reads.
//
// "Along" makes words from neighbours in a row, for a sum over columns. "Down" makes them from neighbours in a
// column, for a sum over rows. Where a word is one float the two are the same, and fp32 data needs no copy.

template <class T>
struct Matrix {
  const T* data;
  int64_t rows, cols, stride;

  const T* row(int64_t index) const { return data + index * stride; }
  Matrix part(int64_t first_row, int64_t row_count, int64_t first_col, int64_t col_count) const {
    return {row(first_row) + first_col, row_count, col_count, stride};
  }
};

template <class T>
Matrix<T> dense(const T* data, int64_t rows, int64_t cols) {
  return {data, rows, cols, cols};
}

// Calls body with `data` as a pointer to its dtype, which for a factor is float or the input's dtype T.
template <class T, class Pointer, class Body>
M2A_INLINE void with_factor(Dtype dtype, Pointer* data, Body body) {
  constexpr bool kConstant = std::is_const_v<Pointer>;
  if (dtype == Dtype::kFloat) {
    body(static_cast<std::conditional_t<kConstant, const float, float>*>(data));
  } else {
    body(static_cast<std::conditional_t<kConstant, const T, T>*>(data));
  }
}

template <class To, class From>
M2A_INLINE void convert(To* to, const From* from, int64_t count, float scale = 1) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) store(to + i, load(from + i, kLanes) * scale, kLanes);
  if (i < count) store(to + i, load(from + i, count - i) * scale, count - i);
}

M2A_INLINE void add(float* to, const float* from, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) {
    store(to + i, load(to + i, count - i) + load(from + i, count - i), count - i);
  }
}

// One vector of words from the next elements of a row, of which `count` remain.
template <class T>
M2A_INLINE Vec words_along(const T* from, int64_t count, float scale) {
#if M2A_PAIRS
  if (std::is_same_v<T, Bfloat16> && scale == 1) {
    return (Vec)_mm512_maskz_loadu_epi16(_bzhi_u32(~0u, count < 32 ? count : 32), from);
  }
  const Vec high = count > kLanes ? load(from + kLanes, count - kLanes) * scale : Vec{};
  return (Vec)_mm512_cvtne2ps_pbh(high, load(from, count) * scale);
#else
  return load(from, count) * scale;
#endif
}

// One vector of words from a row and, if `paired`, the one `stride` below it.
template <class T>
M2A_INLINE Vec words_down(const T* from, int64_t stride, bool paired, int64_t count, float scale) {
#if M2A_PAIRS
  if (std::is_same_v<T, Bfloat16> && scale == 1) {
    return (Vec)(widen(load_shorts(from, count)) | (paired ? (Bits)load(from + stride, count) : Bits{}));
  }
  const Vec below = paired ? load(from + stride, count) * scale : Vec{};
  const Bits interleave = lane_numbers() * 0x10001 + (kLanes << 16);
  return (Vec)_mm512_permutexvar_epi16((__m512i)interleave,
                                       (__m512i)_mm512_cvtne2ps_pbh(below, load(from, count) * scale));
#else
  return load(from, count) * scale;
#endif
}

// Writes [rows, words(cols)]. This and the next two fill each row with zeros up to a whole vector.
template <class T>
M2A_INLINE void copy_along(Matrix<T> from, Word* to, int64_t stride) {
  for (int64_t row = 0; row < from.rows; ++row, to += stride) {
    for (int64_t col = 0; col < from.cols; col += kLanes * kPerWord) {
      store_whole(to + col / kPerWord, words_along(from.row(row) + col, from.cols - col, 1));
    }
  }
}

// Writes [words(rows), cols].
template <class T>
M2A_INLINE void copy_down(Matrix<T> from, Word* to, int64_t stride, float scale = 1) {
  for (int64_t row = 0; row < from.rows; row += kPerWord, to += stride) {
    int64_t col = 0;
    if (std::is_same_v<T, Native> && scale == 1 && row + kPerWord <= from.rows) {
      for (; col + kLanes <= from.cols; col += kLanes) {
        store_whole(to + col, words_down(from.row(row) + col, from.stride, true, kLanes, 1));
      }
    }
    for (; col < from.cols; col += kLanes) {
      store_whole(to + col, words_down(from.row(row) + col, from.stride, row + 1 < from.rows, from.cols - col, scale));
    }
  }
}

template <class T>
M2A_INLINE void transpose_square(const T* from, int64_t from_stride, Word* to, int64_t to_stride) {
  Vec square[kLanes];
  M2A_UNROLL for (int i = 0; i < kLanes; ++i, from = opaque(from + from_stride)) square[i] = read_whole<Vec>(from);
  transpose(square);
  M2A_UNROLL for (int i = 0; i < kLanes; ++i, to = opaque(to + to_stride)) store_whole(to, square[i]);
}

// Writes [words(cols), rows], or without kWords [cols, rows] in floats.
template <class T, bool kWords = true>
M2A_INLINE void copy_transposed(Matrix<T> from, Word* to, int64_t stride, float scale = 1) {
  constexpr int kStep = kWords ? kPerWord : 1;
  for (int64_t row = 0; row < from.rows; row += kLanes) {
    for (int64_t col = 0; col < from.cols; col += kLanes * kStep) {
      Vec square[kLanes];
      if (kWords && std::is_same_v<T, Native> && scale == 1 && row + kLanes <= from.rows &&
          col + kLanes * kStep <= from.cols) {
        transpose_square(from.row(row) + col, from.stride, to + col / kStep * stride + row, stride);
        continue;
      }
      M2A_UNROLL for (int i = 0; i < kLanes; ++i) {
        square[i] = row + i >= from.rows ? Vec{}
                    : kWords             ? words_along(from.row(row + i) + col, from.cols - col, scale)
                                         : load(from.row(row + i) + col, from.cols - col) * scale;
      }
      transpose(square);
      M2A_UNROLL for (int i = 0; i < kLanes; ++i) {
        if (col + i * kStep < from.cols) store_whole(to + (col / kStep + i) * stride + row, square[i]);
      }
    }
  }
}

// Writes [cols, rows], contiguous.
template <class T>
__attribute__((noinline)) void store_transposed(Matrix<float> from, T* to) {
  for (int64_t col = 0; col < from.cols; col += kLanes) {
    for (int64_t row = 0; row < from.rows; row += kLanes) {
      Vec square[kLanes];
      M2A_UNROLL for (int i = 0; i < kLanes; ++i) {
        square[i] = row + i < from.rows ? load(from.row(row + i) + col, from.cols - col) : Vec{};
      }
      transpose(square);
      M2A_UNROLL for (int i = 0; i < kLanes; ++i) {
        if (col + i < from.cols) store(to + (col + i) * from.rows + row, square[i], from.rows - row);
      }
    }
  }
}

// The matrix itself where it is words already, and otherwise a copy in `spare`, of rows · padded(cols) floats.
template <class T>
M2A_INLINE Words view_along(Matrix<T> from, Word* spare) {
  if (std::is_same_v<T, Native> && from.cols % kPerWord == 0 && from.stride % kPerWord == 0) {
    return {reinterpret_cast<const Word*>(from.data), from.stride / kPerWord};
  }
  copy_along(from, spare, padded(words(from.cols)));
  return {spare, padded(words(from.cols))};
}

// `readable` tells that the memory after each row may be read, up to a whole vector, or that nobody will.
template <class T>
M2A_INLINE Words view_down(Matrix<T> from, Word* spare, bool readable = true) {
  if (std::is_same_v<T, float> && kPerWord == 1 && readable) {
    return {reinterpret_cast<const Word*>(from.data), from.stride};
  }
  copy_down(from, spare, padded(from.cols));
  return {spare, padded(from.cols)};
}

// A right operand of [depth, cols], stored panel after panel so that a tile reads one run of memory. For AMX,
// zeros fill its depth up to whole tiles.
struct Panels {
  Panels() = default;
  Panels(Scratch& scratch, int64_t depth, int64_t cols)
      : step(std::min<int64_t>(kPanel, padded(cols))), size((kTiles ? padded(words(depth)) : words(depth)) * step) {
    data = scratch.floats(size * ceil_div(cols, kPanel));
  }

  // Fills every `workers`-th panel from a matrix that is [cols, depth] if `transposed`.
  template <class T>
  __attribute__((noinline)) void fill(Matrix<T> from, bool transposed, int worker = 0, int workers = 1) const {
    const int64_t cols = transposed ? from.rows : from.cols, used = words(transposed ? from.cols : from.rows) * step;
    for (int64_t col = worker * kPanel; col < cols; col += workers * kPanel) {
      const int64_t count = std::min<int64_t>(kPanel, cols - col);
      Word* panel = data + col / kPanel * size;
      if (kTiles) std::fill(panel + used, panel + size, 0.0f);
      if (transposed) {
        copy_transposed(from.part(col, count, 0, from.cols), panel, step);
      } else {
        copy_down(from.part(0, from.rows, col, count), panel, step);
      }
    }
  }

  Right right(int64_t first_word = 0) const { return {data + first_word * step, step, 0, size}; }

  Word* data = nullptr;
  int64_t step = 0, size = 0;
};
