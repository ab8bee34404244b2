// Read a call from the operator's lists, in the order in which m2a_kernels/backends/cuda.py writes them.
#include "call.h"

#include <stdexcept>
#include <string>

namespace m2a::cuda {
namespace {

constexpr int64_t kMaxCount = int64_t{1} << 30;

int count_of(const char* what, int64_t count) {
  if (count < 1 || count > kMaxCount) {
    throw std::invalid_argument("the batch has " + std::to_string(count) + " " + what +
                                "; the cuda backend takes 1 to " + std::to_string(kMaxCount));
  }
  return static_cast<int>(count);
}

const int64_t* ids_of(const Array& ids) { return static_cast<const int64_t*>(ids.data); }

bool is_table(const Array& factor) { return factor.size[2] != 0; }

Factor factor_of(const Array& array, bool interleaved, int64_t copies) {
  const bool table = is_table(array);
  const int rows = static_cast<int>(array.size[table]), columns = static_cast<int>(array.size[table + 1]);
  const int length = interleaved ? rows : columns, rank = interleaved ? columns : rows;
  return {array.data, table ? array.stride : 0, length, rank, static_cast<int>(copies), interleaved, table};
}

class CallReader {
 public:
  explicit CallReader(Arguments& arguments) : arguments_(arguments) {
    const int seq_len = static_cast<int>(arguments.integer());
    const Array input = arguments.input(), bounds = arguments.input();
    seeds_ = static_cast<const int64_t*>(arguments.input().data);
    const int tokens = count_of("tokens", input.size[0]);
    const int samples = count_of("samples", bounds.data ? bounds.size[0] - 1 : tokens / seq_len);
    projections = arguments.integer();
    x = {input.data, static_cast<int>(input.size[1])};
    batch_.segments = {static_cast<const int32_t*>(bounds.data), seq_len, samples, tokens};
    batch_.dtype = batch_.factor_dtype = input.dtype;
  }

  // Returns the next projection's terms, as applied to `input`.
  Sum terms(const void* input) {
    Sum sum{};
    const int64_t loras = arguments_.integer(), krons = arguments_.integer();
    for (int64_t i = 0; i < loras; ++i) sum.thin.push_back(lora(input));
    for (int64_t i = 0; i < krons; ++i) {
      if (arguments_.integer()) {
        sum.thin.push_back(narrow_kron(input));
      } else {
        sum.kron.push_back(wide_kron(input));
      }
    }
    return sum;
  }

  // Once all terms are read, returns the batch, with room for their products.
  Batch batch(const Array& hidden, const Context& context) {
    if (batch_.product_pitch) batch_.products = context.scratch(int64_t{batch_.segments.tokens} * batch_.product_pitch);
    batch_.hidden = hidden.data;
    return batch_;
  }

  Rows x;
  int64_t projections;

 private:
  Thin lora(const void* input) {
    const Array a = factor(), b = factor(), gate = arguments_.input(), ids = arguments_.input();
    const double scale = arguments_.scalar(), dropout = arguments_.scalar();
    const Choice choice{ids_of(ids), (is_table(a) ? a : b).size[0], static_cast<const float*>(gate.data)};
    Thin term = thin(input, factor_of(a, false, 1), factor_of(b, true, 1), choice, scale / (1 - dropout));
    if (dropout > 0) term.dropout = {seeds_ + loras_, static_cast<uint32_t>(dropout * (1 << 24))};
    loras_ += 1;
    return term;
  }

  Thin narrow_kron(const void* input) {
    const Array c = factor(), d = factor(), ids = arguments_.input();
    const Choice choice{ids_of(ids), d.size[0], nullptr};
    return thin(input, factor_of(c, true, d.size[1]), factor_of(d, false, c.size[1]), choice, arguments_.scalar());
  }

  Kron wide_kron(const void* input) {
    const Array c = factor(), d = factor(), ids = arguments_.input();
    const int p = static_cast<int>(c.size[0]), m = static_cast<int>(c.size[1]);
    const int q = static_cast<int>(d.size[1]), n = static_cast<int>(d.size[2]);
    const float scale = static_cast<float>(arguments_.scalar());
    return {input, c.data, d.data, ids_of(ids), d.size[0], d.stride, p, q, m, n, scale};
  }

  // Gives the term the next columns of the products.
  Thin thin(const void* input, const Factor& first, const Factor& second, const Choice& choice, double scale) {
    const Thin term{input, first, second, choice, {}, static_cast<float>(scale), batch_.product_pitch,
                    batch_.hidden_pitch};
    const int rank = first.rank * first.copies;
    batch_.product_pitch += (rank + 3) / 4 * 4;
    batch_.hidden_pitch += rank;
    return term;
  }

  Array factor() {
    const Array array = arguments_.input();
    batch_.factor_dtype = array.dtype;
    return array;
  }

  Arguments& arguments_;
  Batch batch_{};
  const int64_t* seeds_;
  int64_t loras_ = 0;
};

}  // namespace

void forward(Arguments& arguments, const Context& context) {
  CallReader call(arguments);
  const Array hidden = arguments.output();
  std::vector<Sum> sums;
  for (int64_t i = 0; i < call.projections; ++i) {
    const Array y = arguments.output(), start = arguments.input();
    Sum sum = call.terms(call.x.data);
    sum.destination = {y.data, start.data, static_cast<int>(y.size[1])};
    sums.push_back(std::move(sum));
  }
  add_terms(Pass::kForward, call.batch(hidden, context), std::move(sums), context);
}

void backward(Arguments& arguments, const Context& context) {
  CallReader call(arguments);
  const Array hidden = arguments.input(), dx = arguments.output(), start = arguments.input();
  Sum sum{{dx.data, start.data, call.x.width}, {}, {}};
  std::vector<Grads<Thin>> thin;
  std::vector<Grads<Kron>> kron;
  for (int64_t i = 0; i < call.projections; ++i) {
    const Sum terms = call.terms(arguments.input().data);
    for (const Thin& term : terms.thin) {
      const Array first = arguments.output(), second = arguments.output();
      if (dx.data || first.data) sum.thin.push_back(term);
      thin.push_back({term, first.data, second.data});
    }
    for (const Kron& term : terms.kron) {
      const Array dc = arguments.output(), dd = arguments.output();
      if (dx.data) sum.kron.push_back(term);
      kron.push_back({term, dc.data, dd.data});
    }
  }
  const Batch batch = call.batch(hidden, context);
  add_terms(Pass::kBackward, batch, {std::move(sum)}, context);
  factor_gradients(batch, call.x, thin, kron, context);
}

}  // namespace m2a::cuda
