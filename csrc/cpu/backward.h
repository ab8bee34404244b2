// dx = addend + every adapter term's part, and the factors' gradients, in one pass over x and dy.
// The derivation is in m2a_kernels/ops.py.

// Each worker's own sum of one LoRA factor's gradient. They are added in a fixed order at the end.
struct WorkerSums {
  WorkerSums(void* grad, int64_t size, int workers, Scratch& scratch)
      : grad(grad), size(size), data(grad ? scratch.floats(workers * padded(size)) : nullptr), started(workers, 0) {}

  float* of(int worker) const { return data + worker * padded(size); }
  // Tells whether there is anything to add to, which saves clearing the sums first.
  bool resume(int worker) { return std::exchange(started[worker], 1); }

  template <class T>
  void write(Dtype dtype, int worker) const {
    if (!grad) return;
    const int64_t workers = started.size(), share = padded(ceil_div(size, workers));
    const int64_t end = std::min(size, (worker + 1) * share);
    with_factor<T>(dtype, grad, [&](auto* out) {
      for (int64_t i = worker * share; i < end; i += kLanes) {
        Vec total = {};
        for (int other = 0; other < workers; ++other) {
          if (started[other]) total += load(of(other) + i, end - i);
        }
        store(out + i, total, end - i);
      }
    });
  }

  void* grad;
  int64_t size;
  float* data;
  std::vector<char> started;
};

template <class T>
void lora_backward(const LoraFactors<T>& lora, LoraBlock<T>& selected, float* dx, WorkerSums& da, WorkerSums& db,
                   int worker) {
  const AdapterParams& params = lora.params;
  const int64_t rank = lora.term.rank, d_in = params.d_in, d_out = params.d_out;
  const Words hidden =
      db.grad ? view_down(selected.rows(lora.term.hidden, rank, false), selected.thin_spare, false) : Words{};
  const Matrix<T> dy = selected.rows(params.dy, d_out, false);
  const int64_t depth = words(dy.rows);

  // The sums over tokens copy a panel of the wide operand at a time: at its own stride it would thrash the L1 cache.
  if (db.grad) {  // dB += dyᵀ h
    const bool accumulate = db.resume(worker);
    for (int64_t col = 0; col < d_out; col += kPanel) {
      const int64_t cols = std::min<int64_t>(kPanel, d_out - col);
      copy_down(dy.part(0, dy.rows, col, cols), selected.panel, kPanel);
      multiply({{selected.panel, 1, kPanel},
                {hidden.data, hidden.stride},
                db.of(worker) + col * rank,
                rank,
                cols,
                rank,
                depth,
                accumulate});
    }
  }
  if (!lora.shrinks) return;
  const Matrix<float> g = selected.shrink(dy, lora.shrinking);
  if (lora.expands) selected.expand(g, lora.expanding, dx, d_in, true);
  if (da.grad) {  // dA += gᵀ dropout(x)
    const bool accumulate = da.resume(worker);
    const Words left = view_down(g, selected.thin_spare);
    const Matrix<T> x = selected.rows(params.x, d_in, true);
    for (int64_t col = 0; col < d_in; col += kPanel) {
      const int64_t cols = std::min<int64_t>(kPanel, d_in - col);
      copy_down(x.part(0, x.rows, col, cols), selected.panel, kPanel);
      multiply({{left.data, 1, left.stride},
                {selected.panel, kPanel},
                da.of(worker) + col,
                d_in,
                rank,
                cols,
                depth,
                accumulate});
    }
  }
}

template <class T>
void backward(const AdapterParams& params) {
  const Blocks blocks(params);
  Scratch shared;
  const Factors<T> factors(params, blocks, false, shared);
  std::vector<WorkerSums> da, db;
  for (const LoraTerm& term : params.lora) {
    da.push_back(WorkerSums(term.da, term.rank * params.d_in, blocks.workers, shared));
    db.push_back(WorkerSums(term.db, term.rank * params.d_out, blocks.workers, shared));
  }
  std::vector<KronSums<T>> kron_sums;
  for (const KronStack<T>& stack : factors.kron) kron_sums.push_back(KronSums<T>(stack, blocks, shared));
  const T* x = static_cast<const T*>(params.x);
  const T* dy = static_cast<const T*>(params.dy);

  run_workers(blocks.workers, [&](int worker) {
    Scratch scratch;
    const BlockSums<T> sums(params, blocks, params.d_in, scratch);
    LoraBlock<T> selected(params, blocks, scratch);
    std::vector<KronBackward<T>> krons;
    for (size_t i = 0; i < factors.kron.size(); ++i) {
      krons.push_back(KronBackward<T>(factors.kron[i], kron_sums[i], worker, scratch));
    }

    for (int64_t block = worker; block < blocks.count; block += blocks.workers) {
      float* dx = sums.open(block, krons.empty());
      bool accumulate = sums.in_place();
      for (const KronBackward<T>& kron : krons) {
        for (int64_t index = blocks.first_piece[block]; index < blocks.first_piece[block + 1]; ++index) {
          const Piece& piece = blocks.pieces[index];
          kron.run(piece, index, x + piece.start * params.d_in, dy + piece.start * params.d_out,
                   dx ? dx + (piece.start - blocks.start(block)) * params.d_in : nullptr, sums.output(piece.start),
                   accumulate);
        }
        accumulate = true;
        kron.end_block();
      }
      for (size_t i = 0; i < factors.lora.size(); ++i) {
        if (selected.select(params.lora[i], block) > 0)
          lora_backward(factors.lora[i], selected, dx, da[i], db[i], worker);
      }
      sums.close(block);
    }
  });

  run_workers(blocks.workers, [&](int worker) {
    for (size_t i = 0; i < da.size(); ++i) {
      da[i].template write<T>(params.factor_dtype, worker);
      db[i].template write<T>(params.factor_dtype, worker);
    }
    for (size_t i = 0; i < factors.kron.size(); ++i) {
      for (int64_t k = 0; k < factors.kron[i].count; ++k)
        write_kron_grads(factors.kron[i], kron_sums[i], k, blocks, worker);
    }
  });
}
