// A projection in bf16 whose terms are all thin, where another pass over y or dx would cost more than the terms.
//
//   y = [x h] · [W B]ᵀ        dx = [dy g] · [W; A]
//
// A first pass computes h, or g and the factors' gradients. The projection's own product then takes each term as a
// little more depth. Tiles multiply zeros for nothing, so a stack of narrow Kronecker terms is written out as a LoRA of
// rank m·q·K, with A = kron(C, I)ᵀ and Bᵀ = kron(I, D[id]). Its h and g are [tokens, m, q, K], as in narrow.h.
// Vectors pay for zeros, and take only shared LoRAs this way.

// Each sample's own factor is laid out anew, which shorter samples than this do not pay for.
constexpr int64_t kLeastSampleTokens = 16;

struct WrittenOut {
  WrittenOut(const AdapterParams& params, KronStack<Bfloat16> stacked, Scratch& scratch)
      : stack(std::move(stacked)),
        rank(stack.m * stack.q * stack.count),
        a(scratch.zeros(rank * params.d_in)),
        thin(stack.hidden && !params.dy ? stack.hidden
                                        : reinterpret_cast<Bfloat16*>(scratch.floats(params.tokens * rank))) {
    for (int64_t k = 0; k < stack.count; ++k) {
      with_factor<Bfloat16>(stack.factor_dtype, stack.terms[k].c, [&](auto* c) {
        auto* to = static_cast<std::decay_t<decltype(*c)>*>(a);
        each_place_of_c(k, [&](int64_t i, int64_t j, int64_t place) { to[place] = c[i * stack.m + j]; });
      });
    }
  }

  // Calls body(i, j, place) for each place in A that holds C[i, j] of term k.
  template <class Body>
  M2A_INLINE void each_place_of_c(int64_t k, Body body) const {
    const int64_t p = stack.p, q = stack.q;
    for (int64_t j = 0; j < stack.m; ++j) {
      for (int64_t l = 0; l < q; ++l) {
        const int64_t first = ((j * q + l) * stack.count + k) * p * q + l;
        for (int64_t i = 0; i < p; ++i) body(i, j, first + i * q);
      }
    }
  }

  // Columns `col` to `col + cols` of a sample's Bᵀ, scaled.
  __attribute__((noinline)) Matrix<Bfloat16> b_of(int64_t sample, int64_t col, int64_t cols, Scratch& scratch) const {
    const int64_t n = stack.n;
    Bfloat16* b = reinterpret_cast<Bfloat16*>(scratch.zeros(words(rank * cols)));
    for (int64_t k = 0; k < stack.count; ++k) {
      stack.with_row(k, sample, [&](auto d) {
        for (int64_t j = col / n; j * n < col + cols; ++j) {
          const int64_t first = std::max(col, j * n), count = std::min(col + cols, (j + 1) * n) - first;
          for (int64_t l = 0; l < stack.q; ++l) {
            Bfloat16* row = b + ((j * stack.q + l) * stack.count + k) * cols;
            convert(row + first - col, d.row(l) + first - j * n, count, stack.terms[k].scale);
          }
        }
      });
    }
    return dense<Bfloat16>(b, rank, cols);
  }

  KronStack<Bfloat16> stack;
  int64_t rank;
  void* a;         // [rank, d_in], in the factors' dtype
  Bfloat16* thin;  // h going forward, and g going backward
};

