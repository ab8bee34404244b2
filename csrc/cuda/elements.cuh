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

__host__ __device__ inline const char* element(const void* data, Dtype dtype, int64_t index) {
  return static_cast<const char*>(data) + index * bytes_of(dtype);
}

__host__ __device__ inline bool aligned(const void* address, int bytes) {
  return reinterpret_cast<uintptr_t>(address) % bytes == 0;
}

// Gives `body` a copy for each dtype. Around wide loads that pays: branches inside would keep each value twice.
template <typename Body>
__device__ __forceinline__ void with_constant(Dtype dtype, Body body) {
  if (dtype == Dtype::kBFloat16) return body(Dtype::kBFloat16);
  if (dtype == Dtype::kFloat16) return body(Dtype::kFloat16);
  body(Dtype::kFloat32);
}

// Factors have the activations' dtype, or float32.
template <typename Body>
__device__ __forceinline__ void with_constants(Dtype dtype, Dtype factor_dtype, Body body) {
  with_constant(dtype, [&](Dtype constant) {
    if (constant != Dtype::kFloat32 && factor_dtype == constant) return body(constant, constant);
    body(constant, Dtype::kFloat32);
  });
}

// One, four or eight elements as they lie in memory. Converting is a separate step because it waits for the load: a
// thread first starts all its loads, and so pays their latency once.
template <int kCount>
struct Packet {
  uint32_t word[kCount];

  // Loads all elements, of that many bytes each, from an address that is aligned for it.
  template <int kBytes>
  __device__ __forceinline__ void load_whole(const char* address) {
    if constexpr (kCount * kBytes >= 16) {
#pragma unroll
      for (int i = 0; i < kCount * kBytes / 4; i += 4) {
        const uint4 words = *reinterpret_cast<const uint4*>(address + 4 * i);
        word[i] = words.x, word[i + 1] = words.y, word[i + 2] = words.z, word[i + 3] = words.w;
      }
    } else if constexpr (kCount == 4) {
      const uint2 words = *reinterpret_cast<const uint2*>(address);
      word[0] = words.x, word[1] = words.y;
    } else if constexpr (kBytes == 4) {
      word[0] = *reinterpret_cast<const uint32_t*>(address);
    } else {
      word[0] = *reinterpret_cast<const uint16_t*>(address);
    }
  }

  // Loads the first `valid` elements, and makes the others zero.
  __device__ __forceinline__ void load(const void* data, Dtype dtype, int64_t index, int valid) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) word[i] = 0;
    if (valid <= 0) return;
    const char* address = element(data, dtype, index);
    if (dtype == Dtype::kFloat32) {
      if (valid >= kCount && aligned(address, 16)) {
        load_whole<4>(address);
      } else {
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          if (i < valid) word[i] = reinterpret_cast<const uint32_t*>(address)[i];
        }
      }
    } else if (valid >= kCount && aligned(address, 2 * kCount)) {
      load_whole<2>(address);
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
};

// Whole, aligned packets. One branch on the dtype serves them all, so their loads follow each other directly.
template <int kPackets, int kCount>
struct Packets {
  Packet<kCount> packet[kPackets];

  // Packet i starts at element `index(i)`.
  template <typename Index>
  __device__ __forceinline__ void load(const void* data, Dtype dtype, Index index) {
    if (dtype == Dtype::kFloat32) {
#pragma unroll
      for (int i = 0; i < kPackets; ++i) packet[i].template load_whole<4>(element(data, Dtype::kFloat32, index(i)));
    } else {
#pragma unroll
      for (int i = 0; i < kPackets; ++i) packet[i].template load_whole<2>(element(data, Dtype::kFloat16, index(i)));
    }
  }

  __device__ __forceinline__ void convert(Dtype dtype, float (&value)[kPackets][kCount]) const {
    with_constant(dtype, [&](Dtype constant) {
#pragma unroll
      for (int i = 0; i < kPackets; ++i) packet[i].convert(constant, value[i]);
    });
  }
};

// Rounds to the nearest value of a 16-bit dtype.
__device__ __forceinline__ uint16_t bits_of(float value, Dtype dtype) {
  return dtype == Dtype::kBFloat16 ? __bfloat16_as_ushort(__float2bfloat16_rn(value))
                                   : __half_as_ushort(__float2half_rn(value));
}

__device__ __forceinline__ void store_one(void* data, Dtype dtype, int64_t index, float value) {
  if (dtype == Dtype::kFloat32) {
    static_cast<float*>(data)[index] = value;
  } else {
    static_cast<uint16_t*>(data)[index] = bits_of(value, dtype);
  }
}

// Stores the first `valid` of four values.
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
  for (int i = 0; i < 4; ++i) bits[i] = bits_of(value[i], dtype);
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
