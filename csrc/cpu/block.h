// What the forward and the backward pass share: the factors made ready, and a block's fp32 sums.

template <class T>
struct Factors {
  Factors(const AdapterParams& params, const Blocks& blocks, bool forward, Scratch& scratch) {
    for (const LoraTerm& term : params.lora) lora.push_back(LoraFactors<T>(params, term, forward, scratch));
    T* hidden = static_cast<T*>(params.kron_hidden);
    for (std::vector<KronTerm>& terms : stack_terms(params.kron)) {
      const KronStack<T>& stack = kron.emplace_back(KronStack<T>(params, std::move(terms), hidden, scratch));
      if (hidden && stack.narrow()) hidden += params.tokens * stack.m * stack.q * stack.count;
    }
    if (lora.empty()) return;
    run_workers(blocks.workers, [&](int worker) {
      for (const LoraFactors<T>& factors : lora) factors.fill_shared(worker, blocks.workers);
    });
  }

  std::vector<LoraFactors<T>> lora_for_worker(Scratch& scratch) const {
    std::vector<LoraFactors<T>> own;
    for (const LoraFactors<T>& factors : lora) own.push_back(factors.for_worker(scratch));
    return own;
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

  // Whether the sums hold the addend from the start. Otherwise they start undefined, and `close` adds it.
  bool in_place() const { return !buffer_ && params_.addend == params_.out; }

  // Returns the sums, or null if there is no output. With `clear`, undefined sums are zeroed.
  float* open(int64_t block, bool clear) const {
    if (!params_.out) return nullptr;
    float* sums = sums_of(block);
    if (clear && !in_place()) std::memset(sums, 0, blocks_.length(block) * cols_ * sizeof(float));
    return sums;
  }

  void close(int64_t block) const {
    if (!params_.out || in_place() || (!buffer_ && !params_.addend)) return;
    const int64_t offset = blocks_.start(block) * cols_, count = blocks_.length(block) * cols_;
    const float* sums = sums_of(block);
    T* out = static_cast<T*>(params_.out) + offset;
    if (!params_.addend) return convert(out, sums, count);
    const T* addend = static_cast<const T*>(params_.addend) + offset;
    int64_t i = 0;
    for (; i + kLanes <= count; i += kLanes) store(out + i, load(sums + i, kLanes) + load(addend + i, kLanes), kLanes);
    if (i < count) store(out + i, load(sums + i, count - i) + load(addend + i, count - i), count - i);
  }

  const T* output(int64_t token) const {
    return params_.out ? static_cast<const T*>(params_.out) + token * cols_ : nullptr;
  }

 private:
  float* sums_of(int64_t block) const {
    return buffer_ ? buffer_ : static_cast<float*>(params_.out) + blocks_.start(block) * cols_;
  }

  const AdapterParams& params_;
  const Blocks& blocks_;
  int64_t cols_;
  float* buffer_ = nullptr;
};
