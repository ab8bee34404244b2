// From tokens to samples and back. Whatever the boundaries hold, every result lies within the batch.
#pragma once

#include "call.h"
#include "launch.cuh"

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

// Visits in order every sample that has this sample's id, unless an earlier one has it too: then it returns false.
// A warp compares 32 ids at a time, so nothing is sorted, and the cost does not depend on the size of the table.
template <typename Visit>
__device__ __forceinline__ bool lead_samples(const Segments& segments, const int64_t* ids, int sample, Visit visit) {
  const int lane = threadIdx.x % kWarp;
  const int64_t id = ids[sample];
  for (int first = 0; first < segments.samples; first += kWarp) {
    const bool same = first + lane < segments.samples && ids[first + lane] == id;
    for (unsigned found = __ballot_sync(kWholeWarp, same); found; found &= found - 1) {
      const int other = first + __ffs(found) - 1;
      if (other < sample) return false;
      visit(other);
    }
  }
  return true;
}

}  // namespace m2a::cuda
