// The register-blocked product that every kernel is made of.

// Vectors need no setting up.
struct [[maybe_unused]] TileScope {};

template <int kRows, int kVectors>
M2A_INLINE void multiply_tile(const Product& product, const Word* left, const Word* right, float* out, int64_t cols,
                              Ahead& ahead) {
  Vec sums[kRows][kVectors];
  M2A_UNROLL for (int i = 0; i < kRows; ++i) {
    M2A_UNROLL for (int j = 0; j < kVectors; ++j) sums[i][j] = Vec{};
  }
  const int64_t left_row = product.left.row, left_step = product.left.step, right_step = product.right.step;
  // Loops that run at least once let the compiler keep the sums in registers from start to end.
  int64_t groups = product.groups;
  do {
    const Word* a = left;
    const Word* b = right;
    int64_t remaining = product.depth;
    do {
      Vec row[kVectors];
      M2A_UNROLL for (int j = 0; j < kVectors; ++j) row[j] = read_whole<Vec>(b + j * kLanes);
      M2A_UNROLL for (int i = 0; i < kRows; ++i) {
        const Vec word = broadcast(a + i * left_row);
        M2A_UNROLL for (int j = 0; j < kVectors; ++j) sums[i][j] = multiply_add(word, row[j], sums[i][j]);
      }
      __builtin_prefetch(reinterpret_cast<const void*>(ahead.address), 0, 2);
      ahead.address += ahead.step;
      a += left_step;
      b += right_step;
    } while (--remaining);
    left += product.left.group;
    right += product.right.group;
  } while (--groups);

  const int64_t out_stride = product.out_stride, tail = cols - (kVectors - 1) * kLanes;
  if (product.accumulate) {
    const float* old = out;
    M2A_UNROLL for (int i = 0; i < kRows; ++i, old += out_stride) {
      old = opaque(old);
      M2A_UNROLL for (int j = 0; j + 1 < kVectors; ++j) sums[i][j] += read_whole<Vec>(old + j * kLanes);
      sums[i][kVectors - 1] += load(old + (kVectors - 1) * kLanes, tail);
    }
  }
  M2A_UNROLL for (int i = 0; i < kRows; ++i, out += out_stride) {
    out = opaque(out);
    M2A_UNROLL for (int j = 0; j + 1 < kVectors; ++j) store_whole(out + j * kLanes, sums[i][j]);
    store(out + (kVectors - 1) * kLanes, sums[i][kVectors - 1], tail);
  }
}

template <int kVectors, int kRows = tile_rows(kVectors), class Between>
__attribute__((noinline)) uintptr_t multiply_panel(const Product& product, int64_t row, const Word* right, float* out,
                                                   int64_t cols, Ahead ahead, Between between) {
  for (; row + kRows <= product.rows; row += kRows) {
    between();
    multiply_tile<kRows, kVectors>(product, product.left.data + row * product.left.row, right,
                                   out + row * product.out_stride, cols, ahead);
  }
  if constexpr (kRows > 1) {
    constexpr int kFewer = kRows > 4 ? 4 : kRows / 2;
    if (row < product.rows) return multiply_panel<kVectors, kFewer>(product, row, right, out, cols, ahead, between);
  }
  return ahead.address;
}

// Calls `between` before each tile, and returns how far the fetching came.
template <class Between>
uintptr_t multiply(const Product& product, Ahead ahead, Between between) {
  if (!ahead.step) ahead.address = reinterpret_cast<uintptr_t>(&product);
  const Word* right = product.right.data;
  for (int64_t col = 0; col < product.cols; col += kPanel, right += product.right.panel) {
    const int64_t cols = std::min<int64_t>(kPanel, product.cols - col);
    float* out = product.out + col;
    if (cols <= kLanes) {
      ahead.address = multiply_panel<1>(product, 0, right, out, cols, ahead, between);
    } else if (cols <= 2 * kLanes) {
      ahead.address = multiply_panel<2>(product, 0, right, out, cols, ahead, between);
    } else if (cols <= 3 * kLanes) {
      ahead.address = multiply_panel<std::min(3, kPanelVectors)>(product, 0, right, out, cols, ahead, between);
    } else {
      ahead.address = multiply_panel<kPanelVectors>(product, 0, right, out, cols, ahead, between);
    }
  }
  return ahead.address;
}

inline void multiply(const Product& product, Ahead ahead = {}) {
  multiply(product, ahead, [] {});
}

// The machine's peak, as benchmarks measure it: one tile's multiply-adds with no memory traffic.
inline double spin(int64_t steps) {
  constexpr int kSums = kLanes == 16 ? 24 : 12;
  const int workers = workers_for(steps * kSums * kLanes);
  run_workers(workers, [steps](int worker) {
    volatile float unknown = worker;
    const Vec factor = Vec{} + unknown;
    Vec sums[kSums];
    M2A_UNROLL for (int i = 0; i < kSums; ++i) sums[i] = Vec{} + unknown;
    for (int64_t step = 0; step < steps; ++step) {
      M2A_UNROLL for (int i = 0; i < kSums; ++i) sums[i] = multiply_add(sums[i], factor, sums[i]);
    }
    M2A_UNROLL for (int i = 0; i < kSums; ++i) unknown = sums[i][0];
  });
  return 2.0 * kPerWord * kLanes * kSums * steps * workers;
}
