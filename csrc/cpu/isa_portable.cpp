// The baseline: 128-bit vectors, which are SSE2 on x86-64 and NEON on Arm.
#include "runtime.h"

#define M2A_LANES 4
#define M2A_PAIRS 0
#define M2A_TILES 0
#define M2A_KERNELS kPortable
#include "kernels.h"
