// The projection's own product, on AMX tiles.
//
// Tiles multiply faster than memory delivers, so while one strip of the weight is in use the next is fetched, and so
// are the next rows of both `a` and `out`.

constexpr int64_t kGemmRows = kPanel;
// A deeper sum than the first of these is cut into parts of at most the second, so that 32 rows of `a` stay in the L1
// cache. At depth 4096 that is 1.4 times as fast as parts of 2048, although the sums wait in memory between parts.
constexpr int64_t kWholeDepth = 768, kPartDepth = 512;
// The most rows whose sums wait.
constexpr int64_t kPartialRows = 2048;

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

// One of the products whose sum is a chunk of kGemmRows rows of a strip. It adds to rows `first` to `end` of those.
struct Summand {
  // An odd number of cache lines from row to row spreads the copy over the L1 cache's sets.
  Summand(int64_t depth, int64_t cols, Scratch& scratch)
      : b(scratch, depth, cols),
        depth_(words(depth)),
        stride_(padded(depth_) | kLanes),
        copy_(scratch.floats(kGemmRows * stride_)) {}

  // Takes some of the chunk's rows of the left operand as whole tiles, with zeros for the others.
  void take(Matrix<Bfloat16> chunk, int64_t first_row, int64_t end_row) {
    first = first_row, end = end_row;
    const bool whole = chunk.rows % kLanes == 0 && chunk.cols % (kLanes * kPerWord) == 0 && end - first == chunk.rows;
    if (whole && chunk.stride % kPerWord == 0 && chunk.stride * sizeof(Bfloat16) % 1024) {
      a_ = {reinterpret_cast<const Word*>(chunk.data), chunk.stride / kPerWord};
      return;
    }
    if (end - first < chunk.rows) std::fill_n(copy_, chunk.rows * stride_, 0.0f);
    copy_along(chunk.part(first, end - first, 0, chunk.cols), copy_ + first * stride_, stride_);
    a_ = {copy_, stride_};
  }

  template <class Between>
  M2A_INLINE void add_to(TileSums sums, int64_t panel, Between between) const {
    sums.add<true>(a_, {b.data + panel * b.size, b.step}, depth_, between);
  }

  bool is_finite(int64_t cols) const {
    const __m512i exponent = _mm512_set1_epi16(0x7F80);
    __mmask32 found = 0;
    for (int64_t col = 0; col < cols; col += kLanes) {
      const Word* from = b.data + col / kPanel * b.size + col % kPanel;
      for (int64_t i = 0; i < depth_; ++i, from += b.step) {
        found |= _mm512_cmpeq_epi16_mask(read_whole<__m512i>(from) & exponent, exponent);
      }
    }
    return !found;
  }

  Panels b;
  int64_t key = -1, first = 0, end = 0;

 private:
  int64_t depth_, stride_;
  Word* copy_;
  Words a_{};
};

// The extensions' part of a strip: in each chunk, a summand for each run of rows with one key.
class Runs {
 public:
  Runs(const std::vector<Extension>& extensions, const Strip& strip, Scratch& scratch)
      : extensions_(extensions), strip_(strip), scratch_(scratch), made_(extensions.size()) {}

  // Returns a bit for each row before which the chunk must be cut. The zeros that keep a summand from other samples'
  // rows would turn its infinities and NaNs into theirs.
  uint64_t take(int64_t row, int64_t rows) {
    uint64_t cuts = uint64_t{1} << rows;
    taken.clear();
    for (size_t i = 0; i < extensions_.size(); ++i) {
      const Extension& extension = extensions_[i];
      const int64_t* keys = extension.keys.data() + row;
      size_t used = 0;
      for (int64_t first = 0, end = 0; first < rows; first = end) {
        while (end < rows && keys[end] == keys[first]) ++end;
        if (keys[first] < 0) continue;
        if (used == made_[i].size()) made_[i].push_back(Summand(extension.a.cols, strip_.cols, scratch_));
        for (size_t other = used + 1; other < made_[i].size(); ++other) {
          if (made_[i][other].key == keys[first]) std::swap(made_[i][other], made_[i][used]);
        }
        Summand& run = made_[i][used++];
        if (run.key != keys[first]) extension.fill(run.b, run.key = keys[first], strip_.col, strip_.cols);
        run.take(extension.a.part(row, rows, 0, extension.a.cols), first, end);
        if (end - first < rows && !run.is_finite(strip_.cols)) cuts |= uint64_t{1} << first | uint64_t{1} << end;
      }
      taken.insert(taken.end(), made_[i].begin(), made_[i].begin() + used);
    }
    return cuts;
  }

