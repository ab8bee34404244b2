// The gradients of a LoRA term's factors.
//
// Without ids they are summed block by block, while x and dy are in the cache. With ids, a sum for each sample would be
// as large as its factors, so only g is kept, and a second pass goes through the tokens id by id.

// Each worker's own sum of one LoRA factor's gradient. They are added in a fixed order at the end.
struct WorkerSums {
  WorkerSums(void* grad, int64_t size, int workers, Scratch& scratch)
      : grad(grad), size(size), data(grad ? scratch.floats(workers * padded(size)) : nullptr), started(workers, 0) {}

  float* of(int worker) const { return data + worker * padded(size); }
  // Tells whether there is anything to add to, which saves clearing the sums first.
  bool resume(int worker) { return std::exchange(started[worker], 1); }

  template <class T>
  void write(Dtype dtype, int worker) const {
    if (!grad) return;
    const int64_t workers = started.size(), share = padded(ceil_div(size, workers));
    const int64_t end = std::min(size, (worker + 1) * share);
    with_factor<T>(dtype, grad, [&](auto* out) {
      for (int64_t i = worker * share; i < end; i += kLanes) {
        Vec total = {};
        for (int other = 0; other < workers; ++other) {
          if (started[other]) total += load(of(other) + i, end - i);
        }
        store(out + i, total, end - i);
      }
    });
  }

  // The same for sums of [rows, size / rows], whose transpose is the gradient.
  template <class T>
  void write_transposed(Dtype dtype, int64_t rows, int worker) const {
    const int64_t workers = started.size(), cols = size / rows, share = padded(ceil_div(cols, workers));
    const int64_t first = worker * share, count = std::min(share, cols - first);
    if (!grad || count <= 0) return;
    Scratch scratch;
    float* total = scratch.zeros(rows * share);
    for (int other = 0; other < workers; ++other) {
      for (int64_t i = 0; i < rows && started[other]; ++i) add(total + i * share, of(other) + i * cols + first, count);
    }
    with_factor<T>(dtype, grad, [&](auto* out) { store_transposed({total, rows, count, share}, out + first * rows); });
  }

  void* grad;
  int64_t size;
  float* data;
  std::vector<char> started;
};

// The sums over tokens copy a panel of the wide operand at a time: at its own stride it would thrash the L1 cache.

// da [rank, x.cols] (+)= gᵀ x
template <class T>
void sum_da(Matrix<T> x, Words g, int64_t rank, Word* panel, float* da, bool accumulate, Span next) {
  const int64_t depth = words(x.rows);
  Left left{g.data, 1, g.stride};
#if M2A_TILES
  Scratch scratch;
  left = {lay_out(left, rank, depth, 1, scratch.floats(padded(rank) * padded(depth))), padded(depth), 1};
#endif
  for (int64_t col = 0; col < x.cols; col += kSumCols) {
    const int64_t cols = std::min(kSumCols, x.cols - col);
    copy_down(x.part(0, x.rows, col, cols), panel, kSumCols);
    const Product product{left, {panel, kSumCols}, da + col, x.cols, rank, cols, depth, accumulate};
    multiply(product, next.during(product, col / kSumCols, ceil_div(x.cols, kSumCols)));
  }
}

// db [dy.cols, rank] (+)= dyᵀ h. With tiles it is the transpose, since they would need all of dy transposed for this.
template <class T>
void sum_db(Matrix<T> dy, Words h, int64_t rank, Word* panel, float* db, bool accumulate, Span next) {
  if (kTiles) return sum_da(dy, h, rank, panel, db, accumulate, next);
  for (int64_t col = 0; col < dy.cols; col += kPanel) {
    const int64_t cols = std::min<int64_t>(kPanel, dy.cols - col), depth = words(dy.rows);
    copy_down(dy.part(0, dy.rows, col, cols), panel, kPanel);
    const Product product{{panel, 1, kPanel}, {h.data, h.stride}, db + col * rank, rank, cols, rank, depth, accumulate};
    multiply(product, next.during(product, col / kPanel, ceil_div(dy.cols, kPanel)));
  }
}

template <class T>
class LoraGrads {
 public:
  LoraGrads(const AdapterParams& params, const LoraTerm& term, const Blocks& blocks, Scratch& scratch)
      : params_(params),
        term_(term),
        blocks_(blocks),
        da_(term.ids ? nullptr : term.a.grad, term.rank * params.d_in, blocks.workers, scratch),
        db_(term.ids ? nullptr : term.b.grad, term.rank * params.d_out, blocks.workers, scratch),
        g_(term.ids && term.a.grad ? scratch.floats(params.tokens * term.rank) : nullptr) {}

