// y = addend + every adapter term, in one pass over x and y.

template <class T>
void forward(const AdapterParams& params) {
  const Blocks blocks(params, kTiles ? tile_rows(1) : 1);
  Scratch shared;
  const Factors<T> factors(params, blocks, true, shared);
  const T* x = static_cast<const T*>(params.x);

  run_workers(blocks.workers, [&](int worker) {
    Scratch scratch;
    const TileScope tiles;
    const BlockSums<T> sums(params, blocks, params.d_out, scratch);
    LoraBlock<T> selected(params, blocks, scratch);
    std::vector<LoraFactors<T>> loras = factors.lora_for_worker(scratch);
    std::vector<KronForward<T>> wide;
    std::vector<NarrowKron<T>> narrow;
    for (const KronStack<T>& stack : factors.kron) {
      if (stack.narrow()) {
        narrow.push_back(NarrowKron<T>(stack, nullptr, blocks, worker, scratch));
      } else {
        wide.push_back(KronForward<T>(stack, scratch));
      }
    }

    for (int64_t block = worker; block < blocks.count; block += blocks.workers) {
      float* y = sums.open(block, factors.kron.empty());
      bool accumulate = sums.in_place();
      const auto run_stack = [&](const auto& kron) {
        for (int64_t index = blocks.first_piece[block]; index < blocks.first_piece[block + 1]; ++index) {
          const Piece& piece = blocks.pieces[index];
          kron.run(piece, x + piece.start * params.d_in, y + (piece.start - blocks.start(block)) * params.d_out,
                   sums.output(piece.start), accumulate);
        }
        accumulate = true;
      };
      for (const KronForward<T>& kron : wide) run_stack(kron);
      for (const NarrowKron<T>& kron : narrow) run_stack(kron);
      for (LoraFactors<T>& lora : loras) {
        if (!lora.shrinks) continue;
        selected.each_run(lora.term, block, [&](int64_t id, int64_t first) {
          if (selected.count() > 0) {
            lora.gather(id);
            const int64_t d_in = params.d_in, d_out = params.d_out;
            const Span next = selected.next(x, d_in);
            const Span soon = lora.expands && params.kron.empty() ? selected.here(params.out, d_out) : next;
            const Matrix<float> hidden = selected.shrink(selected.rows(x, d_in, true), lora.shrinking, soon);
            if (lora.expands) selected.expand(hidden, lora.expanding, y + first * d_out, d_out, false, next);
          }
          if (lora.term.hidden) selected.save(static_cast<T*>(lora.term.hidden));
        });
      }
      sums.close(block);
    }
  });
}
