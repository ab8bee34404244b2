// The two products of a thin factor with one token: the shrink to a term's rank, and the expansion from it.
//
// A token has its own row of a table, so nothing is staged for others to use. Neighbouring threads read neighbouring
// vectors of the factor straight into registers, several at a time, and add up their shares afterwards.
#pragma once

#include <algorithm>

#include "dropout.cuh"
#include "elements.cuh"
#include "launch.cuh"
#include "segments.cuh"

namespace m2a::cuda {

constexpr int kAhead = 4;  // the loads of one operand that a thread has under way

// Returns how many elements, 8, 4 or 1, can be loaded at once from lines of this size that start at `data`.
inline int vector_of(const void* data, Dtype dtype, int64_t line, int64_t stride = 0) {
  for (const int vector : {8, 4}) {
    if (line % vector == 0 && stride % vector == 0 && aligned(data, std::min(16, vector * bytes_of(dtype)))) {
      return vector;
    }
  }
  return 1;
}

inline int vector_of(const Factor& factor, Dtype dtype) {
  return vector_of(factor.data, dtype, factor.interleaved ? factor.rank : factor.length, factor.row_stride);
}

// What a term is to one token. Where the gate is 0, the token does without it.
struct Chosen {
  int64_t offset;  // of its row in the factor
  float gate;
};

__device__ __forceinline__ Chosen choose(const Batch& batch, const Choice& choice, const Factor& factor, int token) {
  if (!choice.ids && !choice.gate) return {0, 1};
  const int sample = sample_of(batch.segments, token);
  const float gate = choice.gate ? choice.gate[sample] : 1;
  const int64_t id = choice.ids ? choice.ids[sample] : 0;
  if (choice.ids && !has_row(id, choice.rows)) return {0, 0};
  return {id * factor.row_stride, gate};
}

// h = s · dropout(x) Aᵀ or s · Cᵀ X; in the backward pass, g = s · dy B or s · dY Dᵀ.
//
// A token's results are made in *sums*: one result each, or a vector of them where the factor is interleaved.
class Shrink {
 public:
  Shrink() = default;

  Shrink(Pass pass, const Thin& term, const Batch& batch)
      : input_(term.input),
        factor_(pass == Pass::kForward ? term.first : term.second),
        choice_(term.choice),
        dropout_(pass == Pass::kForward ? term.dropout : Dropout{}),
        scale_(term.scale),
        product_column_(term.product_column),
        hidden_column_(term.hidden_column),
        vector_(vector_of(factor_, batch.factor_dtype)) {
    if (!factor_.interleaved) vector_ = std::min<int>(vector_, vector_of(input_, batch.dtype, factor_.length));
    if (dropout_.seed) vector_ = std::min<int>(vector_, 4);  // That keeps its hash out of each dtype's copy.
    sums_ = factor_.rank * factor_.copies / (factor_.interleaved ? vector_ : 1);
    // A sum has enough threads to start all its loads at once, unless that gives a token more than eight blocks.
    // The batch has no say, so a token's result does not depend on the others.
    const int loads = factor_.interleaved ? factor_.length : factor_.length / vector_;
    lane_bits_ = bits_for(ceil_div(loads, kAhead), 3, bits_for(8 * kThreads / sums_, 5, 8));
    blocks_ = ceil_div(sums_, kThreads >> lane_bits_);
  }

  int64_t blocks(const Batch& batch) const { return int64_t{batch.segments.tokens} * blocks_; }

  __device__ const Choice& choice() const { return choice_; }

  __device__ __forceinline__ void run(const Batch& batch, int block, bool saves, Shares& shares) const {
    const int token = block / blocks_, first = block % blocks_ * (kThreads >> lane_bits_);
    const Chosen chosen = choose(batch, choice_, factor_, token);
    if (chosen.gate != 0) {
      const int sum = min(first + static_cast<int>(threadIdx.x >> lane_bits_), sums_ - 1);
      const void* factor = element(factor_.data, batch.factor_dtype, chosen.offset);
      const void* input = element(input_, batch.dtype, int64_t{token} * (factor_.length * factor_.copies));
      if (vector_ == 8) {
        with_constants(batch.dtype, batch.factor_dtype, [&](Dtype dtype, Dtype factor_dtype) {
          share<8>(factor, factor_dtype, input, dtype, token, sum, shares);
        });
      } else if (vector_ == 4) {
        share<4>(factor, batch.factor_dtype, input, batch.dtype, token, sum, shares);
      } else {
        share<1>(factor, batch.factor_dtype, input, batch.dtype, token, sum, shares);
      }
      __syncthreads();
    }

    // Warp e finishes result e of every sum, and each of its lanes starts from eight threads' shares.
    const int e = threadIdx.x / kWarp, lane = threadIdx.x % kWarp, results = factor_.interleaved ? vector_ : 1;
    const int lanes = 1 << (lane_bits_ - 3), sum = first + (lane >> (lane_bits_ - 3));
    if (e >= results) return;
    float value[1] = {};
    if (chosen.gate != 0) {
      const float4* eight = reinterpret_cast<const float4*>(&shares.of[e][8 * lane]);
      const float4 low = eight[0], high = eight[1];
      value[0] = ((low.x + low.y) + (low.z + low.w)) + ((high.x + high.y) + (high.z + high.w));
      add_over_lanes(lanes, value);
      value[0] *= scale_ * chosen.gate;
    }
    if ((lane & (lanes - 1)) != 0 || sum >= sums_) return;
    const int column = (sum / factor_.copies * results + e) * factor_.copies + sum % factor_.copies;
    batch.products[int64_t{token} * batch.product_pitch + product_column_ + column] = value[0];
    if (saves) {
      store_one(batch.hidden, batch.dtype, int64_t{token} * batch.hidden_pitch + hidden_column_ + column, value[0]);
    }
  }

