#if defined(__x86_64__)
#include "runtime.h"

#define M2A_LANES 16
#define M2A_PAIRS 1
#define M2A_TILES 0
#define M2A_KERNELS kAvx512Bf16
M2A_BEGIN_TARGET("avx2,fma,bmi2,avx512f,avx512bw,avx512vl,avx512dq,avx512bf16")
#include "kernels.h"
M2A_END_TARGET
#endif
