// Calls the native kernels that a package carries. inductor_ext/inductor/foreign.py says how arguments are packed.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <list>
#include <map>
#include <mutex>

#include "backend.h"

// Its names would clash with the host's.
#define ix ix_native
#include <inductor_ext/native.h>
#undef ix

namespace ix {

class PackageNativeCall final : public ix_native::detail::NativeCall {
  using Argument = ix_native::detail::Argument;

 public:
  static std::vector<Value> run(std::vector<Value>& packed) {
    PackageNativeCall call(packed);
    std::string label = packed[1].text;
    entry(packed[0].text)(call, packed[2].word);
    std::vector<Value>& results = call.results_;
    for (Tensor& each : call.written_) results.push_back(Value::of(std::move(each)));
    if (3 * results.size() != packed[8].items.size())
      throw std::runtime_error(label + " returns another number of tensors");
    return {{kList, 0, nullptr, {}, std::move(results)}};  // whose layouts the Program checks
  }

  void* allocate(ix_native::TensorView& wanted, bool zeroed) override {
    std::vector<Word> sizes(wanted.sizes, wanted.sizes + wanted.rank);
    Tensor& tensor = owned_.emplace_back(
        backend::allocate({nullptr, nullptr, int(wanted.dtype), wanted.device, sizes, contiguous_strides(sizes)}));
    if (zeroed && tensor.device >= 0) place.gpu->zero(tensor.data, tensor.nbytes(), place.stream);
    if (zeroed && tensor.device < 0) std::fill_n(tensor.data, tensor.nbytes(), 0);
    wanted = view(tensor);
    return &tensor;
  }

  void release(void* owner) override { static_cast<Tensor*>(owner)->owner.reset(); }

  void give(void* owner) override {
    if (!owner) throw std::invalid_argument("a native kernel returns a tensor that was moved from");
    results_.push_back(Value::of(std::move(*static_cast<Tensor*>(owner))));
  }

 private:
  using Entry = void (*)(NativeCall&, int required);

  explicit PackageNativeCall(std::vector<Value>& packed) {
    auto tensors = packed[4].items.begin(), integers = packed[5].items.begin();
    auto reals = packed[6].items.begin(), strings = packed[7].items.begin();
    for (const char* kind = packed[3].text; *kind; ++kind) {
      Argument& argument = arguments_.emplace_back();
      argument.kind = static_cast<Argument::Kind>(*kind == 'w' ? 't' : *kind);
      if (*kind == 'w') {
        const Tensor& original = tensors++->tensor;
        argument.tensor = view(written_.emplace_back(contiguous_copy(original, original.device)));
      } else if (*kind == 't') {
        argument.tensor = view(tensors++->tensor);
      } else if (*kind == 'f') {
        argument.real = reals++->real();
      } else if (*kind == 's') {
        argument.text = strings++->text;
      } else if (*kind != 'n') {
        argument.integer = integers++->word;
      }
    }
    begin = arguments_.data();
    end = begin + arguments_.size();
    stream = place.stream;
  }

  static ix_native::TensorView view(const Tensor& tensor) {
    return {tensor.data,
            ix_native::DType(tensor.dtype),
            std::max(tensor.device, kCpu),
            int32_t(tensor.sizes.size()),
            tensor.sizes.data(),
            tensor.strides.data()};
  }

  // The file stays open, because the loader knows a library by its path.
  static Entry entry(const std::string& key) {
    static std::mutex mutex;
    static auto& entries = *new std::map<std::string, Entry>;
    std::lock_guard lock(mutex);
    Entry& found = entries[key];
    for (const NativeInfo& info : package.natives) {
      if (found || info.key != key) continue;
      int file = memfd_create("inductor_ext native kernel", MFD_CLOEXEC);
      if (file < 0 || write(file, info.image, info.image_size) != info.image_size)
        throw std::runtime_error("a native kernel cannot be unpacked");
      found = reinterpret_cast<Entry>(symbol(("/proc/self/fd/" + std::to_string(file)).c_str(), "ix_kernel"));
    }
    return found;
  }

  std::vector<Argument> arguments_;
  std::list<Tensor> owned_, written_;
  std::vector<Value> results_;
};

}  // namespace ix
