// One LoRA term on one block of tokens, or with ids on each run of tokens that share one. Tokens whose gate is 0 or
// whose id is −1 are left out before any product.

struct RowMask {
  M2A_INLINE RowMask(const LoraTerm& term, int64_t token)
      : key(row_key(term.seed, token)), threshold(term.drop_threshold) {}
  M2A_INLINE Vec apply(Vec value, int64_t col) const {
    return (Vec)((Bits)value & kept(key + (lane_numbers() + static_cast<uint32_t>(col)) * kColumnStep, threshold));
  }
  uint32_t key, threshold;
};

// The columns of x or dy that a sum over tokens copies at a time.
constexpr int64_t kSumCols = kTiles ? 4 * kPanel : kPanel;

// A worker's buffers, shared by all of a projection's LoRA terms, and the tokens that the current term applies to.
template <class T>
class LoraBlock {
 public:
  LoraBlock(const AdapterParams& params, const Blocks& blocks, Scratch& scratch) : blocks_(blocks) {
    for (const KronTerm& term : params.kron) fetches_ &= term.narrow;
    int64_t rank = 0;
    for (const LoraTerm& term : params.lora) rank = std::max(rank, term.rank);
    if (rank == 0) return;
    const int64_t wide = blocks.size * padded(std::max({params.d_in, params.d_out, rank}));
    thin = scratch.floats(blocks.size * padded(rank));
    thin_spare = scratch.floats(blocks.size * padded(rank));
    panel = scratch.floats(blocks.size * kSumCols);
    copied_ = scratch.floats(wide);
    spare_ = scratch.floats(wide);
  }

  // Selects each run of the block in turn, and calls body with its id and the place of its first token in the block.
  template <class Body>
  M2A_INLINE void each_run(const LoraTerm& term, int64_t block, Body body) {
    const Piece* piece = blocks_.pieces.data() + blocks_.first_piece[block];
    const Piece* const last = blocks_.pieces.data() + blocks_.first_piece[block + 1];
    while (piece != last) {
      const int64_t id = term.ids ? term.ids[piece->sample] : 0;
      clear(term);
      for (start_ = piece->start; piece != last && (!term.ids || term.ids[piece->sample] == id); ++piece) {
        if (id >= 0) select(*piece);
        end_ = piece->start + piece->count;
      }
      body(id, start_ - blocks_.start(block));
    }
  }

  void clear(const LoraTerm& term) {
    term_ = &term;
    tokens_.clear();
    scales_.clear();
    count_ = 0;
  }

  // Adds the piece's tokens, unless their gate is 0. Pieces come in order, with at most a block's tokens in all.
  void select(const Piece& piece) {
    const float gate = term_->gate ? term_->gate[piece.sample] : 1.0f;
    if (gate == 0) return;
    for (int64_t i = 0; i < piece.count; ++i) {
      tokens_.push_back(piece.start + i);
      scales_.push_back(term_->scale * gate);
    }
    count_ = tokens_.size();
    consecutive_ = tokens_.back() - tokens_[0] + 1 == count_;
  }

  int64_t count() const { return count_; }

  // The run's rows of a [tokens, width] tensor, which may be null; or the same rows of this worker's next block.
  Span here(const void* tensor, int64_t width) const { return span(tensor, width, start_); }
  Span next(const void* tensor, int64_t width) const {
    return span(tensor, width, start_ + blocks_.workers * blocks_.size);
  }

  // Columns `first` to `first + cols` of the selected rows of a [tokens, width] tensor. A copy lasts until the next.
  template <class Element = T>
  Matrix<Element> rows(const void* tensor, int64_t width, bool dropout, int64_t first, int64_t cols) {
    const Element* from = static_cast<const Element*>(tensor) + first;
    dropout = dropout && term_->drop_threshold;
    if (consecutive_ && !dropout) return {from + tokens_[0] * width, count_, cols, width};
    Element* to = reinterpret_cast<Element*>(copied_);
    for (int64_t i = 0; i < count_; ++i) {
      const Element* row = from + tokens_[i] * width;
      if (dropout) {
        const RowMask mask(*term_, tokens_[i]);
        for (int64_t j = 0; j < cols; j += kLanes)
          store(to + i * cols + j, mask.apply(load(row + j, cols - j), first + j), cols - j);
      } else {
        std::memcpy(to + i * cols, row, cols * sizeof(Element));
      }
    }
    return dense<Element>(to, count_, cols);
  }

  template <class Element = T>
  Matrix<Element> rows(const void* tensor, int64_t width, bool dropout) {
    return rows<Element>(tensor, width, dropout, 0, width);
  }

  // thin = scale · gate · wide · factor. This and the next product fetch `next` as they go.
  Matrix<float> shrink(Matrix<T> wide, const Panels& factor, Span next) {
    const int64_t rank = term_->rank, stride = padded(rank);
    const Words left = view_along(wide, spare_);
    const int64_t depth = words(wide.cols);
    const Product product{{left.data, left.stride, 1}, factor.right(), thin, stride, count_, rank, depth, false};
    multiply(product, next.during(product));
    for (int64_t i = 0; i < count_; ++i) convert(thin + i * stride, thin + i * stride, rank, scales_[i]);
    return {thin, count_, rank, stride};
  }

