// The projection's own product: dot products for one token, and otherwise `multiply_strips`.

// One token reads each weight once, so a copy would only double the traffic: take dot products with the rows as stored.
template <class T>
void dot_rows(const GemmParams& params, int64_t first, int64_t end) {
  constexpr int kCount = std::min(8, kLanes);
  const T* a = static_cast<const T*>(params.a);
  const T* b = static_cast<const T*>(params.b);
  for (int64_t col = first; col < end; col += kLanes) {
    Vec sums[kLanes];
    for (int group = 0; group < kLanes; group += kCount) {
      Vec partial[kCount] = {};
      const T* rows[kCount];
  M2A_UNROLL for (int i = 0; i < kCount; ++i) rows[i] = b + std::min(col + group + i, end - 1) * params.b_stride;
      for (int64_t k = 0; k < params.depth; k += kLanes) {
        const Vec token = load(a + k, params.depth - k);
        M2A_UNROLL for (int i = 0; i < kCount; ++i) partial[i] += token * load(rows[i] + k, params.depth - k);
      }
      M2A_UNROLL for (int i = 0; i < kCount; ++i) sums[group + i] = partial[i];
    }
    transpose(sums);
    Vec value = {};
    M2A_UNROLL for (int i = 0; i < kLanes; ++i) value += sums[i];
    finish<T>(params, value, 0, col, end - col);
  }
}

template <class T>
void gemm(const GemmParams& params) {
  if (params.rows == 1 && params.b_transposed) {
    const int workers = gemm_workers(params);
    const int64_t share = padded(ceil_div(params.cols, workers));
    return run_workers(workers, [&](int worker) {
      dot_rows<T>(params, worker * share, std::min(params.cols, (worker + 1) * share));
    });
  }
  multiply_strips<T>(params);
}
