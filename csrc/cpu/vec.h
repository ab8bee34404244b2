// One vector of M2A_LANES floats: loads and stores of each dtype, whole or partial, and the multiply-add.
//
// Products work on 32-bit *words*. A word is one float, or with M2A_PAIRS two bf16 values that are neighbours along
// the summed dimension, which one instruction multiplies pairwise and adds in fp32.

constexpr int kLanes = M2A_LANES;
constexpr int kPerWord = M2A_PAIRS ? 2 : 1;

using Word = float;
using Vec = float __attribute__((vector_size(kLanes * 4)));
using Bits = uint32_t __attribute__((vector_size(kLanes * 4)));
using Shorts = uint16_t __attribute__((vector_size(kLanes * 2)));

struct Bfloat16 {
  uint16_t bits;
};
struct Half {
  uint16_t bits;
};

// The dtype whose rows are words as they stand.
using Native = std::conditional_t<M2A_PAIRS, Bfloat16, float>;

constexpr int64_t words(int64_t count) { return ceil_div(count, kPerWord); }
constexpr int64_t padded(int64_t count) { return round_up(count, kLanes); }

template <class V>
M2A_INLINE V read_whole(const void* from) {
  V value;
  __builtin_memcpy(&value, from, sizeof(V));
  return value;
}

M2A_INLINE Bits lane_numbers() {
  static constexpr uint32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return read_whole<Bits>(numbers);
}

// `count` is how many elements remain in the row: at least 1, and any number past kLanes. Missing lanes read as 0.
#if M2A_LANES == 16
M2A_INLINE __mmask16 lane_mask(int64_t count) { return _bzhi_u32(0xFFFF, count < 16 ? count : 16); }
M2A_INLINE Vec load(const float* from, int64_t count) { return _mm512_maskz_loadu_ps(lane_mask(count), from); }
M2A_INLINE void store(float* to, Vec value, int64_t count) { _mm512_mask_storeu_ps(to, lane_mask(count), value); }
M2A_INLINE Shorts load_shorts(const void* from, int64_t count) {
  return (Shorts)_mm256_maskz_loadu_epi16(lane_mask(count), from);
}
M2A_INLINE void store_shorts(void* to, Shorts value, int64_t count) {
  _mm256_mask_storeu_epi16(to, lane_mask(count), (__m256i)value);
}
M2A_INLINE Bits widen(Shorts value) { return (Bits)_mm512_maskz_cvtepu16_epi32(0xFFFF, (__m256i)value); }
M2A_INLINE Vec from_half(Shorts value) { return _mm512_maskz_cvtph_ps(0xFFFF, (__m256i)value); }
M2A_INLINE Shorts to_half(Vec value) { return (Shorts)_mm512_maskz_cvtps_ph(0xFFFF, value, _MM_FROUND_TO_NEAREST_INT); }
#else
template <class V, class Element>
M2A_INLINE V read_part(const Element* from, int64_t count) {
  if (count >= kLanes) return read_whole<V>(from);
  V value = {};
  for (int lane = 0; lane < count; ++lane) value[lane] = from[lane];
  return value;
}
template <class V, class Element>
M2A_INLINE void write_part(Element* to, V value, int64_t count) {
  if (count >= kLanes) return (void)__builtin_memcpy(to, &value, sizeof(V));
  for (int lane = 0; lane < count; ++lane) to[lane] = value[lane];
}
M2A_INLINE Vec load(const float* from, int64_t count) { return read_part<Vec>(from, count); }
M2A_INLINE void store(float* to, Vec value, int64_t count) { write_part(to, value, count); }
M2A_INLINE Shorts load_shorts(const void* from, int64_t count) {
  return read_part<Shorts>(static_cast<const uint16_t*>(from), count);
}
M2A_INLINE void store_shorts(void* to, Shorts value, int64_t count) {
  write_part(static_cast<uint16_t*>(to), value, count);
}
#if M2A_LANES == 8
M2A_INLINE Bits widen(Shorts value) { return (Bits)_mm256_cvtepu16_epi32((__m128i)value); }
M2A_INLINE Vec from_half(Shorts value) { return _mm256_cvtph_ps((__m128i)value); }
M2A_INLINE Shorts to_half(Vec value) { return (Shorts)_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT); }
#else
M2A_INLINE Bits widen(Shorts value) { return __builtin_convertvector(value, Bits); }
inline Vec from_half(Shorts value) {
  Vec result;
  for (int lane = 0; lane < kLanes; ++lane) result[lane] = c10::Half(value[lane], c10::Half::from_bits());
  return result;
}
inline Shorts to_half(Vec value) {
  Shorts result;
  for (int lane = 0; lane < kLanes; ++lane) result[lane] = c10::Half(value[lane]).x;
  return result;
}
#endif
#endif

