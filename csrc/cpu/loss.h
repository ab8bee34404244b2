// Folds a tile of a language model's logits into a running softmax: `fold_in_pytorch` in m2a_kernels/loss/fold.py.
// A row is read twice, the second time from the L1 cache, and written once.

M2A_INLINE Vec tanh_of(Vec x) {
  const Bits sign = (Bits)x & 0x80000000u;
  const Vec e = exponential(-2.0f * (Vec)((Bits)x ^ sign));
  return (Vec)((Bits)((1.0f - e) / (1.0f + e)) | sign);
}

// Calls body(word, count) for the vectors of a row on both sides of its target. Whole ones then need no masks.
template <class Body>
M2A_INLINE void for_others(int64_t words, int64_t target, const Body& body) {
  for (int64_t word = 0, end = target; word < words; word = end + 1, end = words) {
    for (; word + kLanes <= end; word += kLanes) body(word, kLanes);
    if (word < end) body(word, end - word);
  }
}

M2A_INLINE Vec first_lanes(Vec values, int64_t count, float rest) {
  return count == kLanes ? values : lane_numbers() < static_cast<uint32_t>(count) ? values : Vec{} + rest;
}

template <class T, bool kCapped>
void fold_row(const FoldParams& p, int64_t token) {
  T* row = static_cast<T*>(p.tile) + token * p.words;
  const int64_t words = p.words, target = std::min<uint64_t>(p.targets[token] - p.first, words);
  const float scale = p.scale, cap = p.cap;
  if (target < words) p.own[token] = load(row + target, 1)[0], row[target] = {};

  Vec tops = Vec{} - __builtin_inff(), more = tops;  // They take turns, or each step would wait for the last.
  for_others(words, target, [&](int64_t word, int64_t count) __attribute__((always_inline)) {
    const Vec z = first_lanes(load(row + word, count), count, -__builtin_inff()), higher = larger(z, tops);
    tops = more, more = higher;
  });
  tops = scale * larger(more, tops);
  if (kCapped) tops = cap * tanh_of(tops);
  float top = p.top[token];
  for (int lane = 0; lane < kLanes; ++lane) top = tops[lane] > top ? tops[lane] : top;

  const int64_t width = p.width;
  float* pull = p.pull + token * width;
  const T* last = static_cast<const T*>(p.last) + token * width;
  const Vec ceiling = Vec{} + top;
  Vec sums = {};
  for_others(words, target, [&](int64_t word, int64_t count) __attribute__((always_inline)) {
    __builtin_prefetch(row + words + word);
    if (word < width) __builtin_prefetch(pull + word), __builtin_prefetch(last + word);
    const Vec scaled = scale * load(row + word, count), squashed = kCapped ? tanh_of(scaled) : scaled;
    // A fused multiply-add would leave the top logit its rounding error, which past 2³⁰ is outside the exponential's
    // range. The choice prevents one, and keeps NaN.
    const Vec logit = kCapped ? cap * squashed : squashed;
    const Vec e = first_lanes(exponential((ceiling < logit ? ceiling : logit) - ceiling), count, 0.0f);
    sums += e;
    store(row + word, kCapped ? e * (1.0f - squashed * squashed) : e, count);
  });
  const float shrink = exponential(Vec{} + (p.top[token] - top))[0];
  float total = p.total[token] * shrink;
  for (int lane = 0; lane < kLanes; ++lane) total += sums[lane];
  p.top[token] = top;
  p.total[token] = total;

  for (int64_t i = 0; i < width; i += kLanes) {
    store(pull + i, (load(pull + i, width - i) + load(last + i, width - i)) * shrink, width - i);
  }
}

template <class T>
void fold(const FoldParams& params) {
  const int workers = workers_for(8 * params.tokens * params.words);
  run_workers(workers, [&](int worker) {
    for (int64_t token = params.tokens * worker / workers; token < params.tokens * (worker + 1) / workers; ++token) {
      params.cap > 0 ? fold_row<T, true>(params, token) : fold_row<T, false>(params, token);
    }
  });
}