 private:
  // Leaves this thread's share of a sum in shared memory. A load past the end repeats the last, and is not counted.
  template <int kVector>
  __device__ __forceinline__ void share(const void* factor, Dtype factor_dtype, const void* features, Dtype dtype,
                                        int token, int sum, Shares& shares) const {
    const int length = factor_.length, rank = factor_.rank, copies = factor_.copies;
    const int lanes = 1 << lane_bits_, lane = threadIdx.x & (lanes - 1);
    Packets<kAhead, kVector> of_factor;
    float weight[kAhead][kVector], total[kVector] = {};
    if (factor_.interleaved) {
      factor = element(factor, factor_dtype, sum / copies * kVector);
      features = element(features, dtype, sum % copies);
#pragma unroll 1
      for (int k = lane; k < length; k += kAhead * lanes) {
        const auto line = [&](int i) { return min(k + i * lanes, length - 1); };
        Packets<kAhead, 1> of_input;
        float input[kAhead][1];
        of_factor.load(factor, factor_dtype, [&](int i) { return int64_t{line(i)} * rank; });
        of_input.load(features, dtype, [&](int i) { return line(i) * copies; });
        of_factor.convert(factor_dtype, weight);
        of_input.convert(dtype, input);
#pragma unroll
        for (int i = 0; i < kAhead; ++i) {
          if (k + i * lanes >= length) continue;
#pragma unroll
          for (int e = 0; e < kVector; ++e) total[e] += input[i][0] * weight[i][e];
        }
      }
#pragma unroll
      for (int e = 0; e < kVector; ++e) shares.of[e][threadIdx.x] = total[e];
    } else {
      const int step = lanes * kVector;
      factor = element(factor, factor_dtype, int64_t{sum % rank} * length);
      features = element(features, dtype, sum / rank * length);
#pragma unroll 1
      for (int k = lane * kVector; k < length; k += kAhead * step) {
        const auto column = [&](int i) { return min(k + i * step, length - kVector); };
        Packets<kAhead, kVector> of_input;
        float input[kAhead][kVector];
        of_factor.load(factor, factor_dtype, column);
        of_input.load(features, dtype, column);
        of_factor.convert(factor_dtype, weight);
        of_input.convert(dtype, input);
        if (kVector < 8 && dropout_.seed) {
#pragma unroll
          for (int i = 0; i < kAhead; ++i) drop(dropout_, token, column(i), input[i]);
        }
#pragma unroll
        for (int i = 0; i < kAhead; ++i) {
          if (k + i * step >= length) continue;
#pragma unroll
          for (int e = 0; e < kVector; ++e) total[e] += input[i][e] * weight[i][e];
        }
      }
#pragma unroll
      for (int e = 1; e < kVector; ++e) total[0] += total[e];
      shares.of[0][threadIdx.x] = total[0];
    }
  }

  const void* input_;
  Factor factor_;
  Choice choice_;
  Dropout dropout_;
  float scale_;
  int product_column_, hidden_column_;
  int sums_, blocks_;  // of one token
  int16_t vector_;
  int16_t lane_bits_;  // log₂ of the threads of one sum
};

// Some consecutive columns of one token's y or dx, and their running totals in shared memory.
struct Span {
  int token, first, count;
  float* totals;
};

// y += h Bᵀ, or Y += H D; in the backward pass, dx += dropout(g A), or dX += C G.
class Expansion {
 public:
  Expansion() = default;

  Expansion(Pass pass, const Thin& term, const Batch& batch)
      : factor_(pass == Pass::kForward ? term.second : term.first),
        choice_(term.choice),
        dropout_(pass == Pass::kForward ? Dropout{} : term.dropout),
        product_column_(term.product_column),
        // Interleaved copies leave no two numbers of one column's product side by side.
        vector_(factor_.interleaved && factor_.copies > 1 ? 1 : vector_of(factor_, batch.factor_dtype)),
        lane_bits_(factor_.copies > 1 ? 0 : bits_for(factor_.rank / vector_, 0, 2)) {}

