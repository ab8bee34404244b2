// One LoRA term on one block of tokens. Tokens whose gate is 0 are left out before any product.

// The mask of m2a_kernels/dropout.py.
template <class U>
M2A_INLINE U mix(U value) {
  value = (value ^ (value >> 16)) * 0x21F0AAADu;
  value = (value ^ (value >> 15)) * 0x735A2D97u;
  return value ^ (value >> 15);
}

struct RowMask {
  M2A_INLINE RowMask(const LoraTerm& term, int64_t token) : threshold(term.drop_threshold) {
    key = mix(mix(static_cast<uint32_t>(token ^ term.seed)) + static_cast<uint32_t>(term.seed >> 32));
  }
  M2A_INLINE Vec apply(Vec value, int64_t col) const {
    const Bits random = mix(key + (lane_numbers() + static_cast<uint32_t>(col)) * 0x61C88647u) >> 8;
    return (Vec)((Bits)value & (Bits)(random >= threshold));
  }
  uint32_t key, threshold;
};

// A worker's buffers, shared by all of a projection's LoRA terms, and the tokens that the current term applies to.
template <class T>
class LoraBlock {
 public:
  LoraBlock(const AdapterParams& params, const Blocks& blocks, Scratch& scratch) : blocks_(blocks) {
    int64_t rank = 0;
    for (const LoraTerm& term : params.lora) rank = std::max(rank, term.rank);
    if (rank == 0) return;
    const int64_t wide = blocks.size * padded(std::max({params.d_in, params.d_out, rank}));
    thin = scratch.floats(blocks.size * padded(rank));
    thin_spare = scratch.floats(blocks.size * padded(rank));
    panel = scratch.floats(blocks.size * kPanel);
    copied_ = scratch.floats(wide);
    spare_ = scratch.floats(wide);
  }

  // Lists the block's tokens whose gate is not 0, and returns their number.
  int64_t select(const LoraTerm& term, int64_t block) {
    term_ = &term;
    start_ = blocks_.start(block);
    tokens_.clear();
    scales_.clear();
    for (int64_t index = blocks_.first_piece[block]; index < blocks_.first_piece[block + 1]; ++index) {
      const Piece& piece = blocks_.pieces[index];
      const float gate = term.gate ? term.gate[piece.sample] : 1.0f;
      for (int64_t i = 0; i < piece.count && gate != 0; ++i) {
        tokens_.push_back(piece.start + i);
        scales_.push_back(term.scale * gate);
      }
    }
    count_ = tokens_.size();
    consecutive_ = count_ > 0 && tokens_.back() - tokens_[0] + 1 == count_;
    return count_;
  }

  // The selected rows of a [tokens, cols] tensor. A copy lasts until the next one is made.
  Matrix<T> rows(const void* tensor, int64_t cols, bool dropout) {
    const T* from = static_cast<const T*>(tensor);
    dropout = dropout && term_->drop_threshold;
    if (consecutive_ && !dropout) return dense(from + tokens_[0] * cols, count_, cols);
    T* to = reinterpret_cast<T*>(copied_);
    for (int64_t i = 0; i < count_; ++i) {
      const T* row = from + tokens_[i] * cols;
      if (dropout) {
        const RowMask mask(*term_, tokens_[i]);
        for (int64_t j = 0; j < cols; j += kLanes)
          store(to + i * cols + j, mask.apply(load(row + j, cols - j), j), cols - j);
      } else {
        std::memcpy(to + i * cols, row, cols * sizeof(T));
      }
    }
    return dense<T>(to, count_, cols);
  }

  // thin = scale · gate · wide · factor
  Matrix<float> shrink(Matrix<T> wide, const Panels& factor) {
    const int64_t rank = term_->rank, stride = padded(rank);
    const Words left = view_along(wide, spare_);
    multiply({{left.data, left.stride, 1}, factor.right(), thin, stride, count_, rank, words(wide.cols), false});
    for (int64_t i = 0; i < count_; ++i) convert(thin + i * stride, thin + i * stride, rank, scales_[i]);
    return {thin, count_, rank, stride};
  }

  // Adds narrow · factor to the selected rows of the block's [size, cols] sums.
  void expand(Matrix<float> narrow, const Panels& factor, float* sums, int64_t cols, bool dropout) {
    dropout = dropout && term_->drop_threshold;
    const bool direct = consecutive_ && !dropout;
    const Words left = view_along(narrow, thin_spare);
    float* out = direct ? sums + (tokens_[0] - start_) * cols : spare_;
    multiply({{left.data, left.stride, 1}, factor.right(), out, cols, count_, cols, words(narrow.cols), direct});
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

  // Keeps the rank-sized product for the backward pass, with zeros for the tokens left out.
  void save(int64_t block) {
    const int64_t rank = term_->rank;
    T* hidden = static_cast<T*>(term_->hidden);
    if (count_ < blocks_.length(block))
      std::memset(hidden + start_ * rank, 0, blocks_.length(block) * rank * sizeof(T));
    for (int64_t i = 0; i < count_; ++i) convert(hidden + tokens_[i] * rank, thin + i * padded(rank), rank);
  }

  float *thin = nullptr, *thin_spare = nullptr, *panel = nullptr;

 private:
  const Blocks& blocks_;
  const LoraTerm* term_ = nullptr;
  float *copied_ = nullptr, *spare_ = nullptr;
  std::vector<int64_t> tokens_;
  std::vector<float> scales_;
  int64_t start_ = 0, count_ = 0;
  bool consecutive_ = false;
};

// A term's factors as right operands: Aᵀ and Bᵀ going forward, B and A going backward.
template <class T>
struct LoraFactors {
  LoraFactors(const AdapterParams& params, const LoraTerm& term, bool forward, Scratch& scratch)
      : params(params), term(term), forward(forward), expands(params.out && !term.merged) {
    shrinks = expands || (forward ? term.hidden : term.da);
    if (shrinks) shrinking = Panels(scratch, forward ? params.d_in : params.d_out, term.rank);
    if (expands) expanding = Panels(scratch, term.rank, forward ? params.d_out : params.d_in);
  }

  void fill(int worker, int workers) const {
    if (forward ? shrinks : expands) {
      with_factor<T>(params.factor_dtype, term.a, [&](auto* a) {
        (forward ? shrinking : expanding).fill(dense(a, term.rank, params.d_in), forward, worker, workers);
      });
    }
    if (forward ? expands : shrinks) {
      with_factor<T>(params.factor_dtype, term.b, [&](auto* b) {
        (forward ? expanding : shrinking).fill(dense(b, params.d_out, term.rank), forward, worker, workers);
      });
    }
  }

  const AdapterParams& params;
  const LoraTerm& term;
  bool forward, expands, shrinks;
  Panels shrinking, expanding;
};
