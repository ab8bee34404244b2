// Runs a block with a host thread for each CUDA thread, which is what the thread sanitizer needs to see.
#include <barrier>
#include <cstdio>
#include <thread>
#include <vector>

#include "cuda_runtime.h"

namespace shim {
namespace {

// Values alternate between two arrays: a thread may post its next one while others still read the last.
template <unsigned kSize>
struct Meeting {
  std::barrier<> barrier{kSize};
  uint32_t values[2][kSize];

  const uint32_t* meet(unsigned& round, uint32_t value) {
    uint32_t* posted = values[round++ % 2];
    posted[thread.x % kSize] = value;
    barrier.arrive_and_wait();
    return posted;
  }
};

Meeting<kThreads> of_block;
Meeting<kWarp> of_warp[kThreads / kWarp];
thread_local unsigned block_round, warp_round;

}  // namespace

void meet_block() { of_block.barrier.arrive_and_wait(); }

bool vote_in_block(bool vote) {
  const uint32_t* votes = of_block.meet(block_round, vote);
  return std::count(votes, votes + kThreads, 0u) != kThreads;
}

const uint32_t* meet_warp(uint32_t value) { return of_warp[thread.x / kWarp].meet(warp_round, value); }

void fail(const char* message) { std::fprintf(stderr, "%s\n", message); }

cudaError_t launch(const cudaLaunchConfig_t& config, const std::function<void()>& kernel) {
  if (config.blockDim.x != kThreads || config.gridDim.x == 0) return cudaErrorInvalidConfiguration;
  std::barrier<> end_of_block(kThreads);
  std::vector<std::jthread> threads;
  for (unsigned index = 0; index < kThreads; ++index) {
    threads.emplace_back([&, index] {
      thread.x = index;
      for (block.x = 0; block.x < config.gridDim.x; ++block.x) {
        kernel();
        end_of_block.arrive_and_wait();
      }
    });
  }
  return cudaSuccess;
}

}  // namespace shim