M2A_INLINE Shorts to_bfloat16(Vec value) {
#if M2A_PAIRS
  return (Shorts)_mm512_cvtneps_pbh(value);
#else
  const Bits bits = (Bits)value, is_number = (Bits)(value == value);
  const Bits nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
  return __builtin_convertvector((nearest_even & is_number) | (0x7FC0 & ~is_number), Shorts);
#endif
}

M2A_INLINE Vec load(const Bfloat16* from, int64_t count) { return (Vec)(widen(load_shorts(from, count)) << 16); }
M2A_INLINE Vec load(const Half* from, int64_t count) { return from_half(load_shorts(from, count)); }
M2A_INLINE void store(Bfloat16* to, Vec value, int64_t count) { store_shorts(to, to_bfloat16(value), count); }
M2A_INLINE void store(Half* to, Vec value, int64_t count) { store_shorts(to, to_half(value), count); }
M2A_INLINE void store_whole(float* to, Vec value) { __builtin_memcpy(to, &value, sizeof(Vec)); }

M2A_INLINE Vec broadcast(const Word* from) { return (Vec)(Bits{} + read_whole<uint32_t>(from)); }

M2A_INLINE Vec multiply_add(Vec a, Vec b, Vec sum) {
#if M2A_PAIRS
  return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
#else
  return a * b + sum;
#endif
}

// The lanes of `low` are numbered from 0, and those of `high` from kLanes.
template <int... kLane>
M2A_INLINE Vec shuffle(Vec low, Vec high) {
#if defined(__clang__)
  return __builtin_shufflevector(low, high, kLane...);
#else
  return __builtin_shuffle(low, high, Bits{kLane...});
#endif
}

constexpr auto kEachLane = std::make_integer_sequence<int, kLanes>();

// Exchanges bit kBit of the row number with the same bit of the lane number, between two rows.
template <int kBit, int... kLane>
M2A_INLINE void exchange(Vec& low, Vec& high, std::integer_sequence<int, kLane...>) {
  const Vec first = shuffle<(kLane & kBit ? kLanes + kLane - kBit : kLane)...>(low, high);
  high = shuffle<(kLane & kBit ? kLanes + kLane : kLane + kBit)...>(low, high);
  low = first;
}

template <int kBit = 1>
M2A_INLINE void transpose(Vec (&rows)[kLanes]) {
  M2A_UNROLL for (int row = 0; row < kLanes; ++row) {
    if (!(row & kBit)) exchange<kBit>(rows[row], rows[row | kBit], kEachLane);
  }
  if constexpr (2 * kBit < kLanes) transpose<2 * kBit>(rows);
}

// Returns, in lane i, the sum of the lanes of rows[i].
template <int kBit = 1>
M2A_INLINE Vec sum_each(Vec (&rows)[kLanes]) {
  M2A_UNROLL for (int row = 0; row < kLanes; row += 2 * kBit) {
    exchange<kBit>(rows[row], rows[row + kBit], kEachLane);
    rows[row] += rows[row + kBit];
  }
  if constexpr (2 * kBit < kLanes) return sum_each<2 * kBit>(rows);
  return rows[0];
}

// Deals the elements of kCount vectors out in turn: vector k gets elements k, k + kCount, … kCount is a power of 2.
template <int kCount, int... kLane>
M2A_INLINE void unzip(Vec (&rows)[kCount], std::integer_sequence<int, kLane...>) {
  M2A_UNROLL for (int done = 1; done < kCount; done *= 2) {
    Vec next[kCount];
    M2A_UNROLL for (int i = 0; i < kCount / 2; ++i) {
      next[i] = shuffle<(2 * kLane)...>(rows[2 * i], rows[2 * i + 1]);
      next[i + kCount / 2] = shuffle<(2 * kLane + 1)...>(rows[2 * i], rows[2 * i + 1]);
    }
    M2A_UNROLL for (int i = 0; i < kCount; ++i) rows[i] = next[i];
  }
}

// Undoes `unzip`.
template <int kCount, int... kLane>
M2A_INLINE void zip(Vec (&rows)[kCount], std::integer_sequence<int, kLane...>) {
  M2A_UNROLL for (int done = 1; done < kCount; done *= 2) {
    Vec next[kCount];
    M2A_UNROLL for (int i = 0; i < kCount / 2; ++i) {
      next[2 * i] = shuffle<(kLane / 2 + kLane % 2 * kLanes)...>(rows[i], rows[i + kCount / 2]);
      next[2 * i + 1] = shuffle<((kLanes + kLane) / 2 + kLane % 2 * kLanes)...>(rows[i], rows[i + kCount / 2]);
    }
    M2A_UNROLL for (int i = 0; i < kCount; ++i) rows[i] = next[i];
  }
}
