// The mask of m2a_kernels/dropout.py.

constexpr uint32_t kColumnStep = 0x61C88647u;

template <class U>
M2A_INLINE U mix(U value) {
  value = (value ^ (value >> 16)) * 0x21F0AAADu;
  value = (value ^ (value >> 15)) * 0x735A2D97u;
  return value ^ (value >> 15);
}

M2A_INLINE uint32_t row_key(uint64_t seed, int64_t row) {
  return mix(mix(static_cast<uint32_t>(row ^ seed)) + static_cast<uint32_t>(seed >> 32));
}

// All ones in each lane that is kept. An element's `place` is its row's key + its column · kColumnStep.
M2A_INLINE Bits kept(Bits place, uint32_t threshold) { return (Bits)(mix(place) >> 8 >= threshold); }
