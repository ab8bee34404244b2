// The projection's own product. Each worker keeps a strip of the weight in its L2 cache and streams tokens past it.

constexpr int64_t kGemmRows = 48;     // a multiple of every tile's rows
constexpr int64_t kGemmDepth = 1024;  // words of the sum in one go

// Adds the bias and what was there, and stores `count` elements at out[row, col].
template <class T>
M2A_INLINE void finish(const GemmParams& params, Vec value, int64_t row, int64_t col, int64_t count) {
  T* out = static_cast<T*>(params.out) + row * params.cols + col;
  if (params.bias) value += load(static_cast<const T*>(params.bias) + col, count);
  if (params.accumulate) value += load(out, count);
  store(out, value, count);
}

template <class T>
void gemm_strip(const GemmParams params, int64_t first_row, int64_t end_row, int64_t first_col, int64_t cols) {
  const int64_t depth = params.depth, part_depth = round_up(ceil_div(depth, ceil_div(words(depth), kGemmDepth)), 32);
  Scratch scratch;
  const Panels strip(scratch, depth, cols);
  const T* b = static_cast<const T*>(params.b);
  if (params.b_transposed) {
    strip.fill(Matrix<T>{b + first_col * params.b_stride, cols, depth, params.b_stride}, true);
  } else {
    strip.fill(Matrix<T>{b + first_col, depth, cols, params.b_stride}, false);
  }
  const Matrix<T> a = dense(static_cast<const T*>(params.a), params.rows, depth);
  Word* spare = scratch.floats(kGemmRows * padded(part_depth));
  const int64_t sums_stride = padded(cols);
  float* sums = scratch.floats(kGemmRows * sums_stride);
  const int64_t step = ahead_step(kGemmRows * depth * sizeof(T), kGemmRows, cols, words(depth));

  for (int64_t row = first_row; row < end_row; row += kGemmRows) {
    const int64_t rows = std::min(kGemmRows, end_row - row);
    for (int64_t done = 0; done < depth; done += part_depth) {
      const int64_t part = std::min(part_depth, depth - done);
      const Words left = view_along(a.part(row, rows, done, part), spare);
      const Ahead next = ahead_of(a.row(row), kGemmRows * (depth + done), step);
      multiply(
          {{left.data, left.stride, 1}, strip.right(words(done)), sums, sums_stride, rows, cols, words(part), done > 0},
          next);
    }
    for (int64_t i = 0; i < rows; ++i) {
      for (int64_t j = 0; j < cols; j += kLanes) {
        finish<T>(params, load(sums + i * sums_stride + j, cols - j), row + i, first_col + j, cols - j);
      }
    }
  }
}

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
  if (params.rows == 1 && params.b_transposed) {
    const int64_t share = padded(ceil_div(params.cols, workers));
    return run_workers(workers, [&](int worker) {
      dot_rows<T>(params, worker * share, std::min(params.cols, (worker + 1) * share));
    });
  }
  const int64_t panel_bytes = words(params.depth) * kPanel * sizeof(Word);
  const int64_t strip_panels = std::max<int64_t>(l2_cache_bytes() * 5 / 8 / panel_bytes, 128 / kPanel);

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
    const int64_t strips = ceil_div(mine, strip_panels);
    for (int64_t strip = 0; strip < strips && first_row < end_row; ++strip) {
      const int64_t first_col = (first + mine * strip / strips) * kPanel;
      const int64_t end_col = std::min(params.cols, (first + mine * (strip + 1) / strips) * kPanel);
      gemm_strip<T>(params, first_row, end_row, first_col, end_col - first_col);
    }
  });
}
