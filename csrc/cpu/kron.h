// A stack of K Kronecker terms of one shape. A token is a p×q matrix X, and its result is Y = Σ Cᵀ X D.
//
// The K terms lie side by side along the vector lanes, which the paper's 24 alone would fill by three quarters:
//
//   T [q, K·m] = Xᵀ [C₁ … C_K]            U [m, K·q] = dY [D₁ᵀ … D_Kᵀ]
//
// Both stay in the L1 cache, a token at a time. Each term's m and q are rounded up to whole words there.

template <class T>
struct KronStack {
  KronStack(const AdapterParams& params, std::vector<KronTerm> stacked, T* hidden, Scratch& scratch)
      : factor_dtype(params.factor_dtype), terms(std::move(stacked)), count(terms.size()), hidden(hidden) {
    p = terms[0].p, q = terms[0].q, m = terms[0].m, n = terms[0].n;
    if (narrow()) return;
    t_cols = count * round_up(m, kPerWord);
    u_cols = count * round_up(q, kPerWord);
    x_step = ahead_step(p * q * sizeof(T), q, t_cols, words(p));
    // A vector of room lets each term be written in whole vectors; the next term overwrites the excess.
    c_stride = padded(t_cols) + kLanes;
    c_down = scratch.zeros(words(p) * c_stride);
    for (int64_t k = 0; k < count; ++k) {
      with_factor<T>(factor_dtype, terms[k].c,
                     [&](auto* c) { copy_down(dense(c, p, m), c_down + k * round_up(m, kPerWord), c_stride); });
    }
  }

  bool narrow() const { return terms[0].narrow; }

  bool any_known(int64_t sample) const {
    for (const KronTerm& term : terms) {
      if (term.ids[sample] >= 0) return true;
    }
    return false;
  }

  // Calls body with the sample's row of term k's table, if its id is known.
  template <class Body>
  M2A_INLINE void with_row(int64_t k, int64_t sample, Body body) const {
    const int64_t id = terms[k].ids[sample];
    if (id < 0) return;
    with_factor<T>(factor_dtype, terms[k].d, [&](auto* d) { body(dense(d + id * terms[k].row_stride, q, n)); });
  }

  M2A_INLINE void first_product(const T* token, Word* spare, float* t, Ahead ahead) const {
    const Words x = view_down(dense(token, p, q), spare);
    multiply({{x.data, 1, x.stride}, {c_down, c_stride}, t, t_cols, q, t_cols, words(p), false}, ahead);
  }

  // Floats enough for any one of X, dY, T and U, in any arrangement.
  int64_t spare_size() const {
    return std::max({padded(p) * padded(q), m * padded(n), q * padded(t_cols), m * padded(u_cols)}) + kLanes;
  }

  Dtype factor_dtype;
  std::vector<KronTerm> terms;
  int64_t count, p, q, m, n;
  T* hidden;  // of a narrow stack: [tokens, m, q, K], or null
  // Of a wide one.
  int64_t t_cols = 0, u_cols = 0, c_stride = 0, x_step = 0;
  Word* c_down = nullptr;
};

template <class T>
class KronForward {
 public:
  KronForward(const KronStack<T>& stack, Scratch& scratch)
      : stack_(stack), row_size_(words(stack.q) * padded(stack.n)) {
    rows_ = scratch.floats(stack.count * row_size_);
    t_ = scratch.floats(stack.q * stack.t_cols);
    spare_ = scratch.floats(stack.spare_size());
    out_step_ = ahead_step(stack.m * stack.n * sizeof(T), stack.m, stack.n, stack.count * words(stack.q));
  }

  // x, y (the sums) and out (where they end up) point at the piece's first token.
  void run(const Piece& piece, const T* x, float* y, const T* out, bool accumulate) const {
    const KronStack<T>& s = stack_;
    const int64_t d_in = s.p * s.q, d_out = s.m * s.n;
    if (!s.any_known(piece.sample)) {
      if (!accumulate) std::memset(y, 0, piece.count * d_out * sizeof(float));
      return;
    }
    for (int64_t k = 0; k < s.count; ++k) {
      Word* row = rows_ + k * row_size_;
      if (s.terms[k].ids[piece.sample] < 0) std::fill_n(row, row_size_, 0.0f);
      s.with_row(k, piece.sample, [&](auto d) { copy_down(d, row, padded(s.n), s.terms[k].scale); });
    }
    for (int64_t i = 0; i < piece.count; ++i, x += d_in, y += d_out) {
      s.first_product(x, spare_, t_, ahead_of(x, d_in, s.x_step));
      const Words t = view_down(dense<float>(t_, s.q, s.t_cols), spare_);
      multiply({{t.data, 1, t.stride, round_up(s.m, kPerWord)},
                {rows_, padded(s.n), row_size_},
                y,
                s.n,
                s.m,
                s.n,
                words(s.q),
                accumulate,
                s.count},
               ahead_of(out, (i + 1) * d_out, out_step_));
    }
  }

