// The projection's own product. Each worker keeps a strip of the weight in its L2 cache and streams tokens past it.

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
  const int64_t panels = ceil_div(params.cols, kPanel), chunks = ceil_div(params.rows, kGemmRows);
  // Copying the weight costs about as much as multiplying it by eight more rows.
  const int workers = workers_for((params.rows + 8) * params.cols * params.depth);
  if (params.rows == 1 && params.b_transposed && params.extensions.empty()) {
    const int64_t share = padded(ceil_div(params.cols, workers));
    return run_workers(workers, [&](int worker) {
      dot_rows<T>(params, worker * share, std::min(params.cols, (worker + 1) * share));
    });
  }

  // Workers that share columns each copy that part of the weight, so rows are split only for an even load.
  int64_t row_parts = 1, best = INT64_MAX;
  for (int64_t parts = 1; parts <= workers; ++parts) {
    const int64_t cost = ceil_div(panels, workers / parts) * (ceil_div(chunks, parts) * kGemmRows + 16);
    if (cost < best) best = cost, row_parts = parts;
  }
  const int64_t col_parts = workers / row_parts;

  run_workers(row_parts * col_parts, [&](int worker) {
    const int64_t row_part = worker / col_parts, col_part = worker % col_parts;
    const int64_t first_row = chunks * row_part / row_parts * kGemmRows;
    const int64_t end_row = std::min(params.rows, chunks * (row_part + 1) / row_parts * kGemmRows);
    const int64_t first = panels * col_part / col_parts, mine = panels * (col_part + 1) / col_parts - first;
    if (mine > 0 && first_row < end_row) gemm_share<T>(params, first_row, end_row, first, mine);
  });
}
