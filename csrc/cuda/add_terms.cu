// Add the adapter terms to every y or, with the factors transposed, to dx. It takes two launches:
//
//   kron_and_shrink   some blocks gather D and add all wide Kronecker terms to a tile of one token, while others
//                     compute the thin terms' rank-sized products
//   expand            adds those products times their other factor to some columns of one token
#include <algorithm>

#include "segments.cuh"
#include "thin.cuh"
#include "tile.cuh"

namespace m2a::cuda {
namespace {

// What one launch holds. More terms take more launches.
constexpr int kMaxDestinations = 8, kMaxKron = 24, kMaxThin = 16;
// The columns that a block of `expand` has, and the blocks at which a large GPU has two for each SM.
constexpr int kMinSpan = 128, kMaxSpan = 4 * kThreads, kEnoughBlocks = 256;

// The terms `first` to `last`, exclusive, of a plan.
struct KronJob {
  Destination destination;
  int rows, columns, first, last;
};

struct ExpandJob {
  Destination destination;
  int span, spans, first, last;
};

struct KronAndShrinkPlan {
  Batch batch;
  Jobs<Shrink, kMaxThin> shrink;
  Jobs<KronJob, kMaxDestinations> kron;
  Kron term[kMaxKron];
  int terms;
};

struct ExpandPlan {
  Batch batch;
  Jobs<ExpandJob, kMaxDestinations> jobs;
  Expansion term[kMaxThin];
  int terms;
};

// A destination's start is loaded first and added last, so that its latency hides behind the products.
class Update {
 public:
  __device__ Update(const Destination& destination, Dtype dtype, int64_t first, const Place& place) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      start_[i].load(destination.start, dtype, first + place.offset(i), destination.start ? place.valid(i) : 0);
    }
  }

  __device__ void add_to(Tile& tile, Dtype dtype) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      float value[4];
      start_[i].convert(dtype, value);
#pragma unroll
      for (int j = 0; j < 4; ++j) tile.value[i][j] += value[j];
    }
  }

 private:
  Packet<4> start_[2];
};

template <Pass kPass>
__device__ __forceinline__ void add_kron(const KronAndShrinkPlan& plan, int block, Staging& shared) {
  const KronJob& job = plan.kron.find(block);
  const Batch& batch = plan.batch;
  const int tiles = static_cast<int>(tiles_of(job.rows, job.columns)), token = block / tiles;
  const Place place(job.rows, job.columns, block % tiles);
  const int64_t first = int64_t{token} * job.destination.width;
  const Update update(job.destination, batch.dtype, first, place);
  const int sample = sample_of(batch.segments, token);

  Tile tile;
  int64_t next_id = plan.term[job.first].ids[sample];
  for (int index = job.first; index < job.last; ++index) {
    const Kron& term = plan.term[index];
    const int64_t id = next_id;
    if (index + 1 < job.last) next_id = plan.term[index + 1].ids[sample];
    if (!has_row(id, term.rows)) continue;
    const Matrix c = matrix_at(term.c, batch.factor_dtype, 0, term.p, term.m);
    const Matrix d = table_row(term, batch.factor_dtype, id);
    if constexpr (kPass == Pass::kForward) {
      const Matrix x = matrix_at(term.input, batch.dtype, token, term.p, term.q);
      add_triple_product<Over::kRows>(tile, place, c, x, d, term.scale, shared);
    } else {
      const Matrix dy = matrix_at(term.input, batch.dtype, token, term.m, term.n);
      add_triple_product<Over::kColumns>(tile, place, c, dy, d, term.scale, shared);
    }
  }
  update.add_to(tile, batch.dtype);
  tile.store(job.destination.data, batch.dtype, first, place);
}

// Has a block to itself, so that it delays no other, and sees the ids of samples without tokens too.
__device__ __forceinline__ void check_ranges(const KronAndShrinkPlan& plan) {
  const Segments& segments = plan.batch.segments;
  bool ids_fit = true, bounds_fit = true;
  for (int index = threadIdx.x / kWarp; index < plan.terms + plan.shrink.count; index += kThreads / kWarp) {
    const Choice choice = index < plan.terms ? Choice{plan.term[index].ids, plan.term[index].rows, nullptr}
                                             : plan.shrink.job[index - plan.terms].choice();
    for (int sample = threadIdx.x % kWarp; choice.ids && sample < segments.samples; sample += kWarp) {
      const int64_t id = choice.ids[sample];
      ids_fit &= id >= -1 && id < choice.rows;
    }
  }
  for (int sample = threadIdx.x; segments.bounds && sample < segments.samples; sample += kThreads) {
    bounds_fit &= segments.bounds[sample] <= segments.bounds[sample + 1];
  }
  if (segments.bounds && threadIdx.x == 0) {
    bounds_fit &= segments.bounds[0] == 0 && segments.bounds[segments.samples] == segments.tokens;
  }
  M2A_DEVICE_ASSERT(ids_fit, "M2A: an id is outside its table; expected 0 to rows - 1, or -1 for none");
  M2A_DEVICE_ASSERT(bounds_fit, "M2A: cu_seqlens must start at 0, never fall, and end at the number of tokens");
}

