#include "step.h"

#include <cstring>

namespace m2a {
namespace {

struct Words {
  template <class T = void>
  T* pointer(Place place) const {
    return place < 0 ? nullptr : reinterpret_cast<T*>(data[place]);
  }

  double real(Place place) const {
    double value;
    std::memcpy(&value, data + place, sizeof value);
    return value;
  }

  LoraFactor factor(Place place, Place grad, Place stride) const {
    return {pointer(place), pointer(grad), stride >= 0, stride < 0 ? 0 : data[stride]};
  }

  const int64_t* data;
};

// y = x Wᵀ + bias, or dx (+)= dy W.
GemmParams product_of(const Step& step, Words words) {
  const bool forward = step.dy < 0;
  const int64_t down = words.data[step.weight_strides + forward], across = words.data[step.weight_strides + !forward];
  return {static_cast<Dtype>(step.dtype),
          words.data[kTokens],
          forward ? step.d_out : step.d_in,
          forward ? step.d_in : step.d_out,
          words.pointer(forward ? step.x : step.dy),
          words.pointer(step.weight),
          across != 1 ? across : down,
          across != 1,
          words.pointer(step.bias),
          words.pointer(step.out),
          step.start >= 0};
}

AdapterParams terms_of(const Step& step, Words words, bool merged) {
  const int64_t* data = words.data;
  AdapterParams params{};
  params.dtype = static_cast<Dtype>(step.dtype);
  params.factor_dtype = static_cast<Dtype>(step.factor_dtype);
  params.tokens = data[kTokens];
  params.d_in = step.d_in;
  params.d_out = step.d_out;
  params.samples = data[kSamples];
  params.seq_len = data[kSeqLen];
  params.cu_seqlens = words.pointer<int32_t>(step.cu_seqlens);
  params.x = words.pointer(step.x);
  params.dy = words.pointer(step.dy);
  params.addend = words.pointer(step.weight >= 0 ? step.out : step.start);
  params.out = words.pointer(step.out);

  char* hidden = words.pointer<char>(step.hidden);
  const uint64_t* seeds = words.pointer<uint64_t>(step.seeds);
  const int64_t bytes_a_rank = params.tokens * (params.dtype == Dtype::kFloat ? 4 : 2);
  const LoraStep* lora = reinterpret_cast<const LoraStep*>(&step + 1);
  params.lora.reserve(step.loras);
  for (int64_t i = 0; i < step.loras; ++i, ++lora) {
    params.lora.push_back({words.factor(lora->a, lora->da, lora->a_stride),
                           words.factor(lora->b, lora->db, lora->b_stride), words.pointer<float>(lora->gate),
                           words.pointer<int64_t>(lora->ids), lora->rows < 0 ? 0 : data[lora->rows],
                           hidden ? hidden + lora->ranks_before * bytes_a_rank : nullptr, lora->rank,
                           static_cast<float>(words.real(lora->scale) / lora->kept), seeds ? seeds[lora->number] : 0,
                           static_cast<uint32_t>(lora->drop_threshold), merged && lora->mergeable});
  }
  const KronStep* kron = reinterpret_cast<const KronStep*>(lora);
  params.kron_hidden = hidden ? hidden + step.ranks_before_krons * bytes_a_rank : nullptr;
  params.kron.reserve(step.krons);
  for (int64_t i = 0; i < step.krons; ++i, ++kron) {
    params.kron.push_back({words.pointer(kron->c), words.pointer(kron->d), words.pointer<int64_t>(kron->ids),
                           words.pointer(kron->dc), words.pointer(kron->dd), kron->p, kron->q, kron->m, kron->n,
                           data[kron->rows], data[kron->row_stride], static_cast<float>(words.real(kron->scale)),
                           kron->thin_rank > 0});
  }
  return params;
}

}  // namespace

void run_step(const Step& step, const int64_t* data, const Kernels& kernels, bool multiplies, bool merged) {
  const Words words{data};
  const AdapterParams params = terms_of(step, words, merged);
  if (step.weight >= 0 && multiplies) {
    const GemmParams product = product_of(step, words);
    if (kernels.extended && kernels.extended(product, params)) return;
    kernels.gemm(product);
  }
  if (params.addend == params.out && !step.loras && !step.krons) return;
  (step.dy < 0 ? kernels.forward : kernels.backward)(params);
}

}  // namespace m2a
