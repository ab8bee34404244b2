// A block's 32×64 tile of a matrix product. A wide Kronecker term's products are built from these parts.
//
// Both operands pass through shared memory as fp32, 64 steps of the sum (the depth) at a time, and each thread keeps
// 2×4 results. A Kronecker term at width 4096 is then two tiles a token, so 64 tokens give a large GPU a block an SM.
#pragma once

#include "elements.cuh"
#include "launch.cuh"

namespace m2a::cuda {

constexpr int kTileRows = 32, kTileColumns = 64, kDepth = 64;
// Spreads the stores of a transposed operand over the banks, and keeps lines aligned to 16 bytes.
constexpr int kPadding = 4;

struct alignas(16) Staging {
  float left[kDepth][kTileRows + kPadding];
  float right[kDepth][kTileColumns + kPadding];
};

// A row-major matrix in global memory. Reading beyond its edges gives zeros.
struct Matrix {
  const void* data;
  Dtype dtype;
  int rows, columns;
};

// Returns matrix number `index` of an array of them, such as a token.
__device__ __forceinline__ Matrix matrix_at(const void* data, Dtype dtype, int64_t index, int rows, int columns) {
  return {element(data, dtype, index * rows * columns), dtype, rows, columns};
}

// Returns a term's D for one id.
template <typename Term>
__device__ __forceinline__ Matrix table_row(const Term& term, Dtype dtype, int64_t id) {
  return {element(term.d, dtype, id * term.row_stride), dtype, term.q, term.n};
}

__host__ __device__ inline int64_t tiles_of(int rows, int columns) {
  return int64_t{ceil_div(rows, kTileRows)} * ceil_div(columns, kTileColumns);
}

// Where a tile lies in a result of rows × columns.
struct Place {
  int rows, columns, first_row, first_column;

  __device__ Place(int rows, int columns, int tile)
      : rows(rows),
        columns(columns),
        first_row(tile / ceil_div(columns, kTileColumns) * kTileRows),
        first_column(tile % ceil_div(columns, kTileColumns) * kTileColumns) {}

  // A warp has 8×32 results, so a narrow or short tile leaves whole warps idle and the others undivided.
  __device__ static int warp_row() { return threadIdx.x / kWarp % 4 * 8; }
  __device__ static int warp_column() { return threadIdx.x / kWarp / 4 * 32; }
  __device__ static int thread_row() { return warp_row() + threadIdx.x % kWarp / 8 * 2; }
  __device__ static int thread_column() { return warp_column() + threadIdx.x % 8 * 4; }

  // This thread has two rows from `row`, and four columns from `column`.
  __device__ int row() const { return first_row + thread_row(); }
  __device__ int column() const { return first_column + thread_column(); }
  __device__ int valid(int i) const { return row() + i < rows ? columns - column() : 0; }
  __device__ int64_t offset(int i) const { return int64_t{row() + i} * columns + column(); }
};

// Which index of an operand, as it is stored, the product sums over.
enum class Over { kRows, kColumns };

// One operand's share of a step, on its way from global memory through registers to shared memory.
template <int kWidth, Over kOver>
class Operand {
 public:
  // Starts the loads of `kWidth` lines from `first`, at `kDepth` steps from `depth`.
  __device__ __forceinline__ void fetch(const Matrix& matrix, int first, int depth) {
    first_row_ = kOver == Over::kRows ? depth : first;
    first_column_ = kOver == Over::kRows ? first : depth;
#pragma unroll
    for (int i = 0; i < kPackets; ++i) packet_[i].load(matrix.data, matrix.dtype, offset(matrix, i), valid(matrix, i));
  }

  // Writes shared memory.
  __device__ __forceinline__ void stage(Dtype dtype, float (&shared)[kDepth][kWidth + kPadding]) const {
#pragma unroll
    for (int i = 0; i < kPackets; ++i) {
      float value[8];
      packet_[i].convert(dtype, value);
      if constexpr (kOver == Over::kRows) {
        float4* line = reinterpret_cast<float4*>(&shared[row(i)][column(i)]);
        line[0] = make_float4(value[0], value[1], value[2], value[3]);
        line[1] = make_float4(value[4], value[5], value[6], value[7]);
      } else {
#pragma unroll
        for (int e = 0; e < 8; ++e) shared[column(i) + e][row(i)] = value[e];
      }
    }
  }

