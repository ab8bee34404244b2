// The operators' registration with PyTorch, on its stable ABI. No other file here includes PyTorch.
#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include "operators.h"

namespace m2a::cuda {
namespace {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;

Dtype dtype_of(const Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case ScalarType::Float:
      return Dtype::kFloat32;
    case ScalarType::Half:
      return Dtype::kFloat16;
    case ScalarType::BFloat16:
      return Dtype::kBFloat16;
    case ScalarType::Int:
      return Dtype::kInt32;
    case ScalarType::Long:
      return Dtype::kInt64;
    default:
      throw std::invalid_argument("the CUDA kernels take float32, float16, bfloat16, int32 and int64 tensors only");
  }
}

bool has_dense_rows(const Tensor& tensor) {
  if (tensor.is_contiguous()) return true;
  return tensor.dim() == 3 && (tensor.size(2) == 1 || tensor.stride(2) == 1) &&
         (tensor.size(1) == 1 || tensor.stride(1) == tensor.size(2));
}

std::vector<Array> arrays_of(const std::vector<Tensor>& tensors, int32_t device, bool written) {
  std::vector<Array> arrays;
  arrays.reserve(tensors.size());
  for (const Tensor& tensor : tensors) {
    const auto sizes = tensor.sizes();
    STD_TORCH_CHECK(sizes.size() <= 3 && has_dense_rows(tensor) && tensor.get_device_index() == device,
                    "the CUDA kernels take dense tensors of up to three dimensions, all on one device");
    Array array{written ? tensor.mutable_data_ptr() : const_cast<void*>(tensor.const_data_ptr()), dtype_of(tensor)};
    std::copy(sizes.begin(), sizes.end(), array.size);
    array.stride = tensor.stride(0);
    arrays.push_back(array);
  }
  return arrays;
}

template <void (*kOperator)(Arguments&, const Context&)>
void run(std::vector<Tensor> inputs, std::vector<Tensor> outputs, std::vector<int64_t> integers,
         std::vector<double> scalars) {
  const Tensor& first = inputs.at(0);
  const int32_t device = first.get_device_index();
  const torch::stable::accelerator::DeviceGuard guard(device);
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device, &stream));

  // These are freed while the kernels may still run. PyTorch reuses such memory only for later work on this stream.
  std::vector<Tensor> scratch;
  const auto allocate = [&](int64_t floats) {
    scratch.push_back(torch::stable::new_empty(first, {floats}, ScalarType::Float));
    return static_cast<float*>(scratch.back().mutable_data_ptr());
  };
  Arguments arguments(arrays_of(inputs, device, false), arrays_of(outputs, device, true), std::move(integers),
                      std::move(scalars));
  kOperator(arguments, {static_cast<cudaStream_t>(stream), allocate});
}

}  // namespace

STABLE_TORCH_LIBRARY(m2a_cuda, library) {
  library.def("forward(Tensor[] inputs, Tensor(a!)[] outputs, int[] integers, float[] scalars) -> ()");
  library.def("backward(Tensor[] inputs, Tensor(a!)[] outputs, int[] integers, float[] scalars) -> ()");
  library.def("row_adam(Tensor[] inputs, Tensor(a!)[] outputs, int[] integers, float[] scalars) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(m2a_cuda, CUDA, library) {
  library.impl("forward", TORCH_BOX(&run<forward>));
  library.impl("backward", TORCH_BOX(&run<backward>));
  library.impl("row_adam", TORCH_BOX(&run<row_adam>));
}

}  // namespace m2a::cuda

extern "C" __attribute__((visibility("default"))) const char* m2a_cuda_probe() { return m2a::cuda::probe(); }

// INTERFACE in m2a_kernels/backends/extension.py
extern "C" __attribute__((visibility("default"))) int m2a_interface() { return 4; }
