#include "runtime.h"

#include <torch/csrc/stable/ops.h>
#include <unistd.h>

#include <cstdlib>
#include <memory>
#include <new>
#include <stdexcept>

namespace m2a {
namespace {

// Waking a thread costs about as much as this many multiply-adds.
constexpr int64_t kWorkPerThread = 1 << 17;
// With 96 tokens of width 768, x, dy and dx of a block fit a 1 MB L2 cache.
constexpr int64_t kBlockTokens = 96;
// Narrow terms beside a small LoRA wait for memory, so the next block must fit too: at width 768 that took a fifth off
// their time. More arithmetic than a LoRA of this rank has needs the large blocks, to pay for reading its factors.
constexpr int64_t kNarrowBlockTokens = 32;  // in fp32; twice as many in half precision
constexpr int64_t kSmallRank = 48;
// CPUs with tiles have twice the cache, and a power of two cuts the fewest samples.
constexpr int64_t kTileBlockTokens = 128;
// Larger buffers go back to the system after each call.
constexpr size_t kKeptBytes = 8 << 20;
// Copying one query and its result costs about as much as this many more keys.
constexpr int64_t kKeysPerQuery = 16;

struct Buffer {
  std::unique_ptr<float, decltype(&std::free)> data{nullptr, &std::free};
  size_t bytes = 0;
};

thread_local std::vector<Buffer> buffers;
thread_local size_t buffers_in_use = 0;

}  // namespace

int workers_for(int64_t work) {
  return static_cast<int>(std::clamp<int64_t>(work / kWorkPerThread, 1, torch::stable::get_num_threads()));
}

void run_workers(int workers, const std::function<void(int)>& body) {
  if (workers == 1) return body(0);
  torch::stable::parallel_for(0, workers, 1, [&](int64_t begin, int64_t end) {
    for (int64_t worker = begin; worker < end; ++worker) body(static_cast<int>(worker));
  });
}

int64_t l2_cache_bytes() {
#ifdef _SC_LEVEL2_CACHE_SIZE
  static const int64_t bytes = sysconf(_SC_LEVEL2_CACHE_SIZE);
  if (bytes > 0) return bytes;
#endif
  return 512 << 10;
}

Scratch::Scratch() : first_(buffers_in_use) {}

Scratch::~Scratch() {
  for (size_t i = first_; i < buffers_in_use; ++i) {
    if (buffers[i].bytes > kKeptBytes) buffers[i] = Buffer();
  }
  buffers_in_use = first_;
}

float* Scratch::floats(int64_t count) {
  if (buffers_in_use == buffers.size()) buffers.emplace_back();
  Buffer& buffer = buffers[buffers_in_use];
  const size_t bytes = round_up(count + 1, 16) * sizeof(float);
  if (buffer.bytes < bytes) {
    buffer = Buffer();
    buffer.data.reset(static_cast<float*>(std::aligned_alloc(64, bytes)));
    if (!buffer.data) throw std::bad_alloc();
    buffer.bytes = bytes;
  }
  ++buffers_in_use;
  return buffer.data.get();
}

float* Scratch::zeros(int64_t count) {
  float* data = floats(count);
  std::fill_n(data, count, 0.0f);
  return data;
}

Blocks::Blocks(const AdapterParams& params, int64_t tile) : tokens(params.tokens) {
  int64_t work = params.d_in + params.d_out;
  for (const LoraTerm& term : params.lora) work += term.rank * (params.d_in + params.d_out);
  bool narrow = true;
  for (const KronTerm& term : params.kron) work += term.m * term.q * (term.p + term.n), narrow &= term.narrow;
  workers = workers_for(work * tokens);
  const bool small = !params.kron.empty() && narrow && work <= kSmallRank * (params.d_in + params.d_out);
  const int64_t few = params.dtype == Dtype::kFloat ? kNarrowBlockTokens : 2 * kNarrowBlockTokens;
  const int64_t most = tile > 1 ? kTileBlockTokens : small ? few : kBlockTokens;
  size = ceil_div(tokens, round_up(ceil_div(tokens, most), workers));
  size = round_up(size, tile);
  count = ceil_div(tokens, size);
  workers = static_cast<int>(std::min<int64_t>(workers, count));

  int64_t token = 0;
  for (int64_t sample = 0; sample < params.samples; ++sample) {
    const int64_t end = params.cu_seqlens ? params.cu_seqlens[sample + 1] : (sample + 1) * params.seq_len;
    while (token < end) {
      if (token % size == 0) first_piece.push_back(pieces.size());
      const int64_t stop = std::min(end, (token / size + 1) * size);
      pieces.push_back({sample, token, stop - token});
      token = stop;
    }
  }
  first_piece.push_back(pieces.size());
}

std::vector<std::vector<KronTerm>> stack_terms(const std::vector<KronTerm>& terms) {
  std::vector<std::vector<KronTerm>> stacks;
  for (const KronTerm& term : terms) {
    auto stack = std::find_if(stacks.begin(), stacks.end(), [&](const std::vector<KronTerm>& other) {
      return other[0].p == term.p && other[0].m == term.m;
    });
    (stack == stacks.end() ? stacks.emplace_back() : *stack).push_back(term);
  }
  return stacks;
}

IdGroups::IdGroups(const Blocks& blocks, const int64_t* ids, const float* gate, bool apart) : blocks(blocks) {
  std::vector<std::pair<int64_t, int64_t>> sorted;
  for (size_t index = 0; index < blocks.pieces.size(); ++index) {
    const int64_t sample = blocks.pieces[index].sample;
    if (ids[sample] >= 0 && !(gate && gate[sample] == 0)) sorted.emplace_back(apart ? ids[sample] : 0, index);
  }
  std::sort(sorted.begin(), sorted.end());
  order.reserve(sorted.size());
  for (const auto& [id, index] : sorted) {
    const int64_t place = order.size();
    if (groups.empty() || groups.back().id != id) groups.push_back({id, place, place, 0});
    order.push_back(index);
    groups.back().end = place + 1;
    groups.back().tokens += blocks.pieces[index].count;
    tokens += blocks.pieces[index].count;
  }
}

void IdGroups::zero_unused(void* table, int64_t rows, int64_t row_bytes, int worker) const {
  int64_t row = rows * worker / blocks.workers;
  const int64_t end = rows * (worker + 1) / blocks.workers;
  for (size_t i = 0; i <= groups.size() && row < end; ++i) {
    const int64_t used = i < groups.size() ? std::min(groups[i].id, end) : end;
    if (used > row) std::memset(static_cast<char*>(table) + row * row_bytes, 0, (used - row) * row_bytes);
    row = std::max(row, used + 1);
  }
}

Shares::Shares(const AttentionParams& params, int64_t block) {
  // What is checked is a copy, which no other thread can change.
  const std::vector<int64_t> bounds(params.cu_seqlens, params.cu_seqlens + params.segments + 1);
  bool good = bounds.front() == 0 && bounds.back() == params.tokens;
  for (int64_t i = 0; i < params.segments; ++i) {
    good &= bounds[i] <= bounds[i + 1] && bounds[i + 1] - bounds[i] <= params.longest;
  }
  if (!good) throw std::invalid_argument("cu_seqlens does not fit the tokens");

  const int64_t group = params.heads / params.key_heads;
  const auto each_block = [&](const auto& body) {
    for (int64_t segment = 0; segment < params.segments; ++segment) {
      const int64_t start = bounds[segment], length = bounds[segment + 1] - start;
      for (int64_t key_head = 0; key_head < params.key_heads; ++key_head) {
        for (int64_t first = 0; first < length * group; first += block) {
          const int64_t end = std::min(first + block, length * group);
          const Share part{start, length, key_head, first, end, first_key(params, first / group),
                           end_key(params, (end - 1) / group, length)};
          body(part, (end - first) * (part.keys() + kKeysPerQuery));
        }
      }
    }
  };
  int64_t total = 0, done = 0;
  each_block([&](const Share&, int64_t cost) { total += cost; });
  const int64_t each = ceil_div(total, workers_for(2 * total * params.size));
  int64_t last = -1;
  each_block([&](const Share& part, int64_t cost) {
    const int64_t run = (done + cost / 2) / each;
    if (run != last) first_share.push_back(shares.size());
    if (run != last || part.first == 0) shares.push_back(part);
    shares.back().end = part.end;
    shares.back().end_key = part.end_key;
    done += cost, last = run;
  });
  workers = static_cast<int>(first_share.size());
  first_share.push_back(shares.size());
}

}  // namespace m2a
