// What the binding hands to the kernels, and the table of kernels that each instruction set provides.
#pragma once

#include <cstdint>
#include <vector>

// AMX needs Linux's permission, and a compiler that knows its instructions.
#if defined(__x86_64__) && defined(__linux__) && (__clang_major__ >= 12 || (!defined(__clang__) && __GNUC__ >= 11))
#define M2A_BUILDS_AMX 1
#else
#define M2A_BUILDS_AMX 0
#endif

namespace m2a {

enum class Dtype : int64_t { kFloat, kBfloat16, kHalf };

// out = a · b (+ bias) (+ out), all of one dtype. a and out are contiguous.
struct GemmParams {
  Dtype dtype;
  int64_t rows, cols, depth;
  const void* a;     // [rows, depth]
  const void* b;     // [depth, cols], or [cols, depth] when b_transposed
  int64_t b_stride;  // between the rows of b as it is stored
  bool b_transposed;
  const void* bias;  // [cols] or null
  void* out;
  bool accumulate;
};

struct LoraFactor {
  const void* data;
  void* grad;          // contiguous; null when not wanted
  bool is_table;       // with a row for each id
  int64_t row_stride;  // of a table
};

struct LoraTerm {
  LoraFactor a, b;     // [rank, d_in] and [d_out, rank], or tables of those
  const float* gate;   // [samples] or null
  const int64_t* ids;  // [samples], checked; null when both factors are shared
  int64_t rows;        // of the tables
  void* hidden;        // [tokens, rank]: scale · gate · dropout(x) Aᵀ; null when no backward pass follows
  int64_t rank;
  float scale;  // already divided by 1 − dropout
  uint64_t seed;
  uint32_t drop_threshold;  // 0 without dropout
  bool merged;              // B A is already in the weight, so y and dx need nothing from this term
  void* g = nullptr;        // [tokens, rank]: where the backward pass leaves scale · dy B, if anywhere
};

struct KronTerm {
  const void* c;       // [p, m]
  const void* d;       // [rows, q, n]
  const int64_t* ids;  // [samples], checked
  void* dc;            // null when not wanted
  void* dd;
  int64_t p, q, m, n, rows;
  int64_t row_stride;  // of d; dd is contiguous
  float scale;
  bool narrow;
};

// The adapter terms of one projection. Forward: out is y. Backward: out is dx, or null when it is not wanted.
struct AdapterParams {
  Dtype dtype, factor_dtype;
  int64_t tokens, d_in, d_out;
  int64_t samples, seq_len;
  const int32_t* cu_seqlens;  // null when every sample has seq_len tokens
  const void* x;
  const void* dy;      // backward only
  const void* addend;  // what the terms are added to: out itself, another tensor of its shape, or null
  void* out;
  void* kron_hidden;  // tokens · m · q for each narrow term; null when no backward pass follows
  std::vector<LoraTerm> lora;
  std::vector<KronTerm> kron;
};

// A tile of logits and `Running`, as m2a_kernels/loss/cpu.py gives them, field for field.
struct FoldParams {
  void* tile;  // [tokens, words]
  const int64_t* targets;
  float *top, *total, *own;
  float* pull;       // [tokens, width]
  const void* last;  // [tokens, width], of the tile's dtype
  int64_t tokens, words, width, first;
  float scale, cap;  // a cap of 0 is none
  Dtype dtype;
};

// A tensor of [tokens, heads, size] whose last stride is 1.
struct Heads {
  void* data;
  int64_t token_stride, head_stride;
};

// Packed by m2a_kernels/attention/cpu.py, so every field has eight bytes.
struct AttentionParams {
  Dtype dtype;
  int64_t tokens, heads, key_heads, size, segments, longest;
  int64_t causal, window;  // a window of 0 is none
  uint64_t seed, drop_threshold;
  double scale, dropout;
  const int32_t* cu_seqlens;  // [segments + 1], not yet checked
  float* log_sums;            // [tokens, heads]: the logarithm of the softmax's denominator
  Heads q, k, v, y;
  Heads dy, dq, dk, dv;  // backward only
};

struct Kernels {
  void (*gemm)(const GemmParams&);
  void (*forward)(const AdapterParams&);
  void (*backward)(const AdapterParams&);
  void (*attention_forward)(const AttentionParams&);
  void (*attention_backward)(const AttentionParams&);
  // Runs `steps` rounds of multiply-adds on registers alone, on every thread, and returns the operations done.
  double (*spin)(int64_t steps);
  // Does the work of `gemm` and of `forward` or `backward` together, or nothing and returns false. May be null.
  bool (*extended)(const GemmParams&, const AdapterParams&);
  void (*fold)(const FoldParams&);
};

extern const Kernels kPortable;
#if defined(__x86_64__)
extern const Kernels kAvx2;
extern const Kernels kAvx512;
extern const Kernels kAvx512Bf16;  // bf16 tensors only
#endif
#if M2A_BUILDS_AMX
extern const Kernels kAmx;  // the same
#endif

}  // namespace m2a
