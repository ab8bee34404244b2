// dx = addend + every adapter term's part, and the factors' gradients, in one pass over x and dy.
// The derivation is in m2a_kernels/gradient.py.

template <class T>
void backward(const AdapterParams& params) {
  const Blocks blocks(params, kTiles ? tile_rows(1) : 1);
  Scratch shared;
  const Factors<T> factors(params, blocks, false, shared);
  std::vector<LoraGrads<T>> lora_grads;
  for (const LoraTerm& term : params.lora) lora_grads.push_back(LoraGrads<T>(params, term, blocks, shared));
  std::vector<KronSums<T>> kron_sums;
  for (const KronStack<T>& stack : factors.kron) kron_sums.push_back(KronSums<T>(stack, blocks, shared));
  const T* x = static_cast<const T*>(params.x);
  const T* dy = static_cast<const T*>(params.dy);

  run_workers(blocks.workers, [&](int worker) {
    Scratch scratch;
    const TileScope tiles;
    const BlockSums<T> sums(params, blocks, params.d_in, scratch);
    LoraBlock<T> selected(params, blocks, scratch);
    std::vector<LoraFactors<T>> loras = factors.lora_for_worker(scratch);
    std::vector<KronBackward<T>> wide;
    std::vector<NarrowKron<T>> narrow;
    for (size_t i = 0; i < factors.kron.size(); ++i) {
      if (factors.kron[i].narrow()) {
        narrow.push_back(NarrowKron<T>(factors.kron[i], &kron_sums[i], blocks, worker, scratch));
      } else {
        wide.push_back(KronBackward<T>(factors.kron[i], kron_sums[i], worker, scratch));
      }
    }

    for (int64_t block = worker; block < blocks.count; block += blocks.workers) {
      float* dx = sums.open(block, factors.kron.empty());
      bool accumulate = sums.in_place();
      const auto run_stack = [&](const auto& kron) {
        for (int64_t index = blocks.first_piece[block]; index < blocks.first_piece[block + 1]; ++index) {
          const Piece& piece = blocks.pieces[index];
          kron.run(piece, index, x + piece.start * params.d_in, dy + piece.start * params.d_out,
                   dx ? dx + (piece.start - blocks.start(block)) * params.d_in : nullptr, sums.output(piece.start),
                   accumulate);
        }
        accumulate = true;
        kron.end_block();
      };
      for (const KronBackward<T>& kron : wide) run_stack(kron);
      for (const NarrowKron<T>& kron : narrow) run_stack(kron);
      for (size_t i = 0; i < loras.size(); ++i) {
        selected.each_run(params.lora[i], block, [&](int64_t id, int64_t first) {
          if (selected.count() == 0) return;
          loras[i].gather(id);
          lora_grads[i].run(loras[i], selected, dx ? dx + first * params.d_in : nullptr, worker);
        });
      }
      sums.close(block);
    }
  });

  run_workers(blocks.workers, [&](int worker) {
    for (const LoraGrads<T>& grads : lora_grads) grads.write(worker);
    for (size_t i = 0; i < factors.kron.size(); ++i) {
      for (int64_t k = 0; k < factors.kron[i].count; ++k)
        write_kron_grads(factors.kron[i], kron_sums[i], k, blocks, worker);
    }
  });
}
