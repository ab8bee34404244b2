// One launch serves many jobs: its blocks are dealt out by a table that travels in the kernel's parameter.
#pragma once

#include <stdexcept>
#include <string>

#include "operators.h"

// Assertions check the caller's values, so release builds keep them. The tests' stand-in for CUDA defines its own.
#ifndef M2A_DEVICE_ASSERT
#undef NDEBUG
#include <cassert>
#define M2A_DEVICE_ASSERT(condition, message) assert((condition) && message)
#endif

namespace m2a::cuda {

constexpr int kThreads = 256, kWarp = 32;
constexpr unsigned kWholeWarp = 0xFFFFFFFFu;

template <typename Integer>
__host__ __device__ constexpr Integer ceil_div(Integer count, int step) {
  return (count + step - 1) / step;
}

// Returns log₂ of the least power of two that is at least `count`, within limits.
inline int bits_for(int64_t count, int least, int most) {
  int bits = least;
  while (bits < most && (int64_t{1} << bits) < count) ++bits;
  return bits;
}

// Up to eight values from each thread of a block, on their way to being added up.
struct alignas(16) Shares {
  float of[8][kThreads];
};

// Gives each of `lanes` neighbours the sums of their values. It is a power of two, and the whole warp takes part.
template <int kCount>
__device__ __forceinline__ void add_over_lanes(int lanes, float (&value)[kCount]) {
  for (int distance = lanes / 2; distance > 0; distance /= 2) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) value[i] += __shfl_xor_sync(kWholeWarp, value[i], distance);
  }
}

template <typename Job, int kCapacity>
struct Jobs {
  Job job[kCapacity];
  int64_t end[kCapacity];
  int64_t blocks;
  int count;

  bool full() const { return count == kCapacity; }

  void add(const Job& next, int64_t its_blocks) {
    job[count] = next;
    end[count++] = blocks += its_blocks;
  }

  // Returns the job of this block, and makes `block` count from that job's first.
  __device__ const Job& find(int& block) const {
    int index = 0;
    while (block >= end[index]) ++index;
    if (index > 0) block -= static_cast<int>(end[index - 1]);
    return job[index];
  }
};

// Grids have one dimension, since the other two stop at 65,535.
template <typename Plan>
void launch(const char* name, void (*kernel)(Plan), int64_t blocks, const Plan& plan, const Context& context) {
  static_assert(sizeof(Plan) <= 4096, "a kernel's parameters must fit in 4 KB");
  if (blocks == 0) return;
  if (blocks > INT32_MAX) {
    throw std::invalid_argument(std::string(name) + " needs " + std::to_string(blocks) +
                                " blocks, more than a grid holds; split the batch");
  }
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(blocks));
  config.blockDim = dim3(kThreads);
  config.stream = context.stream;
  const cudaError_t error = cudaLaunchKernelEx(&config, kernel, plan);
  if (error != cudaSuccess) {
    cudaGetLastError();  // Otherwise PyTorch's next check would report it again, against another kernel.
    throw std::runtime_error(std::string("launching ") + name + " failed: " + cudaGetErrorString(error));
  }
}

}  // namespace m2a::cuda
