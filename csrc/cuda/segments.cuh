// From tokens to samples and back. Whatever the boundaries hold, every result lies within the batch.
#pragma once

#include "call.h"

namespace m2a::cuda {

// Takes samples 0 to `samples`: the last gives the end of the batch.
__device__ __forceinline__ int first_token(const Segments& segments, int sample) {
  return segments.bounds ? min(max(segments.bounds[sample], 0), segments.tokens) : sample * segments.seq_len;
}

// Returns the last sample that starts at or before `position`, by a rising function of the sample.
template <typename Start>
__device__ __forceinline__ int last_sample_from(const Segments& segments, int position, Start start) {
  int low = 0, high = segments.samples - 1;
  while (low < high) {
    const int middle = low + (high - low + 1) / 2;
    if (start(middle) <= position) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return low;
}

__device__ __forceinline__ int sample_of(const Segments& segments, int token) {
  if (!segments.bounds) return token / segments.seq_len;
  return last_sample_from(segments, token, [&](int sample) { return segments.bounds[sample]; });
}

// Id −1 has no row, and a bad id is treated alike.
__device__ __forceinline__ bool has_row(int64_t id, int64_t rows) { return id >= 0 && id < rows; }

}  // namespace m2a::cuda
