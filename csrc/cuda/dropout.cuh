// The mask that m2a_kernels/dropout.py defines.
#pragma once

#include "call.h"

namespace m2a::cuda {

__device__ __forceinline__ uint32_t mix(uint32_t value) {
  value = (value ^ (value >> 16)) * 0x21F0AAADu;
  value = (value ^ (value >> 15)) * 0x735A2D97u;
  return value ^ (value >> 15);
}

// Zeroes the dropped ones among a token's consecutive values.
template <int kCount>
__device__ __forceinline__ void drop(const Dropout& dropout, int token, int column, float (&value)[kCount]) {
  if (!dropout.seed) return;
  const uint64_t seed = static_cast<uint64_t>(*dropout.seed);
  const uint32_t key = mix(mix(token ^ static_cast<uint32_t>(seed)) + static_cast<uint32_t>(seed >> 32));
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (mix(key + static_cast<uint32_t>(column + i) * 0x61C88647u) >> 8 < dropout.threshold) value[i] = 0;
  }
}

}  // namespace m2a::cuda