 private:
  const KronStack<T>& stack_;
  int64_t row_size_, out_step_;
  float *rows_, *t_, *spare_;
};

// Where a stack's gradients are summed before they are written out.
template <class T>
struct KronSums {
  KronSums(const KronStack<T>& stack, const Blocks& blocks, Scratch& scratch)
      : dc_size(stack.m * stack.count * padded(stack.p)), dd_size(stack.q * stack.count * padded(stack.n)) {
    bool wants_dc = false, wants_dd = false;
    for (const KronTerm& term : stack.terms) wants_dc |= term.dc != nullptr, wants_dd |= term.dd != nullptr;
    if (wants_dc) dc = scratch.zeros(blocks.workers * dc_size);
    if (wants_dd) dd = scratch.floats(blocks.pieces.size() * dd_size);
  }

  // Summing dC by blocks keeps its rounding error from growing with the number of tokens.
  void add_block(float* block_dc, int worker) const {
    if (!block_dc) return;
    add(dc + worker * dc_size, block_dc, dc_size);
    std::fill_n(block_dc, dc_size, 0.0f);
  }

  int64_t dc_size, dd_size;
  float* dc = nullptr;  // for each worker, [m, K, p]
  float* dd = nullptr;  // for each piece, [q, K, n]
};

template <class T>
class KronBackward {
 public:
  KronBackward(const KronStack<T>& stack, const KronSums<T>& sums, int worker, Scratch& scratch)
      : stack_(stack), sums_(sums), worker_(worker), rows_stride_(padded(stack.u_cols) + kLanes) {
    const KronStack<T>& s = stack;
    c_stride_ = padded(words(s.m));
    c_along_ = scratch.floats(s.count * s.p * c_stride_);
    for (int64_t k = 0; k < s.count; ++k) {
      with_factor<T>(s.factor_dtype, s.terms[k].c,
                     [&](auto* c) { copy_along(dense(c, s.p, s.m), c_along_ + k * s.p * c_stride_, c_stride_); });
    }
    rows_ = scratch.floats(words(s.n) * rows_stride_);
    // T and U take turns in one buffer. It and the spares are read past a row's end, so they hold no stray denormals.
    middle_ = scratch.zeros(s.spare_size());
    left_spare_ = scratch.zeros(s.spare_size());
    right_spare_ = scratch.zeros(s.spare_size());
    block_dc_ = sums.dc ? scratch.zeros(sums.dc_size) : nullptr;
    dy_step_ = ahead_step(s.m * s.n * sizeof(T), s.m, s.u_cols, words(s.n));
    x_step_ = ahead_step(s.p * s.q * sizeof(T), s.p, s.q, s.count * words(s.m));
    out_step_ = ahead_step(s.p * s.q * sizeof(T), s.m * s.count, s.p, words(s.q));
  }