// Leaves the g of one piece, and its part of dD unless `dd` is null.
inline void piece_backward(const AdapterParams& params, const WrittenOut& term, const Piece& piece, float* dd,
                           Word* panel) {
  const KronStack<Bfloat16>& s = term.stack;
  const int64_t rank = term.rank, d_out = params.d_out, block_rows = s.q * s.count;
  const Matrix<Bfloat16> dy = dense(static_cast<const Bfloat16*>(params.dy) + piece.start * d_out, piece.count, d_out);
  Scratch scratch;
  float* thin = scratch.floats(piece.count * padded(rank));
  if (dd) {
    float* db = scratch.floats(rank * d_out);
    const Words h = view_down(dense<Bfloat16>(s.hidden + piece.start * rank, piece.count, rank), thin);
    sum_da(dy, h, rank, panel, db, false, {});
    std::fill_n(dd, block_rows * padded(s.n), 0.0f);
    for (int64_t row = 0; row < rank; ++row) {
      add(dd + row % block_rows * padded(s.n), db + row * d_out + row / block_rows * s.n, s.n);
    }
  }
  const Panels b(scratch, d_out, rank);
  b.fill(term.b_of(piece.sample, 0, d_out, scratch), true);
  const Words left = view_along(dy, scratch.floats(piece.count * padded(d_out)));
  multiply({{left.data, left.stride, 1}, b.right(), thin, padded(rank), piece.count, rank, words(d_out), false});
  for (int64_t i = 0; i < piece.count; ++i)
    convert(term.thin + (piece.start + i) * rank, thin + i * padded(rank), rank);
}

// Leaves the stack's g, and writes its gradients. dC and dD are the parts of dA and dB where the factors lie.
inline void stack_backward(const AdapterParams& params, const WrittenOut& term, const Blocks& blocks) {
  const KronStack<Bfloat16>& s = term.stack;
  const int64_t rank = term.rank, d_in = params.d_in;
  const Bfloat16* x = static_cast<const Bfloat16*>(params.x);
  Scratch shared;
  const KronSums<Bfloat16> sums(s, blocks, shared);
  run_workers(blocks.workers, [&](int worker) {
    Scratch scratch;
    const TileScope tiles;
    Word *panel = scratch.floats(blocks.size * kSumCols), *spare = scratch.floats(blocks.size * padded(rank));
    float* da = scratch.floats(rank * d_in);
    bool started = false;
    for (int64_t block = worker; block < blocks.count; block += blocks.workers) {
      int64_t known = 0;  // tokens in a row, which take one product for dA
      for (int64_t index = blocks.first_piece[block], end = blocks.first_piece[block + 1]; index < end; ++index) {
        const Piece& piece = blocks.pieces[index];
        if (!s.any_known(piece.sample)) continue;
        piece_backward(params, term, piece, sums.dd ? sums.dd + index * sums.dd_size : nullptr, panel);
        known += piece.count;
        if (!sums.dc || (index + 1 < end && s.any_known(blocks.pieces[index + 1].sample))) continue;
        const int64_t first = piece.start + piece.count - known;
        const Words g = view_down(dense<Bfloat16>(term.thin + first * rank, known, rank), spare);
        sum_da(dense(x + first * d_in, known, d_in), g, rank, panel, da, std::exchange(started, true), {});
        known = 0;
      }
    }
    for (int64_t k = 0; k < s.count && started; ++k) {
      float* dc = sums.dc + worker * sums.dc_size + k * padded(s.p);
      const int64_t stride = s.count * padded(s.p);
      term.each_place_of_c(k, [&](int64_t i, int64_t j, int64_t place) { dc[j * stride + i] += da[place]; });
    }
  });
  run_workers(blocks.workers, [&](int worker) {
    for (int64_t k = 0; k < s.count; ++k) write_kron_grads(s, sums, k, blocks, worker);
  });
}

template <class Key>
std::vector<int64_t> keys_of(const Blocks& blocks, Key of_sample) {
  std::vector<int64_t> keys(blocks.tokens);
  for (const Piece& piece : blocks.pieces) std::fill_n(keys.data() + piece.start, piece.count, of_sample(piece.sample));
  return keys;
}

