// Attention over packed segments. Each worker takes its shares, copies the keys and values that one sees, and goes
// through its queries a block at a time.

// Where a head's row is one cache line, the hardware's prefetcher sees no pattern, and a short segment waits for
// memory. Asking for the next head's rows took a seventh off 12 heads of size 32; wider rows gained nothing.
template <class T, class... Tensors>
M2A_INLINE void fetch_next_head(const AttentionParams& params, const Share& share, const Tensors&... tensors) {
  const bool narrow = params.heads == params.key_heads && params.size * sizeof(T) <= 64;
  if (!narrow || share.length > kKeys || share.key_head + 1 == params.heads) return;
  for (int64_t token = share.start; token < share.start + share.length; ++token) {
    (__builtin_prefetch(head_of<T>(tensors, token, share.key_head + 1), 0, 2), ...);
  }
}

template <class T>
void attention_forward(const AttentionParams& params) {
  const Shares plan(params, kQueries);
  run_workers(plan.workers, [&](int worker) {
    Scratch scratch;
    const TileScope tiles;
    BlockPasses passes(params, scratch);
    for (int64_t index = plan.first_share[worker]; index < plan.first_share[worker + 1]; ++index) {
      const Share& share = plan.shares[index];
      fetch_next_head<T>(params, share, params.q, params.k, params.v, params.y);
      Scratch copies;
      const Words k_rows = Keys<T>(params, params.k, share).rows(copies);
      const Word* v_columns = Keys<T>(params, params.v, share).columns(copies);
      for (int64_t first = share.first; first < share.end; first += kQueries) {
        passes.forward<T>(QueryBlock(params, share, first), k_rows, v_columns);
      }
    }
  });
}

template <class T>
void store_key_gradients(const AttentionParams& params, const Share& share, int64_t key, const float* dk,
                         const float* dv) {
  convert(head_of<T>(params.dk, share.start + key, share.key_head), dk, params.size, params.scale);
  convert(head_of<T>(params.dv, share.start + key, share.key_head), dv, params.size, 1 / (1 - params.dropout));
}

// A share that has only some of its key head's queries leaves its sums for dk and dv, to be added in a fixed order.
template <class T>
void attention_backward(const AttentionParams& params) {
  const Shares plan(params, kQueries);
  const int64_t count = plan.shares.size(), group = params.heads / params.key_heads, width = padded(params.size);
  const auto floats_of = [width](const Share& share) { return padded(share.keys()) * width; };
  std::vector<int64_t> places(count, -1);  // of such a share's sums, [2, keys, width], in `partial`
  std::vector<int64_t> splits;             // the first share of each key head that has several
  int64_t floats = 0;
  for (int64_t index = 0; index < count; ++index) {
    const Share& share = plan.shares[index];
    if (share.end - share.first == share.length * group) continue;
    places[index] = floats;
    floats += 2 * floats_of(share);
    if (share.first == 0) splits.push_back(index);
  }
  Scratch shared;
  float* partial = shared.floats(floats);

  run_workers(plan.workers, [&](int worker) {
    Scratch scratch;
    const TileScope tiles;
    BlockPasses passes(params, scratch);
    for (int64_t index = plan.first_share[worker]; index < plan.first_share[worker + 1]; ++index) {
      const Share& share = plan.shares[index];
      fetch_next_head<T>(params, share, params.q, params.k, params.v, params.y);
      fetch_next_head<T>(params, share, params.dq, params.dk, params.dv, params.dy);
      Scratch copies;
      const Keys<T> k(params, params.k, share);
      const Words k_rows = k.rows(copies), v_rows = Keys<T>(params, params.v, share).rows(copies);
      const Word* k_columns = k.columns(copies);
      const bool whole = places[index] < 0;
      float* dk = whole ? copies.floats(2 * floats_of(share)) : partial + places[index];
      float* dv = dk + floats_of(share);
      std::fill_n(dk, 2 * floats_of(share), 0.0f);
      for (int64_t first = share.first; first < share.end; first += kQueries) {
        passes.backward<T>(QueryBlock(params, share, first), k_rows, k_columns, v_rows, dk, dv);
      }
      for (int64_t key = 0; whole && key < share.length; ++key) {
        store_key_gradients<T>(params, share, key, dk + key * width, dv + key * width);
      }
    }
  });
  if (splits.empty()) return;

  run_workers(plan.workers, [&](int worker) {
    Scratch scratch;
    float* sums = scratch.floats(2 * width);
    for (const int64_t split : splits) {
      const int64_t length = plan.shares[split].length;
      for (int64_t key = length * worker / plan.workers; key < length * (worker + 1) / plan.workers; ++key) {
        std::fill_n(sums, 2 * width, 0.0f);
        for (int64_t index = split; index == split || (index < count && plan.shares[index].first > 0); ++index) {
          const Share& share = plan.shares[index];
          if (key < share.first_key || key >= share.end_key) continue;
          const float* dk = partial + places[index] + (key - share.first_key) * width;
          add(sums, dk, width);
          add(sums + width, dk + floats_of(share), width);
        }
        store_key_gradients<T>(params, plan.shares[split], key, sums, sums + width);
      }
    }
  });
}
