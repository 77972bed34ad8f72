// The dispatcher's kernel for inductor_ext::native, which calls a user's native function with no Python.
// inductor_ext/inductor/foreign.py defines the op, and says how its arguments are packed.
#pragma once

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <inductor_ext/native.h>

#include <deque>

#include "host.h"

namespace ix {

class TorchNativeCall final : public detail::NativeCall {
 public:
  TorchNativeCall(TorchPlatform& platform, c10::ArrayRef<c10::IValue> packed) : platform_(platform) {
    auto tensors = packed[4].toListRef().begin(), integers = packed[5].toListRef().begin();
    auto reals = packed[6].toListRef().begin(), strings = packed[7].toListRef().begin();
    for (char kind : packed[3].toStringView()) {
      detail::Argument& argument = arguments_.emplace_back();
      argument.kind = static_cast<detail::Argument::Kind>(kind == 'w' ? 't' : kind);
      if (kind == 'w') {
        argument.tensor = view(written.emplace_back(tensors++->toTensor().clone()));
      } else if (kind == 't') {
        argument.tensor = view(tensors++->toTensor());
      } else if (kind == 'f') {
        argument.real = reals++->toDouble();
      } else if (kind == 's') {
        argument.text = strings++->toStringRef().c_str();
      } else if (kind != 'n') {
        argument.integer = integers++->toInt();
      }
      if (argument.kind == detail::Argument::Tensor) gpu = std::max(gpu, argument.tensor.device);
    }
    begin = arguments_.data();
    end = begin + arguments_.size();
    stream = gpu < 0 ? nullptr : platform.current_stream(gpu);
  }

  void* allocate(TensorView& wanted, bool zeroed) override {
    c10::IntArrayRef sizes(wanted.sizes, wanted.rank);
    auto options =
        c10::TensorOptions(static_cast<c10::ScalarType>(wanted.dtype)).device(platform_.device(wanted.device));
    at::Tensor& tensor = owned_.emplace_back(zeroed ? at::zeros(sizes, options) : at::empty(sizes, options));
    wanted = view(tensor);
    return &tensor;
  }

  void release(void* owner) override { static_cast<at::Tensor*>(owner)->reset(); }

  void give(void* owner) override {
    if (!owner) throw std::invalid_argument("it returns a tensor that was moved from");
    results.push_back(std::move(*static_cast<at::Tensor*>(owner)));
  }

  int gpu = -1;
  std::vector<at::Tensor> results, written;

 private:
  static TensorView view(const at::Tensor& tensor) {
    return {tensor.data_ptr(),
            static_cast<DType>(tensor.scalar_type()),
            static_cast<int32_t>(tensor.get_device()),
            static_cast<int32_t>(tensor.dim()),
            tensor.sizes().data(),
            tensor.strides().data()};
  }

  TorchPlatform& platform_;
  std::vector<detail::Argument> arguments_;
  std::deque<at::Tensor> owned_;
};

class NativeKernels {
 public:
  // `loader(key)` returns the address of a kernel's entry.
  void set_loader(PyObject* loader) { loader_ = Py_NewRef(loader); }

  void call(TorchPlatform& platform, torch::jit::Stack& stack) {
    constexpr size_t kArguments = 10;
    c10::ArrayRef<c10::IValue> packed = torch::jit::last(stack, kArguments);
    const std::string& label = packed[1].toStringRef();
    TorchNativeCall call(platform, packed);
    c10::OptionalDeviceGuard guard;
    if (call.gpu >= 0) guard.reset_device(platform.device(call.gpu));
    Entry entry = find(packed[0].toStringRef());
    try {
      entry(call, packed[2].toInt());
    } catch (const std::invalid_argument& error) {
      TORCH_CHECK_TYPE(false, label, ": ", error.what());
    }

    // dtype, device and rank for each result; its sizes and then its strides are in `shapes`
    std::vector<int64_t> wanted = packed[8].toIntVector(), shapes = packed[9].toIntVector();
    call.results.insert(call.results.end(), call.written.begin(), call.written.end());
    TORCH_CHECK(3 * call.results.size() == wanted.size(), label, " returns ", call.results.size() - call.written.size(),
                " tensors, not ", wanted.size() / 3 - call.written.size());
    const int64_t *kind = wanted.data(), *shape = shapes.data();
    for (const at::Tensor& result : call.results) {
      c10::IntArrayRef sizes(shape, kind[2]);
      auto dtype = static_cast<c10::ScalarType>(kind[0]);
      TORCH_CHECK(
          result.sizes() == sizes && result.scalar_type() == dtype && result.device() == platform.device(kind[1]),
          label, " returns ", result.scalar_type(), result.sizes(), " on ", result.device(), ", not ", dtype, sizes,
          " on ", platform.device(kind[1]));
      shape += 2 * kind[2];
      kind += 3;
    }
    torch::jit::drop(stack, kArguments);
    stack.emplace_back(std::move(call.results));
  }

 private:
  using Entry = void (*)(detail::NativeCall&, int required);

  Entry find(const std::string& key) {
    {
      std::lock_guard lock(mutex_);
      if (auto found = entries_.find(key); found != entries_.end()) return found->second;
    }
    WithGil gil;
    void* address = PyLong_AsVoidPtr(call_method(loader_, "__call__", "s", key.c_str()).get());
    std::lock_guard lock(mutex_);
    return entries_[key] = reinterpret_cast<Entry>(address);
  }

  PyObject* loader_ = nullptr;
  std::mutex mutex_;
  std::unordered_map<std::string, Entry> entries_;
};

}  // namespace ix
