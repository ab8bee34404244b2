// The product of multiply.h on AMX. A tile is 16 rows of 16 words, and one instruction adds the product of two.
//
// Tiles 0 to 3 hold 32×32 sums, 4 and 5 the left operand, and 6 and 7 the right. All are always whole, since a change
// of shape costs as much as a dozen products: operands with ragged edges are copied. The instructions are written as
// assembly because GCC's intrinsics do not tell the compiler that they read memory.

// A thread may multiply while it has one of these. They do not nest. PyTorch's own products reshape the tiles.
class TileScope {
 public:
  TileScope() {
    struct Shapes {
      uint8_t palette, reserved[15];
      uint16_t row_bytes[16];
      uint8_t rows[16];
    };
    static constexpr Shapes shapes = {1, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    asm volatile("ldtilecfg %0" ::"m"(shapes));
  }
  ~TileScope() { asm volatile("tilerelease"); }
  TileScope(const TileScope&) = delete;
  TileScope& operator=(const TileScope&) = delete;
};

template <int kTile>
M2A_INLINE void load_tile(const float* from, int64_t stride) {
  asm volatile("tileloadd (%0,%1,4), %%tmm%c2" ::"r"(from), "r"(stride), "i"(kTile) : "memory");
}

// For data that should not push the other operand out of the L1 cache.
template <int kTile>
M2A_INLINE void stream_tile(const float* from, int64_t stride) {
  asm volatile("tileloaddt1 (%0,%1,4), %%tmm%c2" ::"r"(from), "r"(stride), "i"(kTile) : "memory");
}

template <int kTile>
M2A_INLINE void store_tile(float* to, int64_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,4)" ::"r"(to), "r"(stride), "i"(kTile) : "memory");
}

template <int kTile>
M2A_INLINE void zero_tile() {
  asm volatile("tilezero %%tmm%c0" ::"i"(kTile));
}

template <int kSum, int kLeft, int kRight>
M2A_INLINE void multiply_tiles() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSum), "i"(kLeft), "i"(kRight));
}

// The tiles that hold up to 32×32 sums. Those that would be empty are left out.
struct TileSums {
  int64_t rows, cols;

  M2A_INLINE void clear() const { zero_tile<0>(), zero_tile<1>(), zero_tile<2>(), zero_tile<3>(); }

  // This and `store` touch whole tiles.
  M2A_INLINE void load(const float* from, int64_t stride) const {
    load_tile<0>(from, stride);
    if (cols > kLanes) load_tile<1>(from + kLanes, stride);
    if (rows > kLanes) load_tile<2>(from + kLanes * stride, stride);
    if (rows > kLanes && cols > kLanes) load_tile<3>(from + kLanes * stride + kLanes, stride);
  }

  M2A_INLINE void store(float* to, int64_t stride) const {
    store_tile<0>(to, stride);
    if (cols > kLanes) store_tile<1>(to + kLanes, stride);
    if (rows > kLanes) store_tile<2>(to + kLanes * stride, stride);
    if (rows > kLanes && cols > kLanes) store_tile<3>(to + kLanes * stride + kLanes, stride);
  }

  // Adds left · right, which are readable in whole tiles and have zeros past `depth`. Calls `between` at each step.
  template <bool kStreams = false, class Between>
  M2A_INLINE void add(Words left, Words right, int64_t depth, Between between) const {
    const bool tall = rows > kLanes, wide = cols > kLanes;
    for (; depth > 0; depth -= kLanes, left.data += kLanes, right.data += kLanes * right.stride) {
      load_tile<4>(left.data, left.stride);
      kStreams ? stream_tile<6>(right.data, right.stride) : load_tile<6>(right.data, right.stride);
      multiply_tiles<0, 4, 6>();
      if (wide) {
        kStreams ? stream_tile<7>(right.data + kLanes, right.stride) : load_tile<7>(right.data + kLanes, right.stride);
        multiply_tiles<1, 4, 7>();
      }
      if (tall) {
        load_tile<5>(left.data + kLanes * left.stride, left.stride);
        multiply_tiles<2, 5, 6>();
        if (wide) multiply_tiles<3, 5, 7>();
      }
      between();
    }
  }
};

