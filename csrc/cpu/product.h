// What a product is, whether it runs on vectors (multiply.h) or on AMX tiles (tiles.h).

constexpr bool kTiles = M2A_TILES;

// A panel is the columns of one tile. Tiles fill the registers: 24 sums of 32 with AVX-512, 12 of 16 with AVX2, and
// four of AMX's eight.
constexpr int kPanelVectors = kTiles ? 2 : kLanes == 16 ? 4 : kLanes == 8 ? 3 : 2;
constexpr int kPanel = kPanelVectors * kLanes;
constexpr int tile_rows(int vectors) {
  if (kTiles) return 32;
  if (kLanes == 16) return vectors == 4 ? 6 : 8;
  return vectors == 1 ? 8 : vectors == 2 && kLanes == 8 ? 6 : 4;
}

struct Words {
  const Word* data;
  int64_t stride;
};

// The operand that is broadcast a word at a time, so either stride may be the one that is 1.
struct Left {
  const Word* data;
  int64_t row, step;  // words between rows, and between terms of the sum
  int64_t group = 0;
};

// The operand that is read in whole vectors: its rows must be readable up to a multiple of kLanes.
struct Right {
  const Word* data;
  int64_t step;
  int64_t group = 0;
  int64_t panel = kPanel;  // words between panels; the default is a plain row-major matrix
};

// Memory that a later step will need, which a product fetches into the L2 cache a little at a time as it goes. The
// hardware's prefetcher only runs ahead of loads, so it rests while a product works on what is already in the cache.
struct Ahead {
  uintptr_t address = 0;
  int64_t step = 0;  // bytes for each word of each tile's sum
};

// out[i, j] (+)= Σ over groups and `depth` words of left[i, ·] · right[·, j]
struct Product {
  Left left;
  Right right;
  float* out;
  int64_t out_stride;
  int64_t rows, cols, depth;
  bool accumulate;
  int64_t groups = 1;
};

// The step that spreads `bytes` over a product of these sizes.
inline int64_t ahead_step(int64_t bytes, int64_t rows, int64_t cols, int64_t depth) {
  const int vectors = std::min<int64_t>(kPanelVectors, ceil_div(cols, kLanes));
  const int64_t steps = ceil_div(rows, tile_rows(vectors)) * ceil_div(cols, kPanel) * depth;
  return std::min<int64_t>(kTiles ? 256 : 64, ceil_div(bytes, steps));
}

// The address need not be valid: a prefetch never faults.
template <class T>
M2A_INLINE Ahead ahead_of(const T* data, int64_t elements, int64_t step) {
  return {reinterpret_cast<uintptr_t>(data) + elements * sizeof(T), step};
}

// Memory to fetch during a product whose sizes the caller does not know.
struct Span {
  Span() = default;
  template <class T>
  Span(const T* data, int64_t first, int64_t count)
      : address(ahead_of(data, first, 0).address), bytes(data ? count * sizeof(T) : 0) {}

  // Share number `index` of `count`, spread over the product.
  Ahead during(const Product& product, int64_t index = 0, int64_t count = 1) const {
    if (!bytes) return {};
    return {address + bytes * index / count, ahead_step(bytes / count, product.rows, product.cols, product.depth)};
  }

  uintptr_t address = 0;
  int64_t bytes = 0;
};

// Rows of memory to fetch into the L2 cache, some cache lines at each step of a product.
class Fetch {
 public:
  Fetch() = default;
  Fetch(uintptr_t address, int64_t rows, int64_t row_bytes, int64_t stride, int64_t steps)
      : at_(address), end_(address + row_bytes), row_bytes_(row_bytes), stride_(stride) {
    lines_ = rows * ceil_div(row_bytes, 64);
    each_ = ceil_div(lines_, steps);
  }

  M2A_INLINE void step() {
    for (int64_t count = std::min(each_, lines_); count > 0; --count, --lines_) {
      __builtin_prefetch(reinterpret_cast<const void*>(at_), 0, 2);
      if ((at_ += 64) >= end_) at_ = (end_ += stride_) - row_bytes_;
    }
  }

 private:
  uintptr_t at_ = 0, end_ = 0;
  int64_t row_bytes_ = 0, stride_ = 0, lines_ = 0, each_ = 0;
};

// Stops the compiler from working out all of a tile's addresses ahead of the loop, and spilling them.
template <class T>
M2A_INLINE T* opaque(T* pointer) {
  asm volatile("" : "+r"(pointer));
  return pointer;
}
