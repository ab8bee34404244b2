// Adam on the touched rows of a table, a block for each row. m2a_kernels/row_adam.py states the rule.
#include <cmath>

#include "elements.cuh"
#include "launch.cuh"

namespace m2a::cuda {
namespace {

// 1 − β is rounded from double precision, and 1 − βᵗ is −expm1(t · log β): near β = 1 the plain forms lose digits.
struct Beta {
  float complement, log;
};

struct AdamPlan {
  float *table, *exp_avg, *exp_avg_sq, *steps;
  const int64_t* ids;
  const float *grad, *decay;
  int64_t rows, width;
  float lr, eps;
  Beta first, second;
};

__device__ __forceinline__ int valid_from(int64_t column, int64_t width) {
  return static_cast<int>(min(width - column, int64_t{4}));
}

__device__ __forceinline__ void load_four(const float* data, int64_t index, int valid, float (&value)[4]) {
  Packet<4> packet;
  packet.load(data, Dtype::kFloat32, index, valid);
  packet.convert(Dtype::kFloat32, value);
}

// Returns the same bits to every thread.
__device__ __forceinline__ float block_sum(float value) {
  __shared__ float of_warp[kThreads / kWarp];
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2) value += __shfl_xor_sync(kWholeWarp, value, distance);
  if (threadIdx.x % kWarp == 0) of_warp[threadIdx.x / kWarp] = value;
  __syncthreads();
  float sum = 0;
#pragma unroll
  for (int warp = 0; warp < kThreads / kWarp; ++warp) sum += of_warp[warp];
  return sum;
}

__global__ void __launch_bounds__(kThreads) adam_on_rows(const __grid_constant__ AdamPlan plan) {
  const int64_t id = plan.ids[blockIdx.x];
  if (id < 0 || id >= plan.rows) {
    M2A_DEVICE_ASSERT(threadIdx.x != 0, "M2A: the id of a row to update is outside its table");
    return;
  }
  const int64_t row = id * plan.width, grad_row = blockIdx.x * plan.width;
  // Read before the barrier in `block_sum`, and written after it.
  const float t = plan.steps[id] + 1, old_v = plan.exp_avg_sq[id];

  float squares = 0;
#pragma unroll 4
  for (int64_t column = 4 * threadIdx.x; column < plan.width; column += 4 * kThreads) {
    float g[4];
    load_four(plan.grad, grad_row + column, valid_from(column, plan.width), g);
    squares += g[0] * g[0] + g[1] * g[1] + g[2] * g[2] + g[3] * g[3];
  }
  const float v = old_v + plan.second.complement * (block_sum(squares) / static_cast<float>(plan.width) - old_v);
  if (threadIdx.x == 0) plan.steps[id] = t, plan.exp_avg_sq[id] = v;

  const float size = plan.lr / -expm1f(t * plan.first.log) / (sqrtf(v / -expm1f(t * plan.second.log)) + plan.eps);
  const float kept = plan.decay ? fmaxf(0, 1 - plan.lr * plan.decay[blockIdx.x]) : 1;
  for (int64_t column = 4 * threadIdx.x; column < plan.width; column += 4 * kThreads) {
    const int valid = valid_from(column, plan.width);
    float g[4], m[4], value[4];
    load_four(plan.grad, grad_row + column, valid, g);
    load_four(plan.exp_avg, row + column, valid, m);
    load_four(plan.table, row + column, valid, value);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      m[i] += plan.first.complement * (g[i] - m[i]);
      value[i] = value[i] * kept - size * m[i];
    }
    store_four(plan.exp_avg, Dtype::kFloat32, row + column, valid, m);
    store_four(plan.table, Dtype::kFloat32, row + column, valid, value);
  }
}

Beta beta_of(double beta) { return {static_cast<float>(1 - beta), static_cast<float>(std::log(beta))}; }

}  // namespace

void row_adam(Arguments& arguments, const Context& context) {
  const auto floats = [](const Array& array) { return static_cast<float*>(array.data); };
  const Array table = arguments.output();
  AdamPlan plan{};
  plan.table = floats(table);
  plan.rows = table.size[0];
  plan.width = table.size[1];
  plan.exp_avg = floats(arguments.output());
  plan.exp_avg_sq = floats(arguments.output());
  plan.steps = floats(arguments.output());
  const Array ids = arguments.input();
  plan.ids = static_cast<const int64_t*>(ids.data);
  plan.grad = floats(arguments.input());
  plan.decay = floats(arguments.input());
  plan.lr = static_cast<float>(arguments.scalar());
  plan.first = beta_of(arguments.scalar());
  plan.second = beta_of(arguments.scalar());
  plan.eps = static_cast<float>(arguments.scalar());
  launch("adam_on_rows", adam_on_rows, ids.size[0], plan, context);
}

// All kernels are built for the same architectures, so one speaks for the rest.
const char* probe() {
  cudaFuncAttributes attributes;
  const cudaError_t error = cudaFuncGetAttributes(&attributes, adam_on_rows);
  if (error == cudaSuccess) return nullptr;
  cudaGetLastError();
  return cudaGetErrorString(error);
}

}  // namespace m2a::cuda
