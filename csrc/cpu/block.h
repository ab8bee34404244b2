// What the forward and the backward pass share: the factors made ready, and a block's fp32 sums.

template <class T>
struct Factors {
  Factors(const AdapterParams& params, const Blocks& blocks, bool forward, Scratch& scratch) {
    for (const LoraTerm& term : params.lora) lora.push_back(LoraFactors<T>(params, term, forward, scratch));
    for (std::vector<KronTerm>& terms : stack_terms(params.kron)) {
      kron.push_back(KronStack<T>(params, std::move(terms), scratch));
    }
    if (lora.empty()) return;
    run_workers(blocks.workers, [&](int worker) {
      for (const LoraFactors<T>& factors : lora) factors.fill(worker, blocks.workers);
    });
  }

  std::vector<LoraFactors<T>> lora;
  std::vector<KronStack<T>> kron;
};

// A block of the output in fp32: the output itself if it is fp32, and otherwise a buffer that is rounded once.
template <class T>
class BlockSums {
 public:
  BlockSums(const AdapterParams& params, const Blocks& blocks, int64_t cols, Scratch& scratch)
      : params_(params), blocks_(blocks), cols_(cols) {
    if (!std::is_same_v<T, float> && params.out) buffer_ = scratch.floats(blocks.size * cols);
  }

  // Returns the sums, holding the addend; or null if there is no output.
  float* open(int64_t block) const {
    if (!params_.out) return nullptr;
    const int64_t offset = blocks_.start(block) * cols_, count = blocks_.length(block) * cols_;
    float* sums = buffer_ ? buffer_ : static_cast<float*>(params_.out) + offset;
    if (!params_.addend) {
      std::memset(sums, 0, count * sizeof(float));
    } else if (buffer_ || params_.addend != params_.out) {
      convert(sums, static_cast<const T*>(params_.addend) + offset, count);
    }
    return sums;
  }

  void close(int64_t block) const {
    if (buffer_) convert(static_cast<T*>(params_.out) + blocks_.start(block) * cols_, buffer_, blocks_.length(block) * cols_);
  }

 private:
  const AdapterParams& params_;
  const Blocks& blocks_;
  int64_t cols_;
  float* buffer_ = nullptr;
};
