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

inline int gemm_workers(const GemmParams& params) {
  // Copying the weight costs about as much as multiplying it by eight more rows.
  return workers_for((params.rows + 8) * params.cols * params.depth);
}

// Calls body with each worker's share, on that worker's thread.
template <class Body>
void share_out(const GemmParams& params, Body body) {
  const int64_t panels = ceil_div(params.cols, kPanel), chunks = ceil_div(params.rows, kGemmRows);
  const int workers = gemm_workers(params);
  // Workers that share columns each copy that part of the weight, so vectors split rows only for an even load. Tiles
  // also wait for the rows of `a`. The two costs are counted as so many more rows and panels.
  constexpr int64_t kCopyRows = kTiles ? 96 : 16, kReadPanels = kTiles ? 2 : 0;
  int64_t row_parts = 1, best = INT64_MAX;
  for (int64_t parts = 1; parts <= workers; ++parts) {
    const int64_t cost =
        (ceil_div(panels, workers / parts) + kReadPanels) * (ceil_div(chunks, parts) * kGemmRows + kCopyRows);
    if (cost < best) best = cost, row_parts = parts;
  }
  const int64_t col_parts = workers / row_parts;

  run_workers(row_parts * col_parts, [&](int worker) {
    const int64_t row_part = worker / col_parts, col_part = worker % col_parts;
    const int64_t first_row = chunks * row_part / row_parts * kGemmRows;
    const int64_t end_row = std::min(params.rows, chunks * (row_part + 1) / row_parts * kGemmRows);
    const int64_t first = panels * col_part / col_parts, mine = panels * (col_part + 1) / col_parts - first;
    if (mine > 0 && first_row < end_row) body(GemmShare{first_row, end_row, first, mine});
  });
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
  share_out(params, [&](const GemmShare& share) { gemm_share<T>(params, share); });
}
