// Threads, scratch memory and the cut of a batch into blocks: the parts that need no vector instructions.
//
// Each instruction set's source file includes this before it raises its target. The standard library's templates
// are then compiled for the baseline everywhere, so the linker cannot keep an AVX-512 copy of one for all callers.
#pragma once

#include <torch/headeronly/util/Half.h>

#include <algorithm>
#include <cstring>
#include <functional>
#include <type_traits>
#include <utility>
#include <vector>

#include "params.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#define M2A_PRAGMA(text) _Pragma(#text)
#if defined(__clang__)
#define M2A_BEGIN_TARGET(features) \
  M2A_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define M2A_END_TARGET M2A_PRAGMA(clang attribute pop)
#else
#define M2A_BEGIN_TARGET(features) M2A_PRAGMA(GCC push_options) M2A_PRAGMA(GCC target(features))
#define M2A_END_TARGET M2A_PRAGMA(GCC pop_options)
#endif
#define M2A_INLINE inline __attribute__((always_inline))
#define M2A_UNROLL M2A_PRAGMA(GCC unroll 32)

namespace m2a {

constexpr int64_t ceil_div(int64_t value, int64_t step) { return (value + step - 1) / step; }
constexpr int64_t round_up(int64_t value, int64_t step) { return ceil_div(value, step) * step; }

// How many of PyTorch's threads are worth waking for this many multiply-adds.
int workers_for(int64_t work);

// Calls body(0) … body(workers − 1) on PyTorch's threads.
void run_workers(int workers, const std::function<void(int)>& body);

int64_t l2_cache_bytes();

// Uninitialised, cache-line aligned memory that lives until the end of the scope. Each thread keeps its buffers
// between calls: fresh pages from the system would cost more than a small call's arithmetic.
class Scratch {
 public:
  Scratch();
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  float* floats(int64_t count);
  float* zeros(int64_t count);

 private:
  size_t first_;
};

// The tokens that one sample has in one block.
struct Piece {
  int64_t sample, start, count;
};

// A batch cut into blocks of consecutive tokens. Worker w takes blocks w, w + workers, …: a fixed assignment, so
// that sums are the same in every run.
struct Blocks {
  // `tile` is the number of tokens that the products take at once, where fewer cost as much.
  Blocks(const AdapterParams& params, int64_t tile);

  int64_t start(int64_t block) const { return block * size; }
  int64_t length(int64_t block) const { return std::min(size, tokens - block * size); }

  int workers;
  int64_t tokens, size, count;
  std::vector<Piece> pieces;
  std::vector<int64_t> first_piece;  // [count + 1]
};

// Kronecker terms of equal shape, which take one pair of products together.
std::vector<std::vector<KronTerm>> stack_terms(const std::vector<KronTerm>& terms);

// The pieces that a term applies to, by id and then in token order: the order in which a table's gradient is summed.
struct IdGroups {
  struct Group {
    int64_t id, first, end, tokens;  // its pieces are order[first] to order[end − 1]
  };

  // `gate` may be null. Without `apart`, all known ids count as 0.
  IdGroups(const Blocks& blocks, const int64_t* ids, const float* gate = nullptr, bool apart = true);

  const Piece& piece(int64_t index) const { return blocks.pieces[order[index]]; }
  // The first piece of the group that is `count` groups later, or −1.
  int64_t after(const Group& group, int64_t count) const {
    return count < &groups.back() + 1 - &group ? (&group)[count].first : -1;
  }
  // Clears this worker's share of the rows that no group has.
  void zero_unused(void* table, int64_t rows, int64_t row_bytes, int worker) const;

  const Blocks& blocks;
  std::vector<int64_t> order;
  std::vector<Group> groups;
  int64_t tokens = 0;
};

// The queries of one segment and one key head that one worker takes. Query i is token i / group of the segment, in
// head i % group of those that share the key head.
struct Share {
  int64_t start, length, key_head;
  int64_t first, end;          // queries
  int64_t first_key, end_key;  // those that any of the queries sees

  int64_t keys() const { return end_key - first_key; }
};

// The places in a segment that its token number `place` sees are first_key to end_key − 1.
inline int64_t first_key(const AttentionParams& params, int64_t place) {
  return params.window && params.window <= place ? place + 1 - params.window : 0;
}
inline int64_t end_key(const AttentionParams& params, int64_t place, int64_t length) {
  return params.causal ? place + 1 : params.window && params.window < length - place ? place + params.window : length;
}

// Attention's blocks of `block` queries, in order, cut into one run of equal cost for each worker. So many short
// segments and a few long ones spread equally well, and at most `workers` − 1 cuts fall inside a segment's key head.
struct Shares {
  // Throws if the boundaries are bad.
  Shares(const AttentionParams& params, int64_t block);

  int workers;
  std::vector<Share> shares;
  std::vector<int64_t> first_share;  // [workers + 1]
};

}  // namespace m2a
