// Loads and stores of a few consecutive elements, as wide as their address allows.
//
// The dtype is a run-time value, and all arithmetic is fp32. The branch is uniform and is taken once for several
// elements, and one copy of each kernel then serves every mix of dtypes.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "operators.h"

namespace m2a::cuda {

__host__ __device__ inline int bytes_of(Dtype dtype) { return dtype == Dtype::kFloat32 ? 4 : 2; }

__device__ __forceinline__ const char* element(const void* data, Dtype dtype, int64_t index) {
  return static_cast<const char*>(data) + index * bytes_of(dtype);
}

__device__ __forceinline__ bool aligned(const void* address, int bytes) {
  return reinterpret_cast<uintptr_t>(address) % bytes == 0;
}

// Four or eight elements as they lie in memory. Converting is a separate step because it waits for the load: a thread
// first starts all its loads, and so pays their latency once.
template <int kCount>
struct Packet {
  uint32_t word[kCount];

  // Loads the first `valid` elements, and makes the others zero.
  __device__ __forceinline__ void load(const void* data, Dtype dtype, int64_t index, int valid) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) word[i] = 0;
    if (valid <= 0) return;
    const char* address = element(data, dtype, index);
    if (dtype == Dtype::kFloat32) {
      if (valid >= kCount && aligned(address, 16)) {
#pragma unroll
        for (int i = 0; i < kCount; i += 4) load_words(address + 4 * i, i);
      } else {
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          if (i < valid) word[i] = reinterpret_cast<const uint32_t*>(address)[i];
        }
      }
    } else if (valid >= kCount && aligned(address, 2 * kCount)) {
      if constexpr (kCount == 8) {
        load_words(address, 0);
      } else {
        const uint2 words = *reinterpret_cast<const uint2*>(address);
        word[0] = words.x, word[1] = words.y;
      }
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (i < valid) word[i / 2] |= uint32_t{reinterpret_cast<const uint16_t*>(address)[i]} << (i % 2 * 16);
      }
    }
  }

  __device__ __forceinline__ void convert(Dtype dtype, float (&value)[kCount]) const {
    if (dtype == Dtype::kFloat32) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) value[i] = __uint_as_float(word[i]);
    } else if (dtype == Dtype::kBFloat16) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        value[i] = __uint_as_float(i % 2 ? word[i / 2] & 0xFFFF0000u : word[i / 2] << 16);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        value[i] = __half2float(__ushort_as_half(static_cast<uint16_t>(word[i / 2] >> (i % 2 * 16))));
      }
    }
  }

 private:
  __device__ __forceinline__ void load_words(const char* address, int first) {
    const uint4 words = *reinterpret_cast<const uint4*>(address);
    word[first] = words.x, word[first + 1] = words.y, word[first + 2] = words.z, word[first + 3] = words.w;
  }
};

// Rounds to nearest, and stores the first `valid` of four values.
__device__ __forceinline__ void store_four(void* data, Dtype dtype, int64_t index, int valid, const float* value) {
  if (valid <= 0) return;
  char* address = static_cast<char*>(data) + index * bytes_of(dtype);
  if (dtype == Dtype::kFloat32) {
    if (valid >= 4 && aligned(address, 16)) {
      *reinterpret_cast<float4*>(address) = make_float4(value[0], value[1], value[2], value[3]);
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (i < valid) reinterpret_cast<float*>(address)[i] = value[i];
      }
    }
    return;
  }
  uint32_t bits[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    bits[i] = dtype == Dtype::kBFloat16 ? __bfloat16_as_ushort(__float2bfloat16_rn(value[i]))
                                        : __half_as_ushort(__float2half_rn(value[i]));
  }
  if (valid >= 4 && aligned(address, 8)) {
    *reinterpret_cast<uint2*>(address) = make_uint2(bits[0] | bits[1] << 16, bits[2] | bits[3] << 16);
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i < valid) reinterpret_cast<uint16_t*>(address)[i] = static_cast<uint16_t>(bits[i]);
    }
  }
}

}  // namespace m2a::cuda
