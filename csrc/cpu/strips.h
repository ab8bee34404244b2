// The projection's own product, on vectors. A worker keeps a strip of the weight in its cache as the tokens go by.
//
// A worker that has finished its strips takes rows from the others', since cores that serve other threads too run at
// very different speeds. Each element is one sum in a fixed order, so it does not matter who takes it.

constexpr int64_t kGemmRows = 48;     // a multiple of every tile's rows
constexpr int64_t kGemmDepth = 1024;  // words of the sum in one go

// Takes chunks of rows from `taken` until there are none, and meanwhile fetches the next strip.
template <class T>
void gemm_strip(const GemmParams params, const std::vector<Extension>& extensions, Strip strip, Strip next,
                int64_t* taken) {
  const auto take = [taken] { return __atomic_fetch_add(taken, kGemmRows, __ATOMIC_RELAXED); };
  int64_t row = take();
  if (row >= params.rows) return;
  const int64_t depth = params.depth, parts = ceil_div(words(depth), kGemmDepth), cols = strip.cols;
  const int64_t part_depth = round_up(ceil_div(depth, parts), 32), sums_stride = padded(cols);
  Scratch scratch;
  const Panels b(scratch, depth, cols);
  b.fill(strip.of<T>(params), params.b_transposed);
  std::vector<Panels> further;
  int64_t widest = part_depth;
  for (const Extension& extension : extensions) {
    extension.fill(further.emplace_back(Panels(scratch, extension.a.cols, cols)), 0, strip.col, cols);
    widest = std::max(widest, extension.a.cols);
  }
  const Matrix<T> a = dense(static_cast<const T*>(params.a), params.rows, depth);
  const Matrix<T> out = dense(static_cast<const T*>(params.out), params.rows, params.cols);
  Word* spare = scratch.floats(kGemmRows * padded(widest));
  float* sums = scratch.floats(kGemmRows * sums_stride);
  const int64_t step = ahead_step(kGemmRows * depth * sizeof(T), kGemmRows, cols, words(depth));
  constexpr int64_t kRows = tile_rows(kPanelVectors);
  const int64_t tiles = parts * ceil_div(cols, kPanel);
  Fetch next_b = fetch_of(next.of<T>(params), tiles * ceil_div(params.rows - row, kRows));

  for (; row < params.rows; row = take()) {
    const int64_t rows = std::min(kGemmRows, params.rows - row);
    Fetch own_out = fetch_of(out.part(row, rows, strip.col, cols), tiles * ceil_div(rows, kRows));
    Ahead next_a = ahead_of(a.row(row), kGemmRows * depth, step);
    for (int64_t done = 0; done < depth; done += part_depth) {
      const int64_t part = std::min(part_depth, depth - done);
      const Words left = view_along(a.part(row, rows, done, part), spare);
      const Product product{
          {left.data, left.stride, 1}, b.right(words(done)), sums, sums_stride, rows, cols, words(part), done > 0};
      next_a.address =
          multiply(product, next_a, [&]() __attribute__((always_inline)) { next_b.step(), own_out.step(); });
    }
    for (size_t i = 0; i < extensions.size(); ++i) {
      const int64_t rank = extensions[i].a.cols;
      const Words left = view_along(extensions[i].a.part(row, rows, 0, rank), spare);
      multiply({{left.data, left.stride, 1}, further[i].right(), sums, sums_stride, rows, cols, words(rank), true});
    }
    for (int64_t i = 0; i < rows; ++i) {
      for (int64_t j = 0; j < cols; j += kLanes) {
        finish<T>(params, load(sums + i * sums_stride + j, cols - j), row + i, strip.col + j, cols - j);
      }
    }
  }
}

// `can_extend` admits only extensions whose keys are all 0.
template <class T>
void multiply_strips(const GemmParams& params, const std::vector<Extension>& extensions = {}) {
  const int workers = gemm_workers(params);
  const int64_t panels = ceil_div(params.cols, kPanel), panel_bytes = words(params.depth) * kPanel * sizeof(Word);
  // Nothing fetches a worker's first strip, so narrow ones are best: by 5% at 200 tokens, against 5/8 of the cache.
  const int64_t most = std::max<int64_t>(l2_cache_bytes() / 8 / panel_bytes, 128 / kPanel);
  const bool two_fit = 2 * most * panel_bytes <= l2_cache_bytes();
  const int64_t strips = std::min(panels, round_up(ceil_div(panels, most), workers));
  const auto strip_at = [&](int64_t number) {
    const int64_t col = panels * number / strips * kPanel;
    return Strip{0, params.depth, col, std::min(params.cols, panels * (number + 1) / strips * kPanel) - col};
  };
  std::vector<int64_t> taken(strips);  // rows
  run_workers(workers, [&](int worker) {
    const int64_t first = strips * worker / workers;
    const int64_t own = std::max<int64_t>(1, strips * (worker + 1) / workers - first);
    for (int64_t turn = 0; turn < strips; ++turn) {
      // Others' strips are visited from the far end, which their owners reach last.
      const int64_t number = turn < own ? first + turn : (first + own - 1 - turn + strips) % strips;
      const int64_t gone = __atomic_load_n(&taken[number], __ATOMIC_RELAXED);
      if (gone && params.rows - gone <= kGemmRows) continue;  // too little to pay for another copy of the strip
      const Strip next = two_fit && turn + 1 < own ? strip_at(number + 1) : Strip{};
      gemm_strip<T>(params, extensions, strip_at(number), next, &taken[number]);
    }
  });
}