// Copies a left operand to `to` as [rows, padded(groups · depth)], filled up with zeros, and returns `to`.
__attribute__((noinline)) inline Word* lay_out(Left left, int64_t rows, int64_t depth, int64_t groups, Word* to) {
  const int64_t stride = padded(groups * depth);
  for (int64_t row = 0; row < rows; ++row) store_whole(to + (row + 1) * stride - kLanes, Vec{});
  for (int64_t group = 0; group < groups; ++group, left.data += left.group) {
    for (int64_t at = 0; at < depth; at += kLanes) {
      Word* place = to + group * depth + at;
      for (int64_t row = 0; row < rows && left.step == 1; ++row) {
        store(place + row * stride, load(left.data + row * left.row + at, depth - at), depth - at);
      }
      for (int64_t row = 0; row < rows && left.step != 1; row += kLanes) {
        Vec square[kLanes];
        M2A_UNROLL for (int i = 0; i < kLanes; ++i) {
          square[i] = at + i < depth ? load(left.data + (at + i) * left.step + row, rows - row) : Vec{};
        }
        transpose(square);
        M2A_UNROLL for (int i = 0; i < kLanes; ++i) {
          if (row + i < rows) store(place + (row + i) * stride, square[i], depth - at);
        }
      }
    }
  }
  return to;
}

// The same for a right operand, which becomes panels of [padded(groups · depth), kPanel].
inline Right lay_out(Right right, int64_t cols, int64_t depth, int64_t groups, Word* to) {
  const int64_t size = padded(groups * depth) * kPanel;
  for (int64_t col = 0; col < cols; col += kLanes) {
    const Word* from = right.data + col / kPanel * right.panel + col % kPanel;
    Word *place = to + col / kPanel * size + col % kPanel, *end = place + size;
    for (int64_t group = 0; group < groups; ++group, from += right.group) {
      for (int64_t i = 0; i < depth; ++i, place += kPanel) store_whole(place, read_whole<Vec>(from + i * right.step));
    }
    for (; place < end; place += kPanel) store_whole(place, Vec{});
  }
  return {to, kPanel, 0, size};
}

__attribute__((noinline)) inline void multiply(const Product& product, Ahead ahead = {}) {
  const int64_t depth = padded(product.groups * product.depth), out_stride = product.out_stride;
  const bool whole = depth == product.depth;
  Scratch scratch;
  Right right = product.right;
  if (!whole || product.groups > 1) {
    Word* copy = scratch.floats(depth * round_up(product.cols, kPanel));
    right = lay_out(right, product.cols, product.depth, product.groups, copy);
  }
  const int64_t steps = ceil_div(product.rows, kPanel) * ceil_div(product.cols, kPanel) * depth / kLanes;
  Fetch fetch;
  if (ahead.step) fetch = Fetch(ahead.address, 1, ahead.step * steps * kLanes * product.depth / depth, 0, steps);
  Word* spare = nullptr;
  alignas(64) float edge[kPanel * kPanel];

  for (int64_t row = 0; row < product.rows; row += kPanel) {
    const int64_t rows = std::min<int64_t>(kPanel, product.rows - row);
    Left from = product.left;
    from.data += row * from.row;
    Words left{from.data, from.row};
    if (!whole || product.groups > 1 || from.step != 1 || rows % kLanes) {
      if (!spare) spare = scratch.floats(kPanel * depth);
      left = {lay_out(from, rows, product.depth, product.groups, spare), depth};
    }
    for (int64_t col = 0; col < product.cols; col += kPanel) {
      const TileSums sums{rows, std::min<int64_t>(kPanel, product.cols - col)};
      const bool ragged = rows % kLanes || sums.cols % kLanes;
      float* out = product.out + row * out_stride + col;
      product.accumulate && !ragged ? sums.load(out, out_stride) : sums.clear();
      sums.add(left, {right.data + col / kPanel * right.panel, right.step}, depth,
               [&]() __attribute__((always_inline)) { fetch.step(); });
      ragged ? sums.store(edge, kPanel) : sums.store(out, out_stride);
      for (int64_t j = 0; j < sums.cols && ragged; j += kLanes) {
        for (int64_t i = 0; i < rows; ++i) {
          float* to = out + i * out_stride + j;
          const Vec sum = read_whole<Vec>(edge + i * kPanel + j);
          store(to, product.accumulate ? sum + load(to, sums.cols - j) : sum, sums.cols - j);
        }
      }
    }
  }
}

// The machine's peak, as benchmarks measure it: products of tiles with no memory traffic.
inline double spin(int64_t steps) {
  constexpr int64_t kProducts = kPanel * kPanel * kLanes * kPerWord;
  const int workers = workers_for(steps * kPanel * kPanel);
  run_workers(workers, [steps](int) {
    const TileScope tiles;
    for (int64_t step = 0; step < steps; ++step) {
      multiply_tiles<0, 4, 6>(), multiply_tiles<1, 4, 7>(), multiply_tiles<2, 5, 6>(), multiply_tiles<3, 5, 7>();
    }
  });
  return 2.0 * kProducts * steps * workers;
}
