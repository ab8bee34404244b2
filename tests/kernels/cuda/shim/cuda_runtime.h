// Stands in for CUDA, so that a host compiler builds the extension's own kernels and launch code.
//
// Blocks run one after another, and all threads of a block at once. Shared memory is therefore a static variable.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <functional>

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static

// A GPU stops at a failed assertion. Going on instead shows that the bad value is also masked.
#define M2A_DEVICE_ASSERT(condition, message) \
  if (!(condition)) shim::fail(message)

struct dim3 {
  unsigned x;
  dim3(unsigned x = 1) : x(x) {}
};

// A wide access at a misaligned address faults on a GPU. Here the alignment sanitizer reports it.
struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
inline float2 make_float2(float x, float y) { return {x, y}; }
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }
inline uint2 make_uint2(unsigned x, unsigned y) { return {x, y}; }

using std::max;
using std::min;
inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
inline unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }

using cudaStream_t = struct Stream*;
enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration };
struct cudaFuncAttributes {};
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

namespace shim {

constexpr unsigned kThreads = 256, kWarp = 32;

struct Position {
  unsigned x;
};
#ifdef SHIM_FIBERS
inline Position thread, block;
#else
inline thread_local Position thread, block;
#endif

cudaError_t launch(const cudaLaunchConfig_t& config, const std::function<void()>& kernel);
void fail(const char* message);
// Each waits for the whole block or warp. A vote returns whether any gave true, and a warp's meeting all its values.
void meet_block();
bool vote_in_block(bool vote);
const uint32_t* meet_warp(uint32_t value);

}  // namespace shim

#define threadIdx shim::thread
#define blockIdx shim::block

inline void __syncthreads() { shim::meet_block(); }
inline int __syncthreads_or(int vote) { return shim::vote_in_block(vote); }

inline float __shfl_xor_sync(unsigned, float value, int distance) {
  const unsigned lane = threadIdx.x % shim::kWarp;
  return __uint_as_float(shim::meet_warp(__float_as_uint(value))[lane ^ distance]);
}

inline unsigned __ballot_sync(unsigned, int vote) {
  const uint32_t* votes = shim::meet_warp(vote != 0);
  unsigned bits = 0;
  for (unsigned lane = 0; lane < shim::kWarp; ++lane) bits |= votes[lane] << lane;
  return bits;
}

template <typename Plan>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Plan), const Plan& plan) {
  return shim::launch(*config, [&] { kernel(plan); });
}

template <typename Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, Kernel*) { return cudaSuccess; }
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t) { return "invalid configuration argument"; }