  __device__ Chosen chosen(const Batch& batch, int token) const { return choose(batch, choice_, factor_, token); }

  // Which thread adds to which total differs from term to term, so the caller puts a barrier between them.
  __device__ __forceinline__ void add(const Batch& batch, const Chosen& chosen, const Span& span) const {
    const void* factor = element(factor_.data, batch.factor_dtype, chosen.offset);
    const float* product = batch.products + int64_t{span.token} * batch.product_pitch + product_column_;
    if (!factor_.interleaved) {
      if (vector_ >= 4) return add_blocks<4>(factor, batch.factor_dtype, product, span);
      return add_blocks<1>(factor, batch.factor_dtype, product, span);
    }
    if (vector_ == 8) {
      return with_constant(batch.factor_dtype, [&](Dtype dtype) { add_interleaved<8>(factor, dtype, product, span); });
    }
    if (vector_ == 4) return add_interleaved<4>(factor, batch.factor_dtype, product, span);
    add_interleaved<1>(factor, batch.factor_dtype, product, span);
  }

 private:
  // A thread has a vector of columns, and goes down the factor.
  template <int kVector>
  __device__ __forceinline__ void add_blocks(const void* factor, Dtype dtype, const float* product,
                                             const Span& span) const {
    const int length = factor_.length, rank = factor_.rank;
#pragma unroll 1
    for (int place = threadIdx.x * kVector; place < span.count; place += kThreads * kVector) {
      const int copy = (span.first + place) / length, column = (span.first + place) % length;
      float total[kVector] = {};
#pragma unroll 1
      for (int j = 0; j < rank; j += kAhead) {
        const auto line = [&](int i) { return min(j + i, rank - 1); };
        Packets<kAhead, kVector> of_factor;
        float weight[kAhead][kVector], input[kAhead];
        of_factor.load(factor, dtype, [&](int i) { return int64_t{line(i)} * length + column; });
#pragma unroll
        for (int i = 0; i < kAhead; ++i) input[i] = product[copy * rank + line(i)];
        of_factor.convert(dtype, weight);
#pragma unroll
        for (int i = 0; i < kAhead; ++i) {
          if (j + i >= rank) continue;
#pragma unroll
          for (int e = 0; e < kVector; ++e) total[e] += input[i] * weight[i][e];
        }
      }
      drop(dropout_, span.token, column, total);
#pragma unroll
      for (int e = 0; e < kVector; ++e) span.totals[place + e] += total[e];
    }
  }

  // Up to four lanes share a column's line of the factor, a vector each, so a warp reads whole sectors of memory.
  template <int kVector>
  __device__ __forceinline__ void add_interleaved(const void* factor, Dtype dtype, const float* product,
                                                  const Span& span) const {
    constexpr int kInputs = kVector > 1 ? 1 : kAhead;
    const int rank = factor_.rank, copies = kVector > 1 ? 1 : factor_.copies;
    const int lanes = 1 << lane_bits_, lane = threadIdx.x & (lanes - 1), step = kThreads >> lane_bits_;
#pragma unroll 1
    for (int first = 0; first < span.count; first += kAhead * step) {
      const auto place = [&](int i) { return first + i * step + static_cast<int>(threadIdx.x >> lane_bits_); };
      const auto column = [&](int i) { return span.first + min(place(i), span.count - 1); };
      float total[kAhead] = {};
#pragma unroll 1
      for (int j = lane * kVector; j < rank; j += lanes * kVector) {
        Packets<kAhead, kVector> of_factor;
        Packets<kInputs, kVector> of_input;
        float weight[kAhead][kVector], input[kInputs][kVector];
        of_factor.load(factor, dtype, [&](int i) { return int64_t{column(i) / copies} * rank + j; });
        of_input.load(product, Dtype::kFloat32, [&](int i) { return j * copies + column(i) % copies; });
        of_factor.convert(dtype, weight);
        of_input.convert(Dtype::kFloat32, input);
#pragma unroll
        for (int i = 0; i < kAhead; ++i) {
#pragma unroll
          for (int e = 0; e < kVector; ++e) total[i] += input[i % kInputs][e] * weight[i][e];
        }
      }
      add_over_lanes(lanes, total);
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        if (lane == 0 && place(i) < span.count) span.totals[place(i)] += total[i];
      }
    }
  }

  Factor factor_;
  Choice choice_;
  Dropout dropout_;
  int product_column_, vector_;
  int lane_bits_;  // log₂ of the threads that share a line of an interleaved factor
};

}  // namespace m2a::cuda
