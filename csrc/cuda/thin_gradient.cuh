// The gradient of a thin factor: the outer products of each token's features and its rank-sized product, summed over
// the batch, or over the tokens of each id.
//
//     dA = gᵀ dropout(x)        dB = dyᵀ h        dC = Σ X Gᵀ        dD = Σ Hᵀ dY
#pragma once

#include "dropout.cuh"
#include "elements.cuh"
#include "launch.cuh"
#include "segments.cuh"

namespace m2a::cuda {

// Some columns of a matrix that has a row for each token.
struct Strided {
  const void* data;
  Dtype dtype;
  int pitch;
};

// A thread has a *cell*: up to eight neighbours in a row of the factor. Where there are many tokens to sum, a block
// has fewer cells, and deals the tokens out to several slices of its threads.
class ThinGradient {
 public:
  ThinGradient() = default;

  ThinGradient(const Batch& batch, const Factor& factor, const Choice& choice, const void* activation,
               const Strided& product, const Dropout& dropout, void* result)
      : left_(product),
        right_{activation, batch.dtype, factor.length * factor.copies},
        dropout_(dropout),
        ids_(factor.is_table ? choice.ids : nullptr),
        table_rows_(choice.rows),
        result_(result),
        rows_(factor.interleaved ? factor.length : factor.rank),
        columns_(factor.interleaved ? factor.rank : factor.length),
        copies_(factor.copies),
        cell_(factor.interleaved && factor.copies > 1 ? 1 : 8),
        interleaved_(factor.interleaved) {
    if (interleaved_) std::swap(left_, right_);
    slice_bits_ = bits_for(batch.segments.tokens / owners(batch) / 4, 0, 5);
    parts_ = ceil_div(int64_t{rows_} * ceil_div(columns_, cell_), kThreads >> slice_bits_);
  }

  int64_t blocks(const Batch& batch) const { return owners(batch) * parts_; }

  // For a table each sample has blocks, and those of the first sample with an id write that id's row.
  __device__ __forceinline__ void run(const Batch& batch, int block, Shares& shares) const {
    const Segments& segments = batch.segments;
    const int parts = static_cast<int>(parts_), sample = block / parts;
    const int cells = kThreads >> slice_bits_, slice = threadIdx.x / cells, across = ceil_div(columns_, cell_);
    const int64_t cell = int64_t{block % parts} * cells + threadIdx.x % cells;
    const int row = static_cast<int>(cell / across), column = static_cast<int>(cell % across) * cell_;
    const int valid = row < rows_ ? min(cell_, columns_ - column) : 0;

    float total[8] = {};
    const auto add_tokens = [&](int begin, int end) {
      for (int token = begin + slice; valid > 0 && token < end; token += 1 << slice_bits_) {
        add_token(token, row, column, valid, total);
      }
    };
    const int64_t id = ids_ ? ids_[sample] : 0;
    if (ids_) {
      const auto add = [&](int other) { add_tokens(first_token(segments, other), first_token(segments, other + 1)); };
      if (!has_row(id, table_rows_) || !lead_samples(segments, ids_, sample, add)) return;
    } else {
      add_tokens(0, segments.tokens);
    }

    if (slice_bits_ > 0) {
#pragma unroll
      for (int e = 0; e < 8; ++e) shares.of[e][threadIdx.x] = total[e];
      __syncthreads();
      if (slice > 0) return;
      for (int other = threadIdx.x + cells; other < kThreads; other += cells) {
#pragma unroll
        for (int e = 0; e < 8; ++e) total[e] += shares.of[e][other];
      }
    }
    const int64_t offset = (id * rows_ + row) * columns_ + column;
    store_four(result_, batch.factor_dtype, offset, valid, total);
    store_four(result_, batch.factor_dtype, offset + 4, valid - 4, total + 4);
  }

 private:
  int64_t owners(const Batch& batch) const { return ids_ ? batch.segments.samples : 1; }

  __device__ __forceinline__ void add_token(int token, int row, int column, int valid, float (&total)[8]) const {
    for (int copy = 0; copy < copies_; ++copy) {
      const auto place = [&](int index, int count) {
        return interleaved_ ? index * copies_ + copy : copy * count + index;
      };
      Packets<1, 1> of_left;
      Packet<8> of_right;
      float left[1][1], right[8];
      of_left.load(left_.data, left_.dtype, [&](int) { return int64_t{token} * left_.pitch + place(row, rows_); });
      of_right.load(right_.data, right_.dtype, int64_t{token} * right_.pitch + place(column, columns_), valid);
      of_left.convert(left_.dtype, left);
      of_right.convert(right_.dtype, right);
      drop(dropout_, token, column, right);
#pragma unroll
      for (int e = 0; e < 8; ++e) total[e] += left[0][0] * right[e];
    }
  }

  Strided left_, right_;  // what the factor's rows and its columns meet
  Dropout dropout_;
  const int64_t* ids_;  // null for a shared factor
  int64_t table_rows_;
  void* result_;
  int64_t parts_;  // the blocks of one matrix
  int rows_, columns_, copies_, cell_, slice_bits_;
  bool interleaved_;
};

}  // namespace m2a::cuda
