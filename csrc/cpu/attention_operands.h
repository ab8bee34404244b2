// The copies of q, k, v and dy that attention's products read, and the way back for their results.
//
// Every copy is filled with zeros up to whole tiles of the matrix unit, so that no product has a remainder.

// A block of queries meets this many keys at a time. With 32 queries, the sums for dk and dv of 2,048 keys are read so
// often that the backward pass takes a third longer; larger blocks gain nothing.
constexpr int64_t kQueries = kLanes == 8 ? 48 : 64, kKeys = 128;
// A product's rows and its words of depth come in multiples of this.
constexpr int64_t kGrain = kTiles ? 16 : 1;
// The elements in one vector of words.
constexpr int64_t kWide = kLanes * kPerWord;

constexpr int64_t grained(int64_t count) { return round_up(count, kGrain); }

template <class T>
M2A_INLINE T* head_of(const Heads& tensor, int64_t token, int64_t head) {
  return static_cast<T*>(tensor.data) + token * tensor.token_stride + head * tensor.head_stride;
}

// As `words_along` and `words_down`, from vectors that are neighbours in a row or in a column.
M2A_INLINE Vec pack_along(const Vec (&parts)[kPerWord]) {
#if M2A_PAIRS
  return (Vec)_mm512_cvtne2ps_pbh(parts[1], parts[0]);
#else
  return parts[0];
#endif
}
M2A_INLINE Vec pack_down(const Vec (&parts)[kPerWord]) {
#if M2A_PAIRS
  const Bits interleave = lane_numbers() * 0x10001 + (kLanes << 16);
  return (Vec)_mm512_permutexvar_epi16((__m512i)interleave, (__m512i)pack_along(parts));
#else
  return parts[0];
#endif
}

// Undoes `words_along`.
template <class T>
M2A_INLINE void store_words(T* to, Vec value, int64_t count) {
#if M2A_PAIRS
  _mm512_mask_storeu_epi16(to, _bzhi_u32(~0u, count < 32 ? count : 32), (__m512i)value);
#else
  store(to, value, count);
#endif
}

M2A_INLINE void store_transposed(Word* to, int64_t stride, Vec (&square)[kLanes]) {
  transpose(square);
  M2A_UNROLL for (int i = 0; i < kLanes; ++i) store_whole(to + i * stride, square[i]);
}

// Where a key's column begins in `Keys::columns`.
constexpr int64_t column_of(int64_t key, int64_t size) {
  return words(key - key % kKeys) * padded(size) + words(key % kKeys);
}

// The keys or the values that a share sees.
template <class T>
struct Keys {
  Keys(const AttentionParams& params, const Heads& tensor, const Share& share)
      : from{head_of<T>(tensor, share.start + share.first_key, share.key_head), share.keys(), params.size,
             tensor.token_stride} {}

  // [keys, words(size)], for a sum over the head's size.
  __attribute__((noinline)) Words rows(Scratch& scratch) const {
    const int64_t stride = padded(words(from.cols));
    Word* to = scratch.floats(padded(from.rows) * stride);
    copy_along(from, to, stride);
    std::fill(to + from.rows * stride, to + padded(from.rows) * stride, 0.0f);
    return {to, stride};
  }

  // [size, words(kKeys)] for each kKeys keys in turn, for a sum over the keys.
  __attribute__((noinline)) const Word* columns(Scratch& scratch) const {
    Word* to = scratch.floats(words(round_up(from.rows, kKeys)) * padded(from.cols));
    for (int64_t key = 0; key < from.rows; key += kWide) {
      for (int64_t col = 0; col < from.cols; col += kLanes) {
        Vec square[kLanes];
        M2A_UNROLL for (int i = 0; i < kLanes; ++i) {
          const int64_t row = key + i * kPerWord;
          square[i] = row >= from.rows
                          ? Vec{}
                          : words_down(from.row(row) + col, from.stride, row + 1 < from.rows, from.cols - col, 1);
        }
        store_transposed(to + column_of(key, from.cols) + col * words(kKeys), words(kKeys), square);
      }
    }
    return to;
  }

  Matrix<T> from;
};