  std::vector<Summand> taken;

 private:
  const std::vector<Extension>& extensions_;
  const Strip strip_;
  Scratch& scratch_;
  std::vector<std::vector<Summand>> made_;  // for each extension
};

// A strip that is not the whole depth leaves its sums in `partial`, or takes them from there. Otherwise that is null.
__attribute__((noinline)) inline void gemm_strip(const GemmParams& params, const std::vector<Extension>& extensions,
                                                 int64_t first_row, int64_t end_row, Strip strip, Strip next,
                                                 float* partial, bool fetches_a) {
  const bool last = strip.done + strip.depth == params.depth;
  Scratch scratch;
  Summand base(strip.depth, strip.cols, scratch);
  params.b_transposed ? base.b.fill(strip.of(params), true) : fill_in_bands(base.b, strip.of(params));
  Runs runs(extensions, strip, scratch);

  constexpr int64_t kSums = kGemmRows * kPanel;
  const Matrix<Bfloat16> a = dense(static_cast<const Bfloat16*>(params.a), params.rows, params.depth);
  const Matrix<Bfloat16> out = dense(static_cast<const Bfloat16*>(params.out), params.rows, params.cols);
  const int64_t panels = ceil_div(strip.cols, kPanel), steps = panels * ceil_div(words(strip.depth), kLanes);
  Fetch next_b = fetch_of(next.of(params), steps * ceil_div(end_row - first_row, kGemmRows));
  alignas(64) float done[kSums];
  for (int64_t row = first_row; row < end_row; row += kGemmRows) {
    const int64_t rows = std::min(kGemmRows, end_row - row), coming = std::min(kGemmRows, end_row - row - rows);
    float* waiting = partial ? partial + (row - first_row) * panels * kPanel : nullptr;
    Fetch next_a, next_out, next_sums;
    if (fetches_a) next_a = fetch_of(a.part(row + rows, coming, strip.done, strip.depth), steps);
    if (last) next_out = fetch_of(out.part(row + rows, coming, strip.col, strip.cols), steps);
    if (partial && coming) next_sums = fetch_of(dense(waiting + panels * kSums, 1, panels * kSums), steps);
    base.take(a.part(row, rows, strip.done, strip.depth), 0, rows);
    const uint64_t cuts = last ? runs.take(row, rows) : uint64_t{1} << rows;

    for (int64_t first = 0, end; first < rows; first = end) {
      end = first + 1 + __builtin_ctzll(cuts >> (first + 1));
      for (int64_t panel = 0; panel < panels; ++panel) {
        const TileSums sums{rows, std::min<int64_t>(kPanel, strip.cols - panel * kPanel)};
        strip.done ? sums.load(waiting + panel * kSums, kPanel) : sums.clear();
        base.add_to(sums, panel, [&]() __attribute__((always_inline)) {
          next_a.step(), next_b.step(), next_out.step(), next_sums.step();
        });
        for (const Summand& run : runs.taken) {
          if (run.first < end && run.end > first) run.add_to(sums, panel, [] {});
        }
        sums.store(last ? done : waiting + panel * kSums, kPanel);
        if (!last) continue;
        finish_panel(params, done + first * kPanel, {end - first, sums.cols}, row + first, strip.col + panel * kPanel);
      }
    }
  }
}

// The part of a GEMM's output that one worker computes.
struct GemmShare {
  int64_t first_row, end_row, first_panel, panels;
};

template <class T>
void gemm_share(const GemmParams& params, const GemmShare& share, const std::vector<Extension>& extensions) {
  const int64_t first_row = share.first_row, end_row = share.end_row, first_panel = share.first_panel,
                panels = share.panels;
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
        gemm_strip(params, extensions, row, std::min(row + rows, end_row), strip_at(number, done), next, partial,
                   number == 0 || !a_stays);
      }
    }
  }
}

template <class T>
void multiply_strips(const GemmParams& params, const std::vector<Extension>& extensions = {}) {
  const int64_t panels = ceil_div(params.cols, kPanel), chunks = ceil_div(params.rows, kGemmRows);
  const int workers = gemm_workers(params);
  // Workers that share columns each copy that part of the weight, and those that share rows each wait for them. The two
  // costs are counted as so many more rows and panels.
  constexpr int64_t kCopyRows = 96, kReadPanels = 2;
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
    if (mine > 0 && first_row < end_row) gemm_share<T>(params, {first_row, end_row, first, mine}, extensions);
  });
}
