// A call as the kernels see it, and the two pieces of work that the forward and backward passes are made of.
#pragma once

#include "operators.h"

namespace m2a::cuda {

// Where the samples of a batch lie. Without `bounds`, each has `seq_len` tokens.
struct Segments {
  const int32_t* bounds;
  int seq_len, samples, tokens;
};

struct Batch {
  Segments segments;
  Dtype dtype;  // of activations
  Dtype factor_dtype;
  // Each has a row for each token, in which every thin term has some columns.
  float* products;  // this pass's rank-sized products. A term's are aligned to 16 bytes.
  void* hidden;     // the forward pass's in `dtype`, kept for the backward pass; or null
  int product_pitch, hidden_pitch;
};

// An activation, [tokens, width].
struct Rows {
  const void* data;
  int width;
};

struct Dropout {
  const int64_t* seed;  // null for no dropout
  uint32_t threshold;
};

// One side of a thin term. It stands between a token's length · copies features and rank · copies numbers, and meets
// each copy alone, so the zeros of kron(C, I) and kron(I, D) are never read. A LoRA's factors have one copy.
//
//                        factor           token              product
//   in blocks (A, D)     [rank, length]   [copies, length]   [copies, rank]
//   interleaved (B, C)   [length, rank]   [length, copies]   [rank, copies]
struct Factor {
  const void* data;
  int64_t row_stride;  // 0 if it is shared
  int length, rank, copies;
  bool interleaved, is_table;
};

// Which samples have a term, with which row and how strongly. Either pointer may be null.
struct Choice {
  const int64_t* ids;
  int64_t rows;
  const float* gate;
};

// A LoRA, or a narrow Kronecker term: x is shrunk by the first factor, and the product expanded by the second.
struct Thin {
  const void* input;  // x in the forward pass, and dy in the backward pass
  Factor first, second;
  Choice choice;
  Dropout dropout;
  float scale;  // includes 1 / (1 − dropout)
  int product_column, hidden_column;
};

// A Kronecker term that is not narrow.
struct Kron {
  const void *input, *c, *d;
  const int64_t* ids;
  int64_t rows, row_stride;
  int p, q, m, n;
  float scale;
};

// data = start + the terms. `start` may be `data` itself, or null for zeros.
struct Destination {
  void* data;
  const void* start;
  int width;
};

// A y and its terms, or dx and the terms of all projections. Without data, only the rank-sized products are computed.
struct Sum {
  Destination destination;
  std::vector<Thin> thin;
  std::vector<Kron> kron;
};

// A term, and the buffers for its factors' gradients; null where none is wanted.
template <typename Term>
struct Grads {
  Term term;
  void *first, *second;
};

enum class Pass { kForward, kBackward };

void add_terms(Pass pass, const Batch& batch, std::vector<Sum> sums, const Context& context);
void factor_gradients(const Batch& batch, Rows x, const std::vector<Grads<Thin>>& thin,
                      const std::vector<Grads<Kron>>& kron, const Context& context);

}  // namespace m2a::cuda