  // Adds the selected run's part to dx, which starts at its first token, and to the sums.
  void run(const LoraFactors<T>& lora, LoraBlock<T>& selected, float* dx, int worker) {
    const int64_t rank = term_.rank, d_in = params_.d_in;
    // Each product fetches what a later one reads first. A Kronecker term would be first, and so in the next block.
    const auto coming = [&](const void* tensor, bool read_here) {
      return !params_.kron.empty() ? selected.next(tensor, d_in) : selected.here(read_here ? tensor : nullptr, d_in);
    };
    const Span x_rows = coming(params_.x, da_.grad), dx_rows = coming(params_.out, lora.expands);
    const Span next = selected.next(params_.dy, params_.d_out);
    const Words h = db_.grad ? down<T>(term_.hidden, selected) : Words{};
    const Matrix<T> dy = selected.rows(params_.dy, params_.d_out, false);
    if (db_.grad) sum_db(dy, h, rank, selected.panel, db_.of(worker), db_.resume(worker), x_rows);
    if (!lora.shrinks) return;
    const Matrix<float> g = selected.shrink(dy, lora.shrinking, dx_rows);
    if (lora.expands) selected.expand(g, lora.expanding, dx, d_in, true, next);
    if (g_) selected.save(g_);
    if (term_.g) selected.save(static_cast<T*>(term_.g));
    if (!da_.grad) return;
    const Words left = view_down(g, selected.thin_spare);
    sum_da(selected.rows(params_.x, d_in, true), left, rank, selected.panel, da_.of(worker), da_.resume(worker), next);
  }

  // Writes this worker's share of both gradients, once every block has run.
  void write(int worker) const {
    da_.write<T>(params_.factor_dtype, worker);
    if (kTiles) {
      db_.write_transposed<T>(params_.factor_dtype, term_.rank, worker);
    } else {
      db_.write<T>(params_.factor_dtype, worker);
    }
    if (term_.ids && term_.b.grad) write_by_id(false, worker);
    if (term_.ids && term_.a.grad) write_by_id(true, worker);
  }

 private:
  // A copy of the selected rows of h or g, for a sum over tokens.
  template <class Element>
  Words down(const void* thin, LoraBlock<T>& selected) const {
    return view_down(selected.template rows<Element>(thin, term_.rank, false), selected.thin_spare, false);
  }

  // A shared factor counts as a table of one row. Each element is summed by one worker, in token order.
  void write_by_id(bool of_a, int worker) const {
    const LoraFactor& factor = of_a ? term_.a : term_.b;
    const int64_t rank = term_.rank, width = of_a ? params_.d_in : params_.d_out, size = rank * width;
    const IdGroups groups(blocks_, term_.ids, term_.gate, factor.is_table);
    Scratch scratch;
    const TileScope tiles;
    LoraBlock<T> selected(params_, blocks_, scratch);
    float* total = scratch.floats(size);
    groups.zero_unused(factor.grad, factor.is_table ? term_.rows : 1,
                       size * (params_.factor_dtype == Dtype::kFloat ? sizeof(float) : sizeof(T)), worker);
    int64_t turn = 0;
    for (const IdGroups::Group& group : groups.groups) {
      // An id with more than one worker's share of the tokens is split by columns.
      const int64_t parts = ceil_div(group.tokens * blocks_.workers, groups.tokens);
      const int64_t share = round_up(ceil_div(width, parts), kPanel);
      for (int64_t first = 0; first < width; first += share) {
        if (turn++ % blocks_.workers != worker) continue;
        const int64_t cols = std::min(share, width - first);
        for (int64_t index = group.first; index < group.end;) {
          const bool accumulate = index > group.first;
          selected.clear(term_);
          while (index < group.end && selected.count() + groups.piece(index).count <= blocks_.size) {
            selected.select(groups.piece(index++));
          }
          const T* wide = static_cast<const T*>(of_a ? params_.x : params_.dy);
          const int64_t coming = index < group.end ? index : groups.after(group, blocks_.workers);
          const Span next = coming < 0 || cols < width
                                ? Span()
                                : Span(wide, groups.piece(coming).start * width, selected.count() * width);
          const Words thin = of_a ? down<float>(g_, selected) : down<T>(term_.hidden, selected);
          const Matrix<T> rows = selected.rows(wide, width, of_a, first, cols);
          (of_a ? sum_da<T> : sum_db<T>)(rows, thin, rank, selected.panel, total, accumulate, next);
        }
        with_factor<T>(params_.factor_dtype, factor.grad, [&](auto* grad) {
          grad += group.id * size;
          if (!of_a && kTiles) return store_transposed(dense<float>(total, rank, cols), grad + first * rank);
          if (!of_a) return convert(grad + first * rank, total, cols * rank);
          for (int64_t i = 0; i < rank; ++i) convert(grad + i * width + first, total + i * cols, cols);
        });
      }
    }
  }

  const AdapterParams& params_;
  const LoraTerm& term_;
  const Blocks& blocks_;
  WorkerSums da_, db_;  // without ids
  float* g_;            // with ids: [tokens, rank]
};