// Up to kQueries queries of a share. Keys are numbered from the share's first. A lane with no query sees no key.
struct QueryBlock {
  QueryBlock(const AttentionParams& params, const Share& share, int64_t first)
      : count(std::min(kQueries, share.end - first)), size(params.size) {
    const int64_t group = params.heads / params.key_heads;
    int64_t place = first / group, member = first % group;
    for (int64_t i = 0; i < count; ++i) {
      tokens[i] = share.start + place;
      heads[i] = share.key_head * group + member;
      firsts[i] = first_key(params, place) - share.first_key;
      counts[i] = end_key(params, place, share.length) - first_key(params, place);
      if (++member == group) member = 0, ++place;
    }
    for (int64_t i = 0; i < count && params.drop_threshold; ++i) {
      masks[i] = row_key(params.seed, tokens[i] * params.heads + heads[i]) + share.first_key * kColumnStep;
    }
  }

  // The keys that any query sees, from the start of a word or of a tile.
  int64_t begin() const { return firsts[0] - firsts[0] % (kGrain * kPerWord); }
  int64_t end() const { return int64_t{firsts[count - 1]} + counts[count - 1]; }

  template <class T>
  M2A_INLINE T* row(const Heads& tensor, int64_t query) const {
    return head_of<T>(tensor, tokens[query], heads[query]);
  }

  // Writes [words(size), kQueries], for a sum over the head's size, in the first `lanes` lanes.
  template <class T>
  __attribute__((noinline)) void copy_columns(const Heads& from, Word* to, int64_t lanes) const {
    for (int64_t lane = 0; lane < lanes; lane += kLanes) {
      for (int64_t col = 0; col < size; col += kWide) {
        Vec square[kLanes];
        M2A_UNROLL for (int i = 0; i < kLanes; ++i) {
          square[i] = lane + i < count ? words_along(row<T>(from, lane + i) + col, size - col, 1) : Vec{};
        }
        store_transposed(to + words(col) * kQueries + lane, kQueries, square);
      }
    }
  }

  // Writes [words(queries), padded(size)], for a sum over the queries.
  template <class T>
  __attribute__((noinline)) void copy_rows(const Heads& from, Word* to) const {
    const int64_t stride = padded(size);
    for (int64_t i = 0; i < count; i += kPerWord) {
      const T *upper = row<T>(from, i), *lower = row<T>(from, std::min(i + 1, count - 1));
      for (int64_t col = 0; col < size; col += kLanes) {
        store_whole(to + words(i) * stride + col, words_down(upper + col, lower - upper, i + 1 < count, size - col, 1));
      }
    }
    std::fill(to + words(count) * stride, to + grained(words(count)) * stride, 0.0f);
  }

  // Writes each query's row of `to`: its lane of `sums`, which is [size, kQueries], times its factor.
  template <class T>
  __attribute__((noinline)) void store_rows(const Heads& to, const float* sums, const float* factors) const {
    for (int64_t lane = 0; lane < count; lane += kLanes) {
      const Vec factor = read_whole<Vec>(factors + lane);
      for (int64_t col = 0; col < size; col += kWide) {
        Vec square[kLanes];
        M2A_UNROLL for (int i = 0; i < kLanes; ++i) {
          Vec parts[kPerWord];
          M2A_UNROLL for (int j = 0; j < kPerWord; ++j) {
            parts[j] = read_whole<Vec>(sums + std::min(col + i * kPerWord + j, size - 1) * kQueries + lane) * factor;
          }
          square[i] = pack_down(parts);
        }
        transpose(square);
        M2A_UNROLL for (int i = 0; i < kLanes; ++i) {
          if (lane + i < count) store_words(row<T>(to, lane + i) + col, square[i], size - col);
        }
      }
    }
  }

  // Writes the dot product of each query's rows of two tensors, in the first `lanes` lanes.
  template <class T>
  __attribute__((noinline)) void dot(const Heads& left, const Heads& right, float* to, int64_t lanes) const {
    for (int64_t lane = 0; lane < lanes; lane += kLanes) {
      Vec sums[kLanes];
      for (int64_t i = lane; i < lane + kLanes; ++i) {
        Vec sum = {};
        for (int64_t col = 0; i < count && col < size; col += kWide) {
          sum = multiply_add(words_along(row<T>(left, i) + col, size - col, 1),
                             words_along(row<T>(right, i) + col, size - col, 1), sum);
        }
        sums[i - lane] = sum;
      }
      store_whole(to + lane, sum_each(sums));
    }
  }

  int64_t count, size;
  int64_t tokens[kQueries], heads[kQueries];
  uint32_t firsts[kQueries] = {}, counts[kQueries] = {};  // of the keys that each query sees
  uint32_t masks[kQueries] = {};                          // the dropout's `place` for key 0
};
