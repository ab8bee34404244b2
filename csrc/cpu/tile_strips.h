// One worker's share of the projection's own product, on AMX tiles.
//
// Tiles multiply faster than memory delivers, so while one strip of the weight is in use the next is fetched, and so
// are the next rows of both `a` and `out`.

constexpr int64_t kGemmRows = kPanel;
// A deeper sum than the first of these is cut into parts of at most the second, so that 32 rows of `a` stay in the L1
// cache. At depth 4096 that is 1.4 times as fast as parts of 2048, although the sums wait in memory between parts.
constexpr int64_t kWholeDepth = 768, kPartDepth = 512;
// The most rows whose sums wait.
constexpr int64_t kPartialRows = 2048;

// Part of `b`: rows `done` to `done + depth`, and columns `col` to `col + cols`.
struct Strip {
  int64_t done, depth, col, cols;

  Matrix<Bfloat16> of(const GemmParams& params) const {
    const Matrix<Bfloat16> b{static_cast<const Bfloat16*>(params.b), 0, 0, params.b_stride};
    return params.b_transposed ? b.part(col, cols, done, depth) : b.part(done, depth, col, cols);
  }
};

template <class T>
M2A_INLINE Fetch fetch_of(Matrix<T> part, int64_t steps) {
  return Fetch(reinterpret_cast<uintptr_t>(part.data), part.rows, part.cols * sizeof(T), part.stride * sizeof(T),
               steps);
}

// Up to kGemmRows rows at a time of a left operand, as whole tiles.
class TileRows {
 public:
  // An odd number of cache lines from row to row spreads the copy over the L1 cache's sets.
  TileRows(Matrix<Bfloat16> all, Scratch& scratch)
      : all(all), stride_(padded(words(all.cols)) | kLanes), copy_(scratch.floats(kGemmRows * stride_)) {}

  void take(int64_t row, int64_t rows) {
    const Matrix<Bfloat16> part = all.part(row, rows, 0, all.cols);
    const bool whole = rows % kLanes == 0 && all.cols % (kLanes * kPerWord) == 0 && all.stride % kPerWord == 0;
    if (whole && all.stride * sizeof(Bfloat16) % 1024) {
      taken = {reinterpret_cast<const Word*>(part.data), all.stride / kPerWord};
    } else {
      copy_along(part, copy_, stride_);
      taken = {copy_, stride_};
    }
  }

  Matrix<Bfloat16> all;
  Words taken{};

 private:
  int64_t stride_;
  Word* copy_;
};

