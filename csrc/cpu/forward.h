// y = addend + every adapter term, in one pass over x and y.

template <class T>
void forward(const AdapterParams& params) {
  const Blocks blocks(params);
  Scratch shared;
  const Factors<T> factors(params, blocks, true, shared);
  const T* x = static_cast<const T*>(params.x);

  run_workers(blocks.workers, [&](int worker) {
    Scratch scratch;
    const BlockSums<T> sums(params, blocks, params.d_out, scratch);
    LoraBlock<T> selected(params, blocks, scratch);
    std::vector<LoraFactors<T>> loras = factors.lora_for_worker(scratch);
    std::vector<KronForward<T>> krons;
    for (const KronStack<T>& stack : factors.kron) krons.push_back(KronForward<T>(stack, scratch));

    for (int64_t block = worker; block < blocks.count; block += blocks.workers) {
      float* y = sums.open(block, krons.empty());
      bool accumulate = sums.in_place();
      for (const KronForward<T>& kron : krons) {
        for (int64_t index = blocks.first_piece[block]; index < blocks.first_piece[block + 1]; ++index) {
          const Piece& piece = blocks.pieces[index];
          kron.run(piece, x + piece.start * params.d_in, y + (piece.start - blocks.start(block)) * params.d_out,
                   sums.output(piece.start), accumulate);
        }
        accumulate = true;
      }
      for (LoraFactors<T>& lora : loras) {
        if (!lora.shrinks) continue;
        selected.each_run(lora.term, block, [&](int64_t id, int64_t first) {
          if (selected.count() > 0) {
            lora.gather(id);
            const Matrix<float> hidden = selected.shrink(selected.rows(x, params.d_in, true), lora.shrinking);
            if (lora.expands) selected.expand(hidden, lora.expanding, y + first * params.d_out, params.d_out, false);
          }
          if (lora.term.hidden) selected.save(static_cast<T*>(lora.term.hidden));
        });
      }
      sums.close(block);
    }
  });
}
