// The kernels, written once over a vector width. Each instruction set's source file defines M2A_LANES, M2A_PAIRS,
// M2A_TILES and M2A_KERNELS (the name of its table), and includes this.

namespace m2a {
namespace {

// clang-format off: each builds on those before it.
#include "vec.h"
#include "product.h"
#if M2A_TILES
#include "tiles.h"
#else
#include "multiply.h"
#endif
#include "operands.h"
#include "gemm_parts.h"
#if M2A_TILES
#include "tile_strips.h"
#else
#include "strips.h"
#endif
#include "dropout.h"
#include "gemm.h"
#include "lora.h"
#include "lora_grads.h"
#include "kron.h"
#include "thin.h"
#include "narrow.h"
#include "block.h"
#include "forward.h"
#include "backward.h"
#if M2A_PAIRS
#include "extended.h"
#else
constexpr auto extended = nullptr;
#endif
#include "softmax.h"
#include "loss.h"
#include "attention_operands.h"
#include "attention_block.h"
#include "attention.h"
// clang-format on

#if M2A_PAIRS
#define M2A_BY_DTYPE(kernel) kernel<Bfloat16>(params)
#else
#define M2A_BY_DTYPE(kernel)                                     \
  (params.dtype == Dtype::kFloat      ? kernel<float>(params)    \
   : params.dtype == Dtype::kBfloat16 ? kernel<Bfloat16>(params) \
                                      : kernel<Half>(params))
#endif

void any_gemm(const GemmParams& params) { M2A_BY_DTYPE(gemm); }
void any_forward(const AdapterParams& params) { M2A_BY_DTYPE(forward); }
void any_backward(const AdapterParams& params) { M2A_BY_DTYPE(backward); }
void any_fold(const FoldParams& params) { M2A_BY_DTYPE(fold); }
void any_attention_forward(const AttentionParams& params) { M2A_BY_DTYPE(attention_forward); }
void any_attention_backward(const AttentionParams& params) { M2A_BY_DTYPE(attention_backward); }

}  // namespace

const Kernels M2A_KERNELS = {
    any_gemm, any_forward, any_backward, any_attention_forward, any_attention_backward, spin, extended, any_fold,
};

}  // namespace m2a
