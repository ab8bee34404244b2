// Both passes of attention for one block of queries. m2a_kernels/attention/reference.py has the formulas.
//
// Scores are held as [keys, queries]: each lane has a query of its own, so the softmax needs no sum across lanes. The
// heads that share a key head count as further queries, which fills the lanes and shortens a causal block's diagonal.

// What one vector of a block's queries sees and keeps of one key after another.
template <bool kDrops>
struct Lanes {
  Lanes() = default;
  M2A_INLINE Lanes(const AttentionParams& params, const QueryBlock& block, int64_t lane, uint32_t key)
      : past_first(key - read_whole<Bits>(block.firsts + lane)),
        count(read_whole<Bits>(block.counts + lane)),
        place(read_whole<Bits>(block.masks + lane) + key * kColumnStep),
        scale(params.scale),
        threshold(params.drop_threshold) {}

  M2A_INLINE Vec next_score(const float* product) {
    const Vec score = past_first < count ? read_whole<Vec>(product) * scale : Vec{} - __builtin_inff();
    past_first += 1;
    return score;
  }
  M2A_INLINE Bits next_kept() {
    const Bits keeps = kDrops ? kept(place, threshold) : ~Bits{};
    place += kColumnStep;
    return keeps;
  }

  Bits past_first, count, place;  // the first wraps round for a key before those seen
  float scale;
  uint32_t threshold;
};

// The keys of one step.
struct KeyRange {
  KeyRange(const QueryBlock& block, int64_t first)
      : first(first), count(round_up(std::min(block.end(), first - first % kKeys + kKeys) - first, kPerWord)) {}

  int64_t first, count;
};

// A worker's buffers. Scores become words where they lie: along a row at its start, or down in a word's upper row.
class BlockPasses {
 public:
  BlockPasses(const AttentionParams& params, Scratch& scratch) : params_(params) {
    for (float** rows : {&sums_, &q_columns_, &dy_columns_, &q_rows_, &dy_rows_}) {
      *rows = scratch.floats(kQueries * padded(params.size));
    }
    for (float** scores : {&weights_, &slopes_, &slopes_along_}) *scores = scratch.floats(kKeys * kQueries);
  }

  // Writes y and the log-sums.
  template <class T>
  void forward(const QueryBlock& block, Words k_rows, const Word* v_columns) {
    block.copy_columns<T>(params_.q, q_columns_, padded(block.count));
    std::fill_n(tops_, kQueries, -__FLT_MAX__);
    std::fill_n(totals_, kQueries, 0.0f);
    for (KeyRange keys(block, block.begin()); keys.first < block.end(); keys = {block, keys.first + keys.count}) {
      sum_over_size(keys, k_rows, q_columns_, weights_, padded(block.count));
      params_.drop_threshold ? exponentiate<true>(block, keys) : exponentiate<false>(block, keys);
      sum_over_keys(block, keys, v_columns, weights_);
    }
    const float keep = 1 - params_.dropout;
    for (int64_t i = 0; i < block.count; ++i) {
      params_.log_sums[block.tokens[i] * params_.heads + block.heads[i]] = tops_[i] + __builtin_logf(totals_[i]);
    }
    for (float& total : totals_) total = 1 / (total * keep);
    block.store_rows<T>(params_.y, sums_, totals_);
  }

  // Writes dq, and adds to dk and dv, which are [keys, padded(size)] and lack their constant factors.
  template <class T>
  void backward(const QueryBlock& block, Words k_rows, const Word* k_columns, Words v_rows, float* dk, float* dv) {
    const int64_t lanes = round_up(block.count, kWide);
    block.copy_columns<T>(params_.q, q_columns_, lanes);
    block.copy_rows<T>(params_.q, q_rows_);
    block.copy_columns<T>(params_.dy, dy_columns_, lanes);
    block.copy_rows<T>(params_.dy, dy_rows_);
    block.dot<T>(params_.y, params_.dy, totals_, lanes);
    for (int64_t i = 0; i < lanes; ++i) {
      tops_[i] = i < block.count ? params_.log_sums[block.tokens[i] * params_.heads + block.heads[i]] : 0;
    }
    for (KeyRange keys(block, block.begin()); keys.first < block.end(); keys = {block, keys.first + keys.count}) {
      sum_over_size(keys, k_rows, q_columns_, weights_, lanes);
      sum_over_size(keys, v_rows, dy_columns_, slopes_, lanes);
      params_.drop_threshold ? differentiate<true>(block, keys) : differentiate<false>(block, keys);
      sum_over_keys(block, keys, k_columns, slopes_);
      sum_over_queries(block, keys, {weights_, kQueries}, dy_rows_, dv);
      sum_over_queries(block, keys, {slopes_along_, words(kQueries)}, q_rows_, dk);
    }
    std::fill_n(totals_, kQueries, params_.scale);
    block.store_rows<T>(params_.dq, sums_, totals_);
  }

 private:
  // out[keys, queries] = rows · columns
  void sum_over_size(KeyRange keys, Words rows, const Word* columns, float* out, int64_t lanes) const {
    multiply({{rows.data + keys.first * rows.stride, rows.stride, 1}, {columns, kQueries}, out, kQueries,
              grained(keys.count), lanes, grained(words(params_.size)), false});
  }

