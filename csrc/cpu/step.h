// One projection's part of a pass, as m2a_kernels/backends/cpu.py plans it, field for field.
//
// A step is planned once for a form of call. Whatever changes from call to call is in an array of words, and a `Place`
// is an index into that, or −1 for none. An operator would take longer to box its arguments than a small call runs.
#pragma once

#include <cstdint>

#include "params.h"

namespace m2a {

using Place = int64_t;

// The first words of every call.
enum : Place { kTokens, kSamples, kSeqLen };

struct LoraStep {
  Place a, b, gate, ids, da, db, scale;
  Place rows, a_stride, b_stride;  // of the tables: a shared factor has no stride
  int64_t rank;
  int64_t ranks_before;  // in the call: each term has a [tokens, rank] part of `hidden`
  int64_t number;        // in the call, and so among its seeds
  int64_t drop_threshold;
  int64_t mergeable;
  double kept;  // 1 − dropout
};

struct KronStep {
  Place c, d, ids, dc, dd, scale, rows, row_stride;
  int64_t p, m, q, n;
  int64_t thin_rank;  // 0 unless it is narrow
};

// Its LoraSteps follow it in memory, and then its KronSteps.
struct Step {
  int64_t dtype, factor_dtype, d_in, d_out;
  Place x, dy, cu_seqlens, hidden, seeds;
  Place out;    // y, or with dy dx
  Place start;  // what the product and the terms are added to: out itself, a base, or none
  Place weight, weight_strides, bias;
  int64_t loras, krons;
  int64_t ranks_before_krons;
};

// Without `multiplies`, the caller has already put the product in out. With `merged`, the weight holds B A.
void run_step(const Step& step, const int64_t* words, const Kernels& kernels, bool multiplies, bool merged);

}  // namespace m2a
