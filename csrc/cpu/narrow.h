// A stack of K narrow Kronecker terms of one shape, as thin products.
//
// m and q are too small to fill a vector, so the lanes lie along p and n. A few tokens t go together, each with X
// transposed, and the first products are sums along the rows:
//
//   T [t·q, m·K] = Xᵀ [t·q, p] · C      Y   [t·m, n] += H · D      dD  [q·K, n] += Hᵀ · dY
//   U [t·m, q·K] = dY [t·m, n] · Dᵀ     dXᵀ [t·q, p]  = G · Cᵀ     dCᵀ [m·K, p] += Gᵀ · Xᵀ
//
// H [t·m, q·K] is T regrouped, and is kept for the backward pass. G [t·q, m·K] is U regrouped. D holds the scale.

// A worker's buffers for one stack, and its passes over a piece.
template <class T>
class NarrowKron {
 public:
  // `sums` is null going forward.
  NarrowKron(const KronStack<T>& stack, const KronSums<T>* sums, const Blocks& blocks, int worker, Scratch& scratch)
      : stack_(stack),
        sums_(sums),
        worker_(worker),
        d_in_(stack.p * stack.q),
        d_out_(stack.m * stack.n),
        t_cols_(stack.m * stack.count),
        u_cols_(stack.q * stack.count),
        rank_(stack.m * u_cols_),
        p_stride_(padded(stack.p)),
        n_stride_(padded(stack.n)) {
    const KronStack<T>& s = stack;
    const int64_t long_size = std::max(s.q * p_stride_, s.m * n_stride_);
    few_ = std::max<int64_t>(2, kCopiedFloats / long_size);
    long_ = scratch.floats(few_ * long_size);
    long_spare_ = scratch.floats(few_ * long_size);
    thin_ = scratch.floats(blocks.size * rank_);
    d_ = scratch.zeros(u_cols_ * n_stride_);
    float* c_rows = scratch.floats(t_cols_ * p_stride_);
    for (int64_t k = 0; k < s.count; ++k) {
      with_factor<T>(s.factor_dtype, s.terms[k].c,
                     [&](auto* c) { to_long_rows(c, 1, s.p, s.m, c_rows + k * p_stride_, s.count * p_stride_); });
    }
    d_spare_ = scratch.floats(u_cols_ * n_stride_);
    thin_spare_ = scratch.floats(std::max(few_, kMany) * std::max(s.m * padded(u_cols_), s.q * padded(t_cols_)));
    const Matrix<float> c{c_rows, t_cols_, s.p, p_stride_};
    Word* c_spare = scratch.floats(t_cols_ * p_stride_);
    c_words_ = sums ? view_down(c, c_spare) : view_along(c, c_spare);
    block_dc_ = sums && sums->dc ? scratch.zeros(sums->dc_size) : nullptr;

    const int64_t before = sums ? s.m : s.q, after = sums ? s.q : s.m, stride = round_up(after * s.count, kDotCols);
    dots_ = scratch.floats((few_ * before + kDotRows) * stride);
    dots_size_ = before * stride;
    sources_.reserve(rank_);
    for (int64_t j = 0; j < after; ++j) {
      for (int64_t i = 0; i < before; ++i) {
        for (int64_t k = 0; k < s.count; ++k) sources_.push_back(i * stride + j * s.count + k);
      }
    }
    out_step_ = rows_ahead_step((sums ? d_in_ : d_out_) * sizeof(T), before, after * s.count, words(sums ? s.n : s.p));
  }

  // As KronForward::run.
  void run(const Piece& piece, const T* x, float* y, const T* out, bool accumulate) const {
    const KronStack<T>& s = stack_;
    T* hidden = s.hidden ? s.hidden + piece.start * rank_ : nullptr;
    if (!s.any_known(piece.sample)) {
      if (!accumulate) std::memset(y, 0, piece.count * d_out_ * sizeof(float));
      if (hidden) std::memset(hidden, 0, piece.count * rank_ * sizeof(T));
      return;
    }
    gather(piece.sample);
    in_groups(piece, few_, [&](int64_t first, int64_t count) {
      to_long_rows(x + first * d_in_, count, s.p, s.q, long_, p_stride_);
      const Words left = view_along(Matrix<float>{long_, count * s.q, s.p, p_stride_}, long_spare_);
      multiply_rows(left, count * s.q, c_words_, t_cols_, words(s.p), dots_, ahead_of(out, first * d_out_, out_step_));
      regroup(first, count);
    });
    if (hidden) convert(hidden, thin_, piece.count * rank_);
    const Words d = view_down(Matrix<float>{d_, u_cols_, s.n, n_stride_}, d_spare_);
    in_groups(piece, kMany, [&](int64_t first, int64_t count) {
      spread<false>(along(h_of(first, count), s.n, s.n), d.data, y + first * d_out_, accumulate);
    });
  }

