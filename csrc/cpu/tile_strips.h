// One worker's share of the projection's own product, on AMX tiles.
//
// Tiles multiply faster than memory delivers, so while one strip of the weight is in use the next is fetched, and so
// are the next rows of both `a` and `out`.

constexpr int64_t kGemmRows = kPanel;
// The most depth that a strip has, and the most rows whose sums wait between two strips.
constexpr int64_t kStripDepth = 2048, kPartialRows = 2048;

// Part of `b`: rows `done` to `done + depth`, and columns `col` to `col + cols`.
struct Strip {
  int64_t done, depth, col, cols;

  Matrix<Bfloat16> of(const GemmParams& params) const {
    const Matrix<Bfloat16> b{static_cast<const Bfloat16*>(params.b), 0, 0, params.b_stride};
    return params.b_transposed ? b.part(col, cols, done, depth) : b.part(done, depth, col, cols);
  }
};

M2A_INLINE Fetch fetch_of(Matrix<Bfloat16> part, int64_t steps) {
  constexpr int64_t kBytes = sizeof(Bfloat16);
  return Fetch(reinterpret_cast<uintptr_t>(part.data), part.rows, part.cols * kBytes, part.stride * kBytes, steps);
}

// Rows of a left operand, in place if they are whole tiles.
M2A_INLINE Words whole_tiles(Matrix<Bfloat16> from, Word* spare) {
  if (from.rows % kLanes == 0 && from.cols % (kLanes * kPerWord) == 0) return view_along(from, spare);
  copy_along(from, spare, padded(words(from.cols)));
  return {spare, padded(words(from.cols))};
}

// As `finish`, for a panel's sums.
M2A_INLINE void finish_panel(const GemmParams& params, const float* sums, TileSums size, int64_t row, int64_t col) {
  const int64_t stride = params.cols;
  if (size.cols < kPanel) {
    for (int64_t i = 0; i < size.rows; ++i) {
      for (int64_t j = 0; j < size.cols; j += kLanes) {
        finish<Bfloat16>(params, read_whole<Vec>(sums + i * kPanel + j), row + i, col + j, size.cols - j);
      }
    }
    return;
  }
  Bfloat16* out = static_cast<Bfloat16*>(params.out) + row * stride + col;
  const Bfloat16* bias = static_cast<const Bfloat16*>(params.bias);
  const Vec bias_low = bias ? load(bias + col, kLanes) : Vec{},
            bias_high = bias ? load(bias + col + kLanes, kLanes) : Vec{};
  const bool accumulate = params.accumulate;
  for (int64_t i = 0; i < size.rows; ++i, out += stride, sums += kPanel) {
    Vec low = read_whole<Vec>(sums) + bias_low, high = read_whole<Vec>(sums + kLanes) + bias_high;
    if (accumulate) low += load(out, kLanes), high += load(out + kLanes, kLanes);
    _mm512_storeu_si512(out, (__m512i)_mm512_cvtne2ps_pbh(high, low));
  }
}

