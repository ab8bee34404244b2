// The C functions of the CPU kernels. Their only caller is m2a_kernels/backends/cpu.py, and they trust it.

#include <torch/headeronly/util/Exception.h>

#include <exception>
#include <string>

#include "step.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif
#if M2A_BUILDS_AMX
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace m2a {
namespace {

// In the order of INSTRUCTION_SETS in cpu.py. Each level needs all those before it.
enum Level : int64_t { kLevelPortable, kLevelAvx2, kLevelAvx512, kLevelAvx512Bf16, kLevelAmx };

// Linux saves a process's tiles only once it has been asked to, and may refuse.
[[maybe_unused]] bool may_use_tiles() {
#if M2A_BUILDS_AMX
  constexpr unsigned kBf16AndTiles = 1 << 22 | 1 << 24;
  constexpr int kRequestPermission = 0x1023, kTileData = 18;  // Older headers lack the names.
  unsigned a, b, c, d = 0;
  __get_cpuid_count(7, 0, &a, &b, &c, &d);
  return (d & kBf16AndTiles) == kBf16AndTiles && syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

int64_t best_level() {
#if defined(__x86_64__)
  // These builtins also ask whether the operating system saves the wide registers. Older compilers lack one for F16C.
  unsigned a, b, c = 0, d;
  __get_cpuid(1, &a, &b, &c, &d);
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !(c & bit_F16C)) return kLevelPortable;
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("bmi2") ||
      !__builtin_cpu_supports("avx512vl") || !__builtin_cpu_supports("avx512dq")) {
    return kLevelAvx2;
  }
  if (!__builtin_cpu_supports("avx512bf16")) return kLevelAvx512;
  return may_use_tiles() ? kLevelAmx : kLevelAvx512Bf16;
#else
  return kLevelPortable;
#endif
}

const Kernels& kernels(int64_t level, Dtype dtype) {
  static const int64_t best = best_level();
  STD_TORCH_CHECK(level >= 0 && level <= best, "this CPU lacks instruction set number ", level);
#if M2A_BUILDS_AMX
  if (level == kLevelAmx && dtype == Dtype::kBfloat16) return kAmx;
#endif
#if defined(__x86_64__)
  if (level == kLevelAvx512Bf16 && dtype == Dtype::kBfloat16) return kAvx512Bf16;
  if (level >= kLevelAvx512) return kAvx512;
  if (level == kLevelAvx2) return kAvx2;
#endif
  return kPortable;
}

// No exception may cross into Python. Returns null, or the message.
template <class Work>
const char* failure_of(const Work& work) {
  thread_local std::string message;
  try {
    work();
    return nullptr;
  } catch (const std::exception& error) {
    return (message = error.what()).c_str();
  }
}

}  // namespace
}  // namespace m2a

#define M2A_EXPORT extern "C" __attribute__((visibility("default")))

// INTERFACE in m2a_kernels/backends/extension.py
M2A_EXPORT int m2a_interface() { return 4; }

M2A_EXPORT int m2a_best_level() { return m2a::best_level(); }

M2A_EXPORT const char* m2a_run_step(const m2a::Step* step, const int64_t* words, int level, int multiplies,
                                    int merged) {
  return m2a::failure_of([&] {
    m2a::run_step(*step, words, m2a::kernels(level, static_cast<m2a::Dtype>(step->dtype)), multiplies, merged);
  });
}

// out += a · b, all contiguous float32.
M2A_EXPORT const char* m2a_add_product(void* out, const void* a, const void* b, int64_t rows, int64_t depth,
                                       int64_t cols, int level) {
  const m2a::GemmParams params{m2a::Dtype::kFloat, rows, cols, depth, a, b, cols, false, nullptr, out, true};
  return m2a::failure_of([&] { m2a::kernels(level, params.dtype).gemm(params); });
}

M2A_EXPORT const char* m2a_fold(const m2a::FoldParams* params, int level) {
  return m2a::failure_of([&] { m2a::kernels(level, params->dtype).fold(*params); });
}

M2A_EXPORT const char* m2a_attend(const m2a::AttentionParams* params, int backward, int level) {
  return m2a::failure_of([&] {
    const m2a::Kernels& kernels = m2a::kernels(level, params->dtype);
    (backward ? kernels.attention_backward : kernels.attention_forward)(*params);
  });
}

M2A_EXPORT double m2a_spin(int steps, int bfloat16, int level) {
  return m2a::kernels(level, bfloat16 ? m2a::Dtype::kBfloat16 : m2a::Dtype::kFloat).spin(steps);
}