// `params` and the term's factors outlive the result.
inline Extension extension_of(const AdapterParams& params, const LoraTerm& term, const Blocks& blocks) {
  const bool forward = !params.dy;
  const LoraFactor factor = forward ? term.b : term.a;
  const int64_t rank = term.rank;
  const auto key = [&](int64_t sample) {
    const int64_t id = term.gate && term.gate[sample] == 0 ? -1 : term.ids ? term.ids[sample] : 0;
    return factor.is_table ? id : std::min<int64_t>(id, 0);
  };
  const auto fill = [=, &params](const Panels& to, int64_t id, int64_t col, int64_t cols) {
    with_factor<Bfloat16>(params.factor_dtype, factor.data, [&](auto* data) {
      data += id * factor.row_stride;
      to.fill(forward ? dense(data + col * rank, cols, rank) : dense(data, rank, params.d_in).part(0, rank, col, cols),
              forward);
    });
  };
  return {dense(static_cast<const Bfloat16*>(forward ? term.hidden : term.g), params.tokens, rank),
          keys_of(blocks, key), fill};
}

inline Extension extension_of(const AdapterParams& params, const WrittenOut& term, const Blocks& blocks) {
  const auto key = [&](int64_t sample) { return !term.stack.any_known(sample) ? -1 : params.dy ? 0 : sample; };
  const auto fill = [&params, &term](const Panels& to, int64_t sample, int64_t col, int64_t cols) {
    Scratch scratch;
    if (!params.dy) return to.fill(term.b_of(sample, col, cols, scratch), false);
    with_factor<Bfloat16>(params.factor_dtype, static_cast<const void*>(term.a), [&](auto* a) {
      to.fill(dense(a, term.rank, params.d_in).part(0, term.rank, col, cols), false);
    });
  };
  return {dense<Bfloat16>(term.thin, params.tokens, term.rank), keys_of(blocks, key), fill};
}

inline bool can_extend(const AdapterParams& params) {
  bool by_sample = !params.kron.empty();
  for (const KronTerm& term : params.kron) {
    if (!term.narrow) return false;
  }
  for (const LoraTerm& term : params.lora) {
    if (params.dy && term.drop_threshold) return false;  // The mask comes after the product.
    by_sample |= term.ids || term.gate;
  }
  if (by_sample) return kTiles && params.tokens >= kLeastSampleTokens * params.samples;
  return params.tokens > 1 && !params.lora.empty();
}

inline bool extended(const GemmParams& product, const AdapterParams& params) {
  if (!can_extend(params)) return false;
  const Blocks blocks(params, tile_rows(1));
  Scratch scratch;
  std::vector<WrittenOut> stacks;
  Bfloat16* hidden = static_cast<Bfloat16*>(params.kron_hidden);
  for (std::vector<KronTerm>& terms : stack_terms(params.kron)) {
    stacks.push_back(WrittenOut(params, KronStack<Bfloat16>(params, std::move(terms), hidden, scratch), scratch));
    if (hidden) hidden += params.tokens * stacks.back().rank;
  }

  AdapterParams first = params;
  first.addend = first.out = nullptr;
  first.kron.clear();
  std::vector<Extension> extensions;
  for (LoraTerm& term : first.lora) {
    void*& thin = params.dy ? term.g : term.hidden;
    if (!thin) thin = scratch.floats(params.tokens * term.rank);
    extensions.push_back(extension_of(params, term, blocks));
  }
  for (const WrittenOut& term : stacks) extensions.push_back(extension_of(params, term, blocks));

  if (params.dy) {
    if (!first.lora.empty()) backward<Bfloat16>(first);
    for (const WrittenOut& term : stacks) stack_backward(params, term, blocks);
  } else {
    for (const WrittenOut& term : stacks) {
      LoraTerm& shrinking = first.lora.emplace_back();
      shrinking.a.data = term.a, shrinking.hidden = term.thin, shrinking.rank = term.rank, shrinking.scale = 1;
    }
    forward<Bfloat16>(first);
  }
  multiply_strips<Bfloat16>(product, extensions);
  return true;
}
