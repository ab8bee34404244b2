// One worker's share of the projection's own product, on vectors.

constexpr int64_t kGemmRows = 48;     // a multiple of every tile's rows
constexpr int64_t kGemmDepth = 1024;  // words of the sum in one go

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

template <class T>
void gemm_share(const GemmParams& params, const GemmShare& share) {
  const auto [first_row, end_row, first_panel, panels] = share;
  const int64_t panel_bytes = words(params.depth) * kPanel * sizeof(Word);
  const int64_t strips = ceil_div(panels, std::max<int64_t>(l2_cache_bytes() * 5 / 8 / panel_bytes, 128 / kPanel));
  for (int64_t strip = 0; strip < strips; ++strip) {
    const int64_t first_col = (first_panel + panels * strip / strips) * kPanel;
    const int64_t end_col = std::min(params.cols, (first_panel + panels * (strip + 1) / strips) * kPanel);
    gemm_strip<T>(params, first_row, end_row, first_col, end_col - first_col);
  }
}