// A strip that is not the whole depth leaves its sums in `partial`, or takes them from there.
__attribute__((noinline)) inline void gemm_strip(const GemmParams& params, int64_t first_row, int64_t end_row,
                                                 Strip strip, Strip next, float* partial, bool fetches_a) {
  const bool last = strip.done + strip.depth == params.depth;
  Scratch scratch;
  const Panels weight(scratch, strip.depth, strip.cols);
  weight.fill(strip.of(params), params.b_transposed);
  Word* spare = scratch.floats(kGemmRows * padded(words(strip.depth)));

  struct Extended {
    Matrix<Bfloat16> a;
    Panels b;
    Word* spare;
  };
  std::vector<Extended> extended;
  for (size_t i = 0; last && i < params.extensions.size(); ++i) {
    const Extension& each = params.extensions[i];
    const Panels b(scratch, each.rank, strip.cols);
    with_factor<Bfloat16>(each.b_dtype, each.b, [&](auto* data) {
      b.fill(each.b_transposed ? dense(data + strip.col * each.rank, strip.cols, each.rank)
                               : dense(data, each.rank, params.cols).part(0, each.rank, strip.col, strip.cols),
             each.b_transposed);
    });
    extended.push_back({dense(static_cast<const Bfloat16*>(each.a), params.rows, each.rank), b,
                        scratch.floats(kGemmRows * padded(words(each.rank)))});
  }

  const Matrix<Bfloat16> a = dense(static_cast<const Bfloat16*>(params.a), params.rows, params.depth);
  const Matrix<Bfloat16> out = dense(static_cast<const Bfloat16*>(params.out), params.rows, params.cols);
  const int64_t steps = ceil_div(strip.cols, kPanel) * ceil_div(words(strip.depth), kLanes);
  Fetch next_b = fetch_of(next.of(params), steps * ceil_div(end_row - first_row, kGemmRows));
  alignas(64) float done[kGemmRows * kPanel];
  for (int64_t row = first_row; row < end_row; row += kGemmRows) {
    const int64_t rows = std::min(kGemmRows, end_row - row), rows_next = std::min(kGemmRows, end_row - row - rows);
    Fetch next_a = fetches_a ? fetch_of(a.part(row + rows, rows_next, strip.done, strip.depth), steps) : Fetch();
    Fetch next_out = last ? fetch_of(out.part(row + rows, rows_next, strip.col, strip.cols), steps) : Fetch();
    const Words left = whole_tiles(a.part(row, rows, strip.done, strip.depth), spare);
    for (const Extended& each : extended)
      copy_along(each.a.part(row, rows, 0, each.a.cols), each.spare, padded(words(each.a.cols)));
    for (int64_t col = 0, panel = 0; col < strip.cols; col += kPanel, ++panel, partial += kGemmRows * kPanel) {
      const TileSums sums{rows, std::min<int64_t>(kPanel, strip.cols - col)};
      strip.done ? sums.load(partial, kPanel) : sums.clear();
      const auto between = [&]() __attribute__((always_inline)) { next_a.step(), next_b.step(), next_out.step(); };
      sums.add<true>(left, {weight.data + panel * weight.size, weight.step}, words(strip.depth), between);
      for (const Extended& each : extended) {
        const int64_t depth = padded(words(each.a.cols));
        sums.add<true>({each.spare, depth}, {each.b.data + panel * each.b.size, each.b.step}, depth, [] {});
      }
      sums.store(last ? done : partial, kPanel);
      if (last) finish_panel(params, done, sums, row, strip.col + col);
    }
  }
}

template <class T>
void gemm_share(const GemmParams& params, int64_t first_row, int64_t end_row, int64_t first_panel, int64_t panels) {
  const int64_t part = round_up(ceil_div(params.depth, ceil_div(params.depth, kStripDepth)), kLanes * kPerWord);
  const int64_t rows = part >= params.depth ? end_row - first_row : std::min(end_row - first_row, kPartialRows);
  // Narrow strips leave the least of the weight unfetched. Wide ones read `a` less often, if the cache cannot keep it.
  const bool a_stays = part >= params.depth && rows * params.depth * 2 <= l2_cache_bytes() * 3 / 8;
  const int64_t strip_bytes = l2_cache_bytes() / (a_stays ? 8 : 2);
  const int64_t strips = ceil_div(panels, std::max<int64_t>(1, strip_bytes / (part * kPanel * sizeof(T))));
  const auto strip_at = [&](int64_t number, int64_t done) {
    if (number == strips) return Strip{};
    const int64_t col = (first_panel + panels * number / strips) * kPanel;
    const int64_t end = std::min(params.cols, (first_panel + panels * (number + 1) / strips) * kPanel);
    return Strip{done, std::min(part, params.depth - done), col, end - col};
  };
  Scratch scratch;
  const TileScope tiles;
  float* partial =
      scratch.floats(part >= params.depth ? 0 : round_up(rows, kGemmRows) * ceil_div(panels, strips) * kPanel);
  for (int64_t row = first_row; row < end_row; row += rows) {
    for (int64_t number = 0; number < strips; ++number) {
      for (int64_t done = 0; done < params.depth; done += part) {
        const Strip next = done + part < params.depth ? strip_at(number, done + part) : strip_at(number + 1, 0);
        gemm_strip(params, row, std::min(row + rows, end_row), strip_at(number, done), next, partial,
                   number == 0 || !a_stays);
      }
    }
  }
}
