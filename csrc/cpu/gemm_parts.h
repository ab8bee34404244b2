// What the projection's own product shares between vectors (strips.h) and tiles (tile_strips.h).

// Part of a GEMM's `b`: rows `done` to `done + depth`, and columns `col` to `col + cols`.
struct Strip {
  int64_t done, depth, col, cols;

  template <class T = Bfloat16>
  Matrix<T> of(const GemmParams& params) const {
    const Matrix<T> b{static_cast<const T*>(params.b), 0, 0, params.b_stride};
    return params.b_transposed ? b.part(col, cols, done, depth) : b.part(done, depth, col, cols);
  }
};

template <class T>
M2A_INLINE Fetch fetch_of(Matrix<T> part, int64_t steps) {
  return Fetch(reinterpret_cast<uintptr_t>(part.data), part.rows, part.cols * sizeof(T), part.stride * sizeof(T),
               steps);
}

// A thin product that continues the sum. Rows of `a` with the same key have the same right operand; −1 has none.
struct Extension {
  Matrix<Bfloat16> a;
  std::vector<int64_t> keys;
  std::function<void(const Panels&, int64_t key, int64_t col, int64_t cols)> fill;
};

inline int gemm_workers(const GemmParams& params) {
  // Copying the weight costs about as much as multiplying it by eight more rows.
  return workers_for((params.rows + 8) * params.cols * params.depth);
}

// Adds a GEMM's bias and what was there, and stores `count` elements at out[row, col].
template <class T>
M2A_INLINE void finish(const GemmParams& params, Vec value, int64_t row, int64_t col, int64_t count) {
  T* out = static_cast<T*>(params.out) + row * params.cols + col;
  if (params.bias) value += load(static_cast<const T*>(params.bias) + col, count);
  if (params.accumulate) value += load(out, count);
  store(out, value, count);
}