 private:
  static constexpr int kPackets = kWidth * kDepth / 8 / kThreads;

  // When transposing, two lanes share a row: they read a whole 32-byte sector, and at most two stores meet in a bank.
  __device__ static int row(int i) {
    const int index = threadIdx.x + i * kThreads;
    return kOver == Over::kRows ? index / (kWidth / 8) : index / 2 % kWidth;
  }
  __device__ static int column(int i) {
    const int index = threadIdx.x + i * kThreads;
    return 8 * (kOver == Over::kRows ? index % (kWidth / 8) : index % 2 + index / (2 * kWidth) * 2);
  }
  __device__ int64_t offset(const Matrix& matrix, int i) const {
    return int64_t{first_row_ + row(i)} * matrix.columns + first_column_ + column(i);
  }
  __device__ int valid(const Matrix& matrix, int i) const {
    return first_row_ + row(i) < matrix.rows ? matrix.columns - first_column_ - column(i) : 0;
  }

  Packet<8> packet_[kPackets];
  int first_row_, first_column_;
};

template <Over kOver>
using Left = Operand<kTileRows, kOver>;
template <Over kOver>
using Right = Operand<kTileColumns, kOver>;

// This thread's results.
struct Tile {
  float value[2][4] = {};

  // Adds the product of what is staged. The sizes are what remains of the whole product, and may exceed the tile's.
  __device__ __forceinline__ void multiply(const Staging& shared, int rows, int columns, int depth) {
    if (Place::warp_row() >= rows || Place::warp_column() >= columns) return;
    const int row = Place::thread_row(), column = Place::thread_column(), steps = min(depth, kDepth);
#pragma unroll 4
    for (int k = 0; k < steps; ++k) {
      const float2 left = *reinterpret_cast<const float2*>(&shared.left[k][row]);
      const float4 right = *reinterpret_cast<const float4*>(&shared.right[k][column]);
      const float across[4] = {right.x, right.y, right.z, right.w};
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        value[0][j] += left.x * across[j];
        value[1][j] += left.y * across[j];
      }
    }
  }

  __device__ __forceinline__ void multiply(const Staging& shared, const Place& place, int depth) {
    multiply(shared, place.rows - place.first_row, place.columns - place.first_column, depth);
  }

  // Writes into the contiguous result that starts at element `first` of `data`.
  __device__ __forceinline__ void store(void* data, Dtype dtype, int64_t first, const Place& place) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) store_four(data, dtype, first + place.offset(i), place.valid(i), value[i]);
  }
};

// Adds scale · Lᵀ M R to the tile, or with Over::kColumns scale · L M Rᵀ. Those are all of a Kronecker term's products:
//
//     Y = Cᵀ X D        dD = Xᵀ C dY        dX = C dY Dᵀ        dC = X D dYᵀ
//
// The inner product never leaves the block.
template <Over kOver>
__device__ __forceinline__ void add_triple_product(Tile& tile, const Place& place, const Matrix& l, const Matrix& m,
                                                   const Matrix& r, float scale, Staging& shared) {
  for (int j = 0; j < m.columns; j += kDepth) {
    Right<kOver> right;
    right.fetch(r, place.first_column, j);
    Tile inner;
    for (int i = 0; i < m.rows; i += kDepth) {
      Left<kOver> left;
      Right<Over::kRows> middle;
      left.fetch(l, place.first_row, i);
      middle.fetch(m, j, i);
      __syncthreads();
      left.stage(l.dtype, shared.left);
      middle.stage(m.dtype, shared.right);
      __syncthreads();
      inner.multiply(shared, place.rows - place.first_row, m.columns - j, m.rows - i);
    }
    __syncthreads();
#pragma unroll
    for (int e = 0; e < 4; ++e) {
      *reinterpret_cast<float2*>(&shared.left[Place::thread_column() + e][Place::thread_row()]) =
          make_float2(scale * inner.value[0][e], scale * inner.value[1][e]);
    }
    right.stage(r.dtype, shared.right);
    __syncthreads();
    tile.multiply(shared, place, m.columns - j);
  }
}

}  // namespace m2a::cuda