  // x, dy, dx (the sums) and out (where they end up) point at the piece's first token. The last two may be null.
  void run(const Piece& piece, int64_t index, const T* x, const T* dy, float* dx, const T* out, bool accumulate) const {
    const KronStack<T>& s = stack_;
    const int64_t q_words = words(s.q), m_words = words(s.m), d_in = s.p * s.q, d_out = s.m * s.n;
    if (!s.any_known(piece.sample)) {
      if (dx && !accumulate) std::memset(dx, 0, piece.count * d_in * sizeof(float));
      return;
    }
    if (dx || block_dc_) gather_transposed(piece.sample);

    for (int64_t i = 0; i < piece.count; ++i, x += d_in, dy += d_out) {
      if (dx || block_dc_) {  // U = dY Dᵀ
        const Words left = view_along(dense(dy, s.m, s.n), left_spare_);
        multiply(
            {{left.data, left.stride, 1}, {rows_, rows_stride_}, middle_, s.u_cols, s.m, s.u_cols, words(s.n), false},
            ahead_of(dy, d_out, dy_step_));
      }
      if (dx) {  // dX += C U
        const Words u = view_down(dense<float>(middle_, s.m, s.u_cols), right_spare_);
        multiply({{c_along_, c_stride_, 1, s.p * c_stride_},
                  {u.data, u.stride, q_words * kPerWord},
                  dx + i * d_in,
                  s.q,
                  s.p,
                  s.q,
                  m_words,
                  accumulate,
                  s.count},
                 ahead_of(x, d_in, x_step_));
      }
      if (block_dc_) {  // dCᵀ += U Xᵀ
        const Words u = view_along(dense<float>(middle_, 1, s.m * s.u_cols), left_spare_);
        copy_transposed(dense(x, s.p, s.q), right_spare_, padded(s.p));
        multiply({{u.data, q_words, 1},
                  {right_spare_, padded(s.p)},
                  block_dc_,
                  padded(s.p),
                  s.m * s.count,
                  padded(s.p),
                  q_words,
                  true},
                 out ? ahead_of(out, (i + 1) * d_in, out_step_) : ahead_of(x, d_in, out_step_));
      }
      if (sums_.dd) {  // dD += T dY
        s.first_product(x, left_spare_, middle_, {});
        const Words t = view_along(dense<float>(middle_, 1, s.q * s.t_cols), left_spare_);
        const Words right = view_down(dense(dy, s.m, s.n), right_spare_, s.n % kLanes == 0);
        multiply({{t.data, m_words, 1},
                  {right.data, right.stride},
                  sums_.dd + index * sums_.dd_size,
                  padded(s.n),
                  s.q * s.count,
                  padded(s.n),
                  m_words,
                  i > 0});
      }
    }
  }

  void end_block() const { sums_.add_block(block_dc_, worker_); }

 private:
  void gather_transposed(int64_t sample) const {
    const KronStack<T>& s = stack_;
    for (int64_t k = 0; k < s.count; ++k) {
      Word* row = rows_ + k * round_up(s.q, kPerWord);
      for (int64_t j = 0; j < words(s.n) && s.terms[k].ids[sample] < 0; ++j) {
        std::fill_n(row + j * rows_stride_, padded(s.q), 0.0f);
      }
      s.with_row(k, sample, [&](auto d) { copy_transposed(d, row, rows_stride_, s.terms[k].scale); });
    }
  }

  const KronStack<T>& stack_;
  const KronSums<T>& sums_;
  int worker_;
  int64_t rows_stride_, c_stride_, dy_step_, x_step_, out_step_;
  float *c_along_, *rows_, *middle_, *left_spare_, *right_spare_, *block_dc_;
};

// Writes this worker's share of term k's gradients: dC, and some of the table's rows, each summed in token order.
template <class T>
void write_kron_grads(const KronStack<T>& s, const KronSums<T>& sums, int64_t k, const Blocks& blocks, int worker) {
  const KronTerm& term = s.terms[k];
  Scratch scratch;
  if (term.dc && k % blocks.workers == worker) {
    float* total = scratch.zeros(s.p * s.m);
    for (int other = 0; other < blocks.workers; ++other) {
      for (int64_t j = 0; j < s.m; ++j) {
        const float* part = sums.dc + other * sums.dc_size + (j * s.count + k) * padded(s.p);
        for (int64_t i = 0; i < s.p; ++i) total[i * s.m + j] += part[i];
      }
    }
    with_factor<T>(s.factor_dtype, term.dc, [&](auto* dc) { convert(dc, total, s.p * s.m); });
  }
  if (!term.dd) return;

  const int64_t size = s.q * s.n;
  const IdGroups groups(blocks, term.ids);
  float* total = scratch.floats(size);
  with_factor<T>(s.factor_dtype, term.dd, [&](auto* dd) {
    groups.zero_unused(dd, term.rows, size * sizeof(*dd), worker);
    for (size_t i = worker; i < groups.groups.size(); i += blocks.workers) {
      const IdGroups::Group& group = groups.groups[i];
      std::fill_n(total, size, 0.0f);
      for (int64_t index = group.first; index < group.end; ++index) {
        const float* part = sums.dd + groups.order[index] * sums.dd_size + k * padded(s.n);
        for (int64_t j = 0; j < s.q; ++j) add(total + j * s.n, part + j * s.count * padded(s.n), s.n);
      }
      convert(dd + group.id * size, total, size, term.scale);
    }
  });
}