template <Pass kPass>
__global__ void __launch_bounds__(kThreads, 2) kron_and_shrink(const __grid_constant__ KronAndShrinkPlan plan) {
  __shared__ Staging shared;
  __shared__ Shares shares;
  int block = blockIdx.x;
  if (block < plan.shrink.blocks) {
    const Shrink& shrink = plan.shrink.find(block);
    shrink.run(plan.batch, block, kPass == Pass::kForward && plan.batch.hidden, shares);
  } else if (block < plan.shrink.blocks + plan.kron.blocks) {
    add_kron<kPass>(plan, block - static_cast<int>(plan.shrink.blocks), shared);
  } else if (kPass == Pass::kForward) {
    check_ranges(plan);
  }
}

__global__ void __launch_bounds__(kThreads, 3) expand(const __grid_constant__ ExpandPlan plan) {
  alignas(16) __shared__ float totals[kMaxSpan];
  __shared__ Chosen chosen[kMaxThin];
  int block = blockIdx.x;
  const ExpandJob& job = plan.jobs.find(block);
  const Batch& batch = plan.batch;
  const Destination& destination = job.destination;
  const int first = block % job.spans * job.span;
  const Span span{block / job.spans, first, min(job.span, destination.width - first), totals};

  const int place = 4 * threadIdx.x;
  const int64_t offset = int64_t{span.token} * destination.width + first;
  Packet<4> start;
  start.load(destination.start, batch.dtype, offset + place, destination.start ? span.count - place : 0);
  // All terms' ids are read at once, so that no term waits for its own.
  const int mine = job.first + threadIdx.x;
  if (mine < job.last) chosen[mine] = plan.term[mine].chosen(batch, span.token);
  float value[4];
  start.convert(batch.dtype, value);
  *reinterpret_cast<float4*>(totals + place) = make_float4(value[0], value[1], value[2], value[3]);
  __syncthreads();

  for (int index = job.first; index < job.last; ++index) {
    if (chosen[index].gate == 0) continue;
    plan.term[index].add(batch, chosen[index], span);
    __syncthreads();
  }
  // Worked out afresh: kept in registers across the terms, the address would spill.
  const int64_t again = int64_t{span.token} * destination.width + (first + place);
  store_four(destination.data, batch.dtype, again, span.count - place, totals + place);
}

// Moves into the plan those of the sum's Kronecker terms whose results have the same shape as the first's. Other
// shapes tile the destination differently, so they wait for the next launch.
void plan_kron(Pass pass, Sum& sum, KronAndShrinkPlan& plan) {
  if (sum.kron.empty() || plan.kron.full() || plan.terms == kMaxKron) return;
  const auto rows_of = [pass](const Kron& term) { return pass == Pass::kForward ? term.m : term.p; };
  const int rows = rows_of(sum.kron.front()), columns = sum.destination.width / rows, first = plan.terms;
  std::vector<Kron> waiting;
  for (const Kron& term : sum.kron) {
    if (rows_of(term) == rows && plan.terms < kMaxKron) {
      plan.term[plan.terms++] = term;
    } else {
      waiting.push_back(term);
    }
  }
  sum.kron = std::move(waiting);
  const int64_t blocks = plan.batch.segments.tokens * tiles_of(rows, columns);
  plan.kron.add({sum.destination, rows, columns, first, plan.terms}, blocks);
  sum.destination.start = sum.destination.data;
}

void plan_expand(Pass pass, Sum& sum, ExpandPlan& plan) {
  if (sum.thin.empty() || !sum.destination.data || plan.jobs.full() || plan.terms == kMaxThin) return;
  const int first = plan.terms, taken = std::min(static_cast<int>(sum.thin.size()), kMaxThin - first);
  for (int i = 0; i < taken; ++i) plan.term[plan.terms++] = Expansion(pass, sum.thin[i], plan.batch);
  sum.thin.erase(sum.thin.begin(), sum.thin.begin() + taken);

  const int64_t tokens = plan.batch.segments.tokens;
  int span = kMaxSpan;
  while (span > kMinSpan && tokens * ceil_div(sum.destination.width, span) < kEnoughBlocks) span /= 2;
  const int spans = ceil_div(sum.destination.width, span);
  plan.jobs.add({sum.destination, span, spans, first, plan.terms}, tokens * spans);
  sum.destination.start = sum.destination.data;
}

template <Pass kPass>
void launch_all(const Batch& batch, std::vector<Sum>& sums, const Context& context) {
  std::vector<Shrink> shrinks;
  for (const Sum& sum : sums) {
    for (const Thin& term : sum.thin) shrinks.emplace_back(kPass, term, batch);
  }
  for (auto shrink = shrinks.begin();;) {
    KronAndShrinkPlan plan{};
    plan.batch = batch;
    for (; shrink != shrinks.end() && !plan.shrink.full(); ++shrink) plan.shrink.add(*shrink, shrink->blocks(batch));
    for (Sum& sum : sums) plan_kron(kPass, sum, plan);
    const int64_t blocks = plan.shrink.blocks + plan.kron.blocks;
    if (blocks == 0) break;
    launch("kron_and_shrink", kron_and_shrink<kPass>, blocks + (kPass == Pass::kForward), plan, context);
  }
  while (true) {
    ExpandPlan plan{};
    plan.batch = batch;
    for (Sum& sum : sums) plan_expand(kPass, sum, plan);
    if (plan.jobs.blocks == 0) break;
    launch("expand", expand, plan.jobs.blocks, plan, context);
  }
}

}  // namespace

void add_terms(Pass pass, const Batch& batch, std::vector<Sum> sums, const Context& context) {
  if (pass == Pass::kForward) {
    launch_all<Pass::kForward>(batch, sums, context);
  } else {
    launch_all<Pass::kBackward>(batch, sums, context);
  }
}

}  // namespace m2a::cuda
