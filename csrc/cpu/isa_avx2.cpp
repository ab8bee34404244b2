#if defined(__x86_64__)
#include "runtime.h"

#define M2A_LANES 8
#define M2A_PAIRS 0
#define M2A_TILES 0
#define M2A_KERNELS kAvx2
M2A_BEGIN_TARGET("avx2,fma,f16c")
#include "kernels.h"
M2A_END_TARGET
#endif