// As `Panels::fill` of a matrix that is not transposed, but a band of rows at a time: going down a whole panel, a cache
// line from each row, takes twice as long.
inline void fill_in_bands(const Panels& panels, Matrix<Bfloat16> from) {
  constexpr int64_t kBand = kLanes * kPerWord;
  for (int64_t row = 0; row < from.rows; row += kBand) {
    Word* to = panels.data + words(row) * panels.step;
    for (int64_t col = 0; col < from.cols; col += kPanel, to += panels.size) {
      if (row + kBand <= from.rows && col + kPanel <= from.cols) {
        copy_down(from.part(row, kBand, col, kPanel), to, kPanel);
        continue;
      }
      std::fill_n(to, kLanes * panels.step, 0.0f);
      const int64_t rows = std::min(kBand, from.rows - row), cols = std::min<int64_t>(kPanel, from.cols - col);
      copy_down(from.part(row, rows, col, cols), to, panels.step);
    }
  }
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

// One of the products that make up a strip's sums.
struct Summand {
  TileRows a;
  Panels b;

  template <class Between>
  M2A_INLINE void add_to(TileSums sums, int64_t panel, Between between) const {
    sums.add<true>(a.taken, {b.data + panel * b.size, b.step}, words(a.all.cols), between);
  }
};

inline Summand summand_of(const GemmParams& params, const Strip& strip, Scratch& scratch) {
  const Panels b(scratch, strip.depth, strip.cols);
  params.b_transposed ? b.fill(strip.of(params), true) : fill_in_bands(b, strip.of(params));
  const Matrix<Bfloat16> a = dense(static_cast<const Bfloat16*>(params.a), params.rows, params.depth);
  return {TileRows(a.part(0, a.rows, strip.done, strip.depth), scratch), b};
}

inline Summand summand_of(const GemmParams& params, const Extension& thin, const Strip& strip, Scratch& scratch) {
  const Panels b(scratch, thin.rank, strip.cols);
  with_factor<Bfloat16>(thin.b_dtype, thin.b, [&](auto* data) {
    b.fill(thin.b_transposed ? dense(data + strip.col * thin.rank, strip.cols, thin.rank)
                             : dense(data, thin.rank, params.cols).part(0, thin.rank, strip.col, strip.cols),
           thin.b_transposed);
  });
  return {TileRows(dense(static_cast<const Bfloat16*>(thin.a), params.rows, thin.rank), scratch), b};
}

// A strip that is not the whole depth leaves its sums in `partial`, or takes them from there. Otherwise that is null.
__attribute__((noinline)) inline void gemm_strip(const GemmParams& params, int64_t first_row, int64_t end_row,
                                                 Strip strip, Strip next, float* partial, bool fetches_a) {
  const bool last = strip.done + strip.depth == params.depth;
  Scratch scratch;
  Summand main = summand_of(params, strip, scratch);
  std::vector<Summand> extensions;
  for (size_t i = 0; last && i < params.extensions.size(); ++i) {
    extensions.push_back(summand_of(params, params.extensions[i], strip, scratch));
  }

  constexpr int64_t kSums = kGemmRows * kPanel;
  const Matrix<Bfloat16> out = dense(static_cast<const Bfloat16*>(params.out), params.rows, params.cols);
  const int64_t panels = ceil_div(strip.cols, kPanel), steps = panels * ceil_div(words(strip.depth), kLanes);
  Fetch next_b = fetch_of(next.of(params), steps * ceil_div(end_row - first_row, kGemmRows));
  alignas(64) float done[kSums];
  for (int64_t row = first_row; row < end_row; row += kGemmRows) {
    const int64_t rows = std::min(kGemmRows, end_row - row), coming = std::min(kGemmRows, end_row - row - rows);
    float* waiting = partial ? partial + (row - first_row) * panels * kPanel : nullptr;
    Fetch next_a, next_out, next_sums;
    if (fetches_a) next_a = fetch_of(main.a.all.part(row + rows, coming, 0, strip.depth), steps);
    if (last) next_out = fetch_of(out.part(row + rows, coming, strip.col, strip.cols), steps);
    if (partial && coming) next_sums = fetch_of(dense(waiting + panels * kSums, 1, panels * kSums), steps);
    main.a.take(row, rows);
    for (Summand& each : extensions) each.a.take(row, rows);

    for (int64_t panel = 0; panel < panels; ++panel) {
      const TileSums sums{rows, std::min<int64_t>(kPanel, strip.cols - panel * kPanel)};
      strip.done ? sums.load(waiting + panel * kSums, kPanel) : sums.clear();
      main.add_to(sums, panel, [&]() __attribute__((always_inline)) {
        next_a.step(), next_b.step(), next_out.step(), next_sums.step();
      });
      for (const Summand& each : extensions) each.add_to(sums, panel, [] {});
      sums.store(last ? done : waiting + panel * kSums, kPanel);
      if (last) finish_panel(params, done, sums, row, strip.col + panel * kPanel);
    }
  }
}

template <class T>
void gemm_share(const GemmParams& params, int64_t first_row, int64_t end_row, int64_t first_panel, int64_t panels) {
  const int64_t depth = params.depth;
  const bool cut = depth > kWholeDepth;
  const int64_t part = cut ? round_up(ceil_div(depth, ceil_div(depth, kPartDepth)), kLanes * kPerWord) : depth;
  const int64_t rows = cut ? std::min(end_row - first_row, kPartialRows) : end_row - first_row;
  // Narrow strips leave the least of the weight unfetched. Wide ones read `a` less often, if the cache cannot keep it.
  const bool a_stays = rows * depth * int64_t{sizeof(T)} <= l2_cache_bytes() * 3 / 8;
  const int64_t strip_bytes = l2_cache_bytes() / (a_stays ? 8 : 3);
  const int64_t strips = ceil_div(panels, std::max<int64_t>(1, strip_bytes / (part * kPanel * sizeof(T))));
  const auto strip_at = [&](int64_t number, int64_t done) {
    if (number == strips) return Strip{};
    const int64_t col = (first_panel + panels * number / strips) * kPanel;
    const int64_t end = std::min(params.cols, (first_panel + panels * (number + 1) / strips) * kPanel);
    return Strip{done, std::min(part, depth - done), col, end - col};
  };
  Scratch scratch;
  const TileScope tiles;
  float* partial = cut ? scratch.floats(round_up(rows, kGemmRows) * ceil_div(panels, strips) * kPanel) : nullptr;
  for (int64_t row = first_row; row < end_row; row += rows) {
    for (int64_t number = 0; number < strips; ++number) {
      for (int64_t done = 0; done < depth; done += part) {
        const Strip next = done + part < depth ? strip_at(number, done + part) : strip_at(number + 1, 0);
        gemm_strip(params, row, std::min(row + rows, end_row), strip_at(number, done), next, partial,
                   number == 0 || !a_stays);
      }
    }
  }
}
