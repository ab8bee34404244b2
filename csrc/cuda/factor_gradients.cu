// The gradients of A, B, C and D, summed in a fixed order and without atomics. It takes two launches:
//
//   factor_products   wide Kronecker terms' dC and dD for each piece of the batch, in fp32; zeros in every table's rows
//   reduce_by_id      adds the pieces: all of them for dC, and those of one id for each row of dD that has any. Other
//                     blocks sum the thin factors' gradients, likewise, straight from the tokens.
//
// A piece is the part of one sample that lies in one run of kPieceTokens tokens of the batch. Numbering it sample + run
// gives each its own number, and a count of pieces that the host knows without reading the boundaries.
#include "segments.cuh"
#include "thin_gradient.cuh"
#include "tile.cuh"

namespace m2a::cuda {
namespace {

constexpr int kPieceTokens = 16;
constexpr int kMaxJobs = 16, kMaxThinJobs = 24;
constexpr int kZerosPerBlock = 16 * 4 * kThreads, kSumsPerBlock = 4 * kThreads;

struct PieceJob {
  Kron term;
  float* pieces;  // [pieces, pitch]
  int64_t pitch;
  bool of_c;
};

struct ZeroJob {
  void* data;
  int64_t size;
};

struct ProductsPlan {
  Batch batch;
  const void* x;
  Jobs<PieceJob, kMaxJobs> kron;
  Jobs<ZeroJob, kMaxJobs + kMaxThinJobs> zero;
};

struct ReduceJob {
  const float* pieces;
  int64_t pitch;
  const int64_t* ids;  // null to add all pieces into one row
  void* result;        // [rows, size]
  int64_t rows, size;
};

struct ReducePlan {
  Batch batch;
  Jobs<ThinGradient, kMaxThinJobs> thin;
  Jobs<ReduceJob, kMaxJobs> jobs;
};

__host__ __device__ inline int pieces_of(const Segments& segments) {
  return segments.samples + segments.tokens / kPieceTokens;
}

__device__ __forceinline__ int first_piece(const Segments& segments, int sample) {
  return sample + first_token(segments, sample) / kPieceTokens;
}

// A tile of one piece's dC = s · Σ X D dYᵀ, or of its dD = s · Σ Xᵀ C dY.
template <bool kOfC>
__device__ __forceinline__ void piece_gradient(const ProductsPlan& plan, const PieceJob& job, int block,
                                               Staging& shared) {
  const Batch& batch = plan.batch;
  const Segments& segments = batch.segments;
  const Kron& term = job.term;
  const int rows = kOfC ? term.p : term.q, columns = kOfC ? term.m : term.n;
  const int tiles = static_cast<int>(tiles_of(rows, columns)), piece = block / tiles;
  const Place place(rows, columns, block % tiles);
  const int sample = last_sample_from(segments, piece, [&](int other) { return first_piece(segments, other); });
  const int64_t id = term.ids[sample];

  Tile tile;
  if (has_row(id, term.rows)) {
    const int run = min(piece - sample, segments.tokens / kPieceTokens) * kPieceTokens;
    const int end = min(run + kPieceTokens, first_token(segments, sample + 1));
    const Matrix factor = kOfC ? table_row(term, batch.factor_dtype, id)
                               : matrix_at(term.c, batch.factor_dtype, 0, term.p, term.m);
    for (int token = max(run, first_token(segments, sample)); token < end; ++token) {
      const Matrix x = matrix_at(plan.x, batch.dtype, token, term.p, term.q);
      const Matrix dy = matrix_at(term.input, batch.dtype, token, term.m, term.n);
      add_triple_product<kOfC ? Over::kColumns : Over::kRows>(tile, place, x, factor, dy, term.scale, shared);
    }
  }
  tile.store(job.pieces, Dtype::kFloat32, piece * job.pitch, place);
}

__device__ __forceinline__ void zero_table(const ProductsPlan& plan, int block) {
  const ZeroJob& job = plan.zero.find(block);
  const int64_t first = int64_t{block} * kZerosPerBlock;
  const int size = static_cast<int>(min(job.size - first, int64_t{kZerosPerBlock}));
  const float zeros[4] = {};
  for (int i = 4 * threadIdx.x; i < size; i += 4 * kThreads) {
    store_four(job.data, plan.batch.factor_dtype, first + i, size - i, zeros);
  }
}

// Held to the 128 registers that two blocks an SM would leave it, this kernel spills on sm_80.
__global__ void __launch_bounds__(kThreads, 1) factor_products(const __grid_constant__ ProductsPlan plan) {
  __shared__ Staging shared;
  int block = blockIdx.x;
  if (block >= plan.kron.blocks) return zero_table(plan, block - static_cast<int>(plan.kron.blocks));
  const PieceJob& job = plan.kron.find(block);
  if (job.of_c) {
    piece_gradient<true>(plan, job, block, shared);
  } else {
    piece_gradient<false>(plan, job, block, shared);
  }
}

__device__ __forceinline__ void add_pieces(const ReduceJob& job, int begin, int end, int64_t column, float (&sum)[4]) {
  if (column >= job.size) return;
#pragma unroll 4
  for (int piece = begin; piece < end; ++piece) {
    const float4 value = *reinterpret_cast<const float4*>(job.pieces + piece * job.pitch + column);
    sum[0] += value.x, sum[1] += value.y, sum[2] += value.z, sum[3] += value.w;
  }
}

// Each sample has blocks, and those of the first sample with an id write that id's row.
__device__ __forceinline__ void reduce_pieces(const ReducePlan& plan, int block) {
  const ReduceJob& job = plan.jobs.find(block);
  const Segments& segments = plan.batch.segments;
  const int parts = static_cast<int>(ceil_div(job.size, kSumsPerBlock)), sample = block / parts;
  const int lane = threadIdx.x % kWarp;
  const int64_t column = int64_t{block % parts} * kSumsPerBlock + 4 * threadIdx.x;
  if (column - 4 * lane >= job.size) return;

  float sum[4] = {};
  int64_t id = 0;
  if (job.ids) {
    id = job.ids[sample];
    if (!has_row(id, job.rows)) return;
    const auto add = [&](int other) {
      add_pieces(job, first_piece(segments, other), first_piece(segments, other + 1), column, sum);
    };
    if (!lead_samples(segments, job.ids, sample, add)) return;
  } else {
    add_pieces(job, 0, pieces_of(segments), column, sum);
  }
  const int valid = static_cast<int>(min(job.size - column, int64_t{4}));
  store_four(job.result, plan.batch.factor_dtype, id * job.size + column, valid, sum);
}

__global__ void __launch_bounds__(kThreads, 3) reduce_by_id(const __grid_constant__ ReducePlan plan) {
  __shared__ Shares shares;
  int block = blockIdx.x;
  if (block >= plan.thin.blocks) return reduce_pieces(plan, block - static_cast<int>(plan.thin.blocks));
  const ThinGradient& gradient = plan.thin.find(block);
  gradient.run(plan.batch, block, shares);
}

// Collects jobs, and launches them whenever a table is full.
class Planner {
 public:
  Planner(const Batch& batch, Rows x, const Context& context) : batch_(batch), x_(x), context_(context) {}

