// Runs a block with a fiber for each CUDA thread. Each runs until it must wait, so a barrier costs no system call and
// the whole conformance suite is affordable. It also plays the CUDA side of PyTorch for the real binding.
#include <setjmp.h>
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <vector>

#include "cuda_runtime.h"

// Read and set by the tests.
extern "C" {
int shim_launches;
int shim_backwards;  // runs the blocks of a grid, and the threads of a block, from last to first
int shim_refuses;    // makes launches fail
const char* shim_assertion;
}

namespace shim {
namespace {

constexpr size_t kStackBytes = 1 << 16;
jmp_buf scheduler, fiber[kThreads];
bool finished[kThreads], progress;
const std::function<void()>* running;
thread_local int guards;
std::mutex one_launch;
char current_stream;

void yield() {
  if (!_setjmp(fiber[thread.x])) _longjmp(scheduler, 1);
}

void resume(unsigned index) {
  thread.x = index;
  if (!_setjmp(scheduler)) _longjmp(fiber[index], 1);
}

void run_fiber() {
  while (true) {
    yield();
    (*running)();
    finished[thread.x] = progress = true;
  }
}

void start_fiber(unsigned index) {
  static std::vector<char> stacks(kThreads * kStackBytes);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = &stacks[index * kStackBytes], .ss_flags = 0, .ss_size = kStackBytes};
  makecontext(&context, run_fiber, 0);
  thread.x = index;
  if (!_setjmp(scheduler)) setcontext(&context);
}

// Results alternate between two places: a thread may post its next value while others have yet to read the last.
template <unsigned kSize>
struct Meeting {
  uint32_t values[2][kSize];
  bool any[2];
  unsigned arrived, round;

  unsigned meet(uint32_t value) {
    const unsigned mine = round;
    values[mine % 2][thread.x % kSize] = value;
    any[mine % 2] = (arrived && any[mine % 2]) || value;
    progress = true;
    if (++arrived == kSize) arrived = 0, ++round;
    do yield();
    while (round == mine);
    return mine % 2;
  }
};

Meeting<kThreads> of_block;
Meeting<kWarp> of_warp[kThreads / kWarp];

void run_block() {
  std::fill_n(finished, kThreads, false);
  while (std::count(finished, finished + kThreads, false)) {
    progress = false;
    for (unsigned step = 0; step < kThreads; ++step) {
      const unsigned index = shim_backwards ? kThreads - 1 - step : step;
      if (!finished[index]) resume(index);
    }
    if (!progress) {
      std::fprintf(stderr, "block %u waits at a barrier that some of its threads never reach\n", block.x);
      std::abort();
    }
  }
}

}  // namespace

void meet_block() { of_block.meet(0); }

bool vote_in_block(bool vote) { return of_block.any[of_block.meet(vote)]; }

const uint32_t* meet_warp(uint32_t value) {
  Meeting<kWarp>& meeting = of_warp[thread.x / kWarp];
  return meeting.values[meeting.meet(value)];
}

void fail(const char* message) { shim_assertion = message; }

// A launch without a device guard, or on another stream than the current one, is refused.
cudaError_t launch(const cudaLaunchConfig_t& config, const std::function<void()>& kernel) {
  const bool placed = guards == 1 && config.stream == reinterpret_cast<cudaStream_t>(&current_stream);
  if (shim_refuses || !placed || config.blockDim.x != kThreads || config.gridDim.x == 0) {
    return cudaErrorInvalidConfiguration;
  }
  const std::lock_guard lock(one_launch);
  for (unsigned index = 0; index < kThreads && !running; ++index) start_fiber(index);
  running = &kernel;
  ++shim_launches;
  for (unsigned step = 0; step < config.gridDim.x; ++step) {
    block.x = shim_backwards ? config.gridDim.x - 1 - step : step;
    run_block();
  }
  return cudaSuccess;
}

}  // namespace shim

extern "C" {

int32_t shim_create_device_guard(int32_t, void** guard) {
  *guard = &++shim::guards;
  return 0;
}

int32_t shim_delete_device_guard(void*) {
  --shim::guards;
  return 0;
}

int32_t shim_get_current_cuda_stream(int32_t, void** stream) {
  *stream = &shim::current_stream;
  return 0;
}
}