  // As KronBackward::run.
  void run(const Piece& piece, int64_t index, const T* x, const T* dy, float* dx, const T* out, bool accumulate) const {
    const KronStack<T>& s = stack_;
    if (!s.any_known(piece.sample)) {
      if (dx && !accumulate) std::memset(dx, 0, piece.count * d_in_ * sizeof(float));
      return;
    }
    if (sums_->dd) {
      convert(thin_, s.hidden + piece.start * rank_, piece.count * rank_);
      in_groups(piece, kMany, [&](int64_t first, int64_t count) {
        float* dd = sums_->dd + index * sums_->dd_size;
        collect<false>(down(h_of(first, count), s.n, s.n), dy + first * d_out_, dd, first > 0);
      });
    }
    if (!dx && !block_dc_) return;
    gather(piece.sample);
    const Words d = view_along(Matrix<float>{d_, u_cols_, s.n, n_stride_}, d_spare_);
    in_groups(piece, few_, [&](int64_t first, int64_t count) {
      const Words left = view_along(dense(dy + first * d_out_, count * s.m, s.n), long_);
      multiply_rows(left, count * s.m, d, u_cols_, words(s.n), dots_, ahead_of(dx ? out : x, first * d_in_, out_step_));
      regroup(first, count);
    });
    const bool zipped = s.q == kQuad && s.p == p_stride_;
    in_groups(piece, zipped ? kMany : few_, [&](int64_t first, int64_t count) {
      const Matrix<float> g = dense<float>(thin_ + first * rank_, count * s.q, t_cols_);
      if (zipped) {
        if (block_dc_) collect<true>(down(g, s.p, p_stride_), x + first * d_in_, block_dc_, true);
        if (dx) spread<true>(along(g, s.p, p_stride_), c_words_.data, dx + first * d_in_, accumulate);
        return;
      }
      if (block_dc_) {
        to_long_rows(x + first * d_in_, count, s.p, s.q, long_, p_stride_);
        collect<false>(down(g, s.p, p_stride_), long_, block_dc_, true);
      }
      if (dx) {
        spread<false>(along(g, s.p, p_stride_), c_words_.data, long_, false);
        from_long_rows(long_, p_stride_, count, s.p, s.q, dx + first * d_in_, accumulate);
      }
    });
  }

  void end_block() const { sums_->add_block(block_dc_, worker_); }

 private:
  // A product that reads a copy takes few tokens at a time, so that the copy stays in the L1 cache. Others take many.
  static constexpr int64_t kCopiedFloats = 3072, kMany = 8;

  template <class Body>
  static M2A_INLINE void in_groups(const Piece& piece, int64_t size, Body body) {
    for (int64_t first = 0; first < piece.count; first += size) body(first, std::min(size, piece.count - first));
  }

  Matrix<float> h_of(int64_t first, int64_t count) const {
    return dense<float>(thin_ + first * rank_, count * stack_.m, u_cols_);
  }

  // H or G for `spread`, and for `collect`. Each lasts until the next.
  Thin along(Matrix<float> small, int64_t cols, int64_t stride) const {
    return {view_along(small, thin_spare_), small.rows, words(small.cols), cols, stride, padded(cols)};
  }
  Thin down(Matrix<float> small, int64_t cols, int64_t stride) const {
    return {view_down(small, thin_spare_), small.rows, small.cols, cols, stride, padded(cols)};
  }

  // Puts the sample's rows of the tables, scaled, in d_. An unknown id's are zeros.
  void gather(int64_t sample) const {
    const KronStack<T>& s = stack_;
    for (int64_t k = 0; k < s.count; ++k) {
      const auto row = [&](int64_t i) { return d_ + (i * s.count + k) * n_stride_; };
      for (int64_t i = 0; i < s.q && s.terms[k].ids[sample] < 0; ++i) std::fill_n(row(i), s.n, 0.0f);
      s.with_row(k, sample, [&](auto d) {
        for (int64_t i = 0; i < s.q; ++i) convert(row(i), d.row(i), s.n, s.terms[k].scale);
      });
    }
  }

  // T becomes H, or U becomes G.
  void regroup(int64_t first, int64_t count) const {
    const int64_t rank = rank_, size = dots_size_, *sources = sources_.data();
    float* to = thin_ + first * rank;
    for (const float* from = dots_; count > 0; --count, from += size, to += rank) {
      M2A_PRAGMA(GCC unroll 8) for (int64_t i = 0; i < rank; ++i) to[i] = from[sources[i]];
    }
  }

  const KronStack<T>& stack_;
  const KronSums<T>* sums_;
  int worker_;
  int64_t d_in_, d_out_, t_cols_, u_cols_, rank_, p_stride_, n_stride_, few_, out_step_;
  int64_t dots_size_;             // of one token's T or U
  std::vector<int64_t> sources_;  // where in that each element of its H or G is
  Words c_words_;                 // [m·K, p], in words along the side that this pass sums
  float* d_;                      // [q·K, n]
  float *long_, *long_spare_, *dots_, *thin_, *thin_spare_, *d_spare_, *block_dc_;
};