  void add(const Grads<Thin>& grads) {
    const Thin& term = grads.term;
    if (grads.first) {
      const Strided g{batch_.products + term.product_column, Dtype::kFloat32, batch_.product_pitch};
      add_thin(term.first, term.choice, x_.data, g, term.dropout, grads.first);
    }
    if (grads.second) {
      const Strided h{element(batch_.hidden, batch_.dtype, term.hidden_column), batch_.dtype, batch_.hidden_pitch};
      add_thin(term.second, term.choice, term.input, h, {}, grads.second);
    }
  }

  void add(const Grads<Kron>& grads) {
    if (grads.first) add_pieces_of(grads.term, true, grads.first);
    if (grads.second) add_pieces_of(grads.term, false, grads.second);
  }

  void flush() {
    products_.batch = reduce_.batch = batch_;
    products_.x = x_.data;
    launch("factor_products", factor_products, products_.kron.blocks + products_.zero.blocks, products_, context_);
    launch("reduce_by_id", reduce_by_id, reduce_.thin.blocks + reduce_.jobs.blocks, reduce_, context_);
    products_ = {};
    reduce_ = {};
  }

 private:
  void zero(void* data, int64_t size) { products_.zero.add({data, size}, ceil_div(size, kZerosPerBlock)); }

  void add_thin(const Factor& factor, const Choice& choice, const void* activation, const Strided& product,
                const Dropout& dropout, void* result) {
    if (reduce_.thin.full()) flush();
    if (factor.is_table) zero(result, choice.rows * factor.rank * factor.length);
    const ThinGradient gradient(batch_, factor, choice, activation, product, dropout, result);
    reduce_.thin.add(gradient, gradient.blocks(batch_));
  }

  void add_pieces_of(const Kron& term, bool of_c, void* result) {
    if (products_.kron.full()) flush();
    const int rows = of_c ? term.p : term.q, columns = of_c ? term.m : term.n, count = pieces_of(batch_.segments);
    const int64_t size = int64_t{rows} * columns, pitch = ceil_div(size, 4) * 4, parts = ceil_div(size, kSumsPerBlock);
    float* pieces = context_.scratch(count * pitch);
    products_.kron.add({term, pieces, pitch, of_c}, count * tiles_of(rows, columns));
    if (of_c) {
      reduce_.jobs.add({pieces, pitch, nullptr, result, 1, size}, parts);
    } else {
      zero(result, term.rows * size);
      reduce_.jobs.add({pieces, pitch, term.ids, result, term.rows, size}, parts * batch_.segments.samples);
    }
  }

  const Batch batch_;
  const Rows x_;
  const Context& context_;
  ProductsPlan products_{};
  ReducePlan reduce_{};
};

}  // namespace

void factor_gradients(const Batch& batch, Rows x, const std::vector<Grads<Thin>>& thin,
                      const std::vector<Grads<Kron>>& kron, const Context& context) {
  Planner planner(batch, x, context);
  for (const Grads<Thin>& grads : thin) planner.add(grads);
  for (const Grads<Kron>& grads : kron) planner.add(grads);
  planner.flush();
}

}  // namespace m2a::cuda