  // Adds narrow · factor to the selected rows of the sums, which start at the run's first token.
  void expand(Matrix<float> narrow, const Panels& factor, float* sums, int64_t cols, bool dropout, Span next) {
    dropout = dropout && term_->drop_threshold;
    const bool direct = consecutive_ && !dropout;
    const Words left = view_along(narrow, thin_spare);
    float* out = direct ? sums + (tokens_[0] - start_) * cols : spare_;
    const int64_t depth = kTiles ? padded(words(narrow.cols)) : words(narrow.cols);  // Both are filled up with zeros.
    const Product product{{left.data, left.stride, 1}, factor.right(), out, cols, count_, cols, depth, direct};
    multiply(product, next.during(product));
    for (int64_t i = 0; i < count_ && !direct; ++i) {
      float* row = sums + (tokens_[i] - start_) * cols;
      if (dropout) {
        const RowMask mask(*term_, tokens_[i]);
        for (int64_t j = 0; j < cols; j += kLanes) {
          store(row + j, load(row + j, cols - j) + mask.apply(load(out + i * cols + j, cols - j), j), cols - j);
        }
      } else {
        add(row, out + i * cols, cols);
      }
    }
  }

  // Keeps the run's rank-sized product in a [tokens, rank] tensor, with zeros for the tokens left out.
  template <class Element>
  void save(Element* to) {
    const int64_t rank = term_->rank;
    if (count_ < end_ - start_) std::memset(to + start_ * rank, 0, (end_ - start_) * rank * sizeof(Element));
    for (int64_t i = 0; i < count_; ++i) convert(to + tokens_[i] * rank, thin + i * padded(rank), rank);
  }

  float *thin = nullptr, *thin_spare = nullptr, *panel = nullptr;

 private:
  Span span(const void* tensor, int64_t width, int64_t first) const {
    const int64_t count = std::min(end_ - start_, blocks_.tokens - first);
    return fetches_ && count > 0 ? Span(static_cast<const T*>(tensor), first * width, count * width) : Span();
  }

  const Blocks& blocks_;
  const LoraTerm* term_ = nullptr;
  float *copied_ = nullptr, *spare_ = nullptr;
  std::vector<int64_t> tokens_;
  std::vector<float> scales_;
  int64_t start_ = 0, end_ = 0, count_ = 0;
  bool consecutive_ = false;
  bool fetches_ = true;  // Wide Kronecker terms fetch for themselves, token by token.
};

// A term's factors as right operands: Aᵀ and Bᵀ going forward, B and A going backward. Shared factors are filled once
// for all workers. A table's row is gathered by each worker, into its own copy of this.
template <class T>
struct LoraFactors {
  LoraFactors(const AdapterParams& params, const LoraTerm& term, bool forward, Scratch& scratch)
      : params(params), term(term), forward(forward), expands(params.out && !term.merged) {
    shrinks = expands || (forward ? term.hidden != nullptr : term.a.grad || term.g);
    allocate(false, scratch);
  }

  LoraFactors for_worker(Scratch& scratch) const {
    LoraFactors own = *this;
    own.allocate(true, scratch);
    return own;
  }

  void fill_shared(int worker, int workers) const { fill(false, 0, worker, workers); }

  void gather(int64_t id) {
    if (term.ids && std::exchange(gathered_, id) != id) fill(true, id, 0, 1);
  }

  const AdapterParams& params;
  const LoraTerm& term;
  bool forward, expands, shrinks;
  Panels shrinking, expanding;

 private:
  void allocate(bool tables, Scratch& scratch) {
    if (shrinks && (forward ? term.a : term.b).is_table == tables) {
      shrinking = Panels(scratch, forward ? params.d_in : params.d_out, term.rank);
    }
    if (expands && (forward ? term.b : term.a).is_table == tables) {
      expanding = Panels(scratch, term.rank, forward ? params.d_out : params.d_in);
    }
  }

  void fill(bool tables, int64_t id, int worker, int workers) const {
    if (term.a.is_table == tables && (forward ? shrinks : expands)) {
      with_factor<T>(params.factor_dtype, term.a.data, [&](auto* a) {
        (forward ? shrinking : expanding)
            .fill(dense(a + id * term.a.row_stride, term.rank, params.d_in), forward, worker, workers);
      });
    }
    if (term.b.is_table == tables && (forward ? expands : shrinks)) {
      with_factor<T>(params.factor_dtype, term.b.data, [&](auto* b) {
        (forward ? expanding : shrinking)
            .fill(dense(b + id * term.b.row_stride, params.d_out, term.rank), forward, worker, workers);
      });
    }
  }

  int64_t gathered_ = -1;
};