  // sums[size, queries] (+)= columns · scores
  void sum_over_keys(const QueryBlock& block, KeyRange keys, const Word* columns, Word* scores) const {
    const int64_t depth = grained(words(keys.count));
    for (int64_t word = words(keys.count); word < depth; ++word) clear(scores + word * kPerWord * kQueries, kQueries);
    multiply({{columns + column_of(keys.first, block.size), words(kKeys), 1}, {scores, kPerWord * kQueries}, sums_,
              kQueries, grained(block.size), padded(block.count), depth, keys.first > block.begin()});
  }

  // out[keys, size] += scores · rows
  void sum_over_queries(const QueryBlock& block, KeyRange keys, Words scores, const Word* rows, float* out) const {
    const int64_t width = padded(block.size);
    multiply({{scores.data, scores.stride, 1}, {rows, width}, out + keys.first * width, width,
              grained(keys.count), width, grained(words(block.count)), true});
  }

  static M2A_INLINE void clear(float* row, int64_t count) {
    M2A_UNROLL for (int64_t lane = 0; lane < count; lane += kLanes) store_whole(row + lane, Vec{});
  }

  // Turns k · q into e^(score − top). Where a query's top score rises, what it has summed so far shrinks.
  template <bool kDrops>
  __attribute__((noinline)) void exponentiate(const QueryBlock& block, const KeyRange keys) {
    for (int64_t lane = 0; lane < block.count; lane += kLanes) {
      Lanes<kDrops> lanes(params_, block, lane, keys.first);
      float *const begin = weights_ + lane, *const end = begin + keys.count * kQueries;
      const Vec before = read_whole<Vec>(tops_ + lane);
      Vec top = before, total = {};
      for (float* at = begin; at < end; at += kPerWord * kQueries) {
        Vec scores[kPerWord];
        M2A_UNROLL for (int i = 0; i < kPerWord; ++i) {
          store_whole(at + i * kQueries, scores[i] = lanes.next_score(at + i * kQueries));
        }
        top = larger(larger(scores[0], scores[kPerWord - 1]), top);
      }
      for (float* at = begin; at < end; at += kPerWord * kQueries) {
        Vec weights[kPerWord];
        M2A_UNROLL for (int i = 0; i < kPerWord; ++i) {
          const Vec weight = exponential(read_whole<Vec>(at + i * kQueries) - top);
          total += weight;
          weights[i] = (Vec)((Bits)weight & lanes.next_kept());
        }
        store_whole(at, pack_down(weights));
      }
      const Vec shrink = exponential(before - top);
      store_whole(tops_ + lane, top);
      store_whole(totals_ + lane, read_whole<Vec>(totals_ + lane) * shrink + total);
      if (keys.first == block.begin()) continue;
      for (float *at = sums_ + lane, *stop = at + block.size * kQueries; at < stop; at += kQueries) {
        store_whole(at, read_whole<Vec>(at) * shrink);
      }
    }
  }

  // Turns k · q into the kept weights, and v · dy into the scores' gradient, a square of one word's sides at a time.
  template <bool kDrops>
  __attribute__((noinline)) void differentiate(const QueryBlock& block, const KeyRange keys) {
    float *const weights = weights_, *const slopes = slopes_, *const slopes_along = slopes_along_;
    const float boost = kDrops ? 1 / (1 - params_.dropout) : 1;
    for (int64_t lane = 0; lane < block.count; lane += kWide) {
      Lanes<kDrops> lanes[kPerWord];
      Vec log_sums[kPerWord], means[kPerWord];
      M2A_UNROLL for (int j = 0; j < kPerWord; ++j) {
        lanes[j] = {params_, block, lane + j * kLanes, static_cast<uint32_t>(keys.first)};
        log_sums[j] = read_whole<Vec>(tops_ + lane + j * kLanes);
        means[j] = read_whole<Vec>(totals_ + lane + j * kLanes);
      }
      for (int64_t key = 0; key < keys.count; key += kPerWord) {
        Vec down[kPerWord][kPerWord];
        M2A_UNROLL for (int i = 0; i < kPerWord; ++i) {
          Vec kept_weights[kPerWord], along[kPerWord];
          M2A_UNROLL for (int j = 0; j < kPerWord; ++j) {
            const int64_t at = (key + i) * kQueries + lane + j * kLanes;
            const Vec weight = exponential(lanes[j].next_score(weights + at) - log_sums[j]);
            const Bits keeps = lanes[j].next_kept();
            kept_weights[j] = (Vec)((Bits)weight & keeps);
            down[j][i] = along[j] = weight * ((Vec)(read_whole<Bits>(slopes + at) & keeps) * boost - means[j]);
          }
          store_whole(weights + (key + i) * kQueries + words(lane), pack_along(kept_weights));
          store_whole(slopes_along + words((key + i) * kQueries + lane), pack_along(along));
        }
        M2A_UNROLL for (int j = 0; j < kPerWord; ++j) {
          store_whole(slopes + key * kQueries + lane + j * kLanes, pack_down(down[j]));
        }
      }
    }
    for (int64_t key = keys.count; key < grained(keys.count); ++key) {
      clear(weights + key * kQueries, words(kQueries));
      clear(slopes_along + key * words(kQueries), words(kQueries));
    }
  }

  const AttentionParams& params_;
  float *sums_, *q_columns_, *dy_columns_, *q_rows_, *dy_rows_, *weights_, *slopes_, *slopes_along_;
  // For each query: its top score and its sum of weights, or in the backward pass its log-sum and y · dy.
  alignas(64) float tops_[kQueries], totals_[kQueries];
};
