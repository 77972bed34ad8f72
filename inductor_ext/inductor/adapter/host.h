// One call's tensors: torch's allocator, dispatcher and errors behind the Host interface. Runs without the GIL.
#pragma once

#include <ATen/ScalarOps.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include "platform.h"

namespace ix {

using OpHandles = std::vector<std::optional<c10::OperatorHandle>>;

struct View {
  Word slot, offset;
  c10::ScalarType dtype;
  Word device;
  bool whole;
  c10::IntArrayRef sizes, strides;

  static View read(const Word*& words) {
    const Word* w = words;
    size_t rank = w[5];
    words += 6 + 2 * rank;
    return {w[0], w[1], static_cast<c10::ScalarType>(w[2]), w[3], w[4] != 0, {w + 6, rank}, {w + 6 + rank, rank}};
  }

  Word nbytes() const {
    Word last = 0;
    for (size_t dim = 0; dim < sizes.size(); ++dim) {
      if (sizes[dim] == 0) return 0;
      last += (sizes[dim] - 1) * strides[dim];
    }
    return (last + 1) * c10::elementSize(dtype);
  }
};

class TorchHost final : public Host {
 public:
  struct Output {
    c10::IValue value;
    int input = -1;    // the caller's own object
    int earlier = -1;  // the same object as another output
  };

  TorchHost(TorchPlatform& platform, const Program& program, const OpHandles& ops)
      : data(program.slots), platform_(platform), program_(program), ops_(ops), slots_(program.slots) {}

  // The caller keeps a borrowed tensor alive. Taking a reference to one that Python also holds would take the GIL.
  void borrow(int slot, c10::TensorImpl* tensor) {
    slots_[slot].tensor = tensor;
    slots_[slot].borrowed = true;
    locate(slot);
  }

  void hold(int slot, c10::IValue value) {
    Slot& held = slots_[slot];
    held.owner = std::move(value);
    held.tensor = held.owner.isTensor() ? held.owner.unsafeToTensorImpl() : nullptr;
    locate(slot);
  }

  void allocate(int slot, Word bytes, int device) override {
    TORCH_CHECK(bytes >= 0, "Trying to create a tensor with a negative dimension");
    c10::OptionalDeviceGuard guard;
    if (device >= 0 && device != program_.device) guard.reset_device(platform_.device(device));
    c10::Storage storage(c10::Storage::use_byte_size_t(), bytes, platform_.allocator(device), /*resizable=*/true);
    data[slot] = static_cast<char*>(storage.mutable_data());
    slots_[slot] = {nullptr, std::move(storage)};
  }

  void release(int slot) override { slots_[slot] = {}; }

  void expect(const char* label, const Word* words) override {
    bool aligned = *words++, write_back = *words++;
    View view = View::read(words);
    c10::TensorImpl* actual = slots_[view.slot].tensor;
    TORCH_CHECK(actual && actual->has_storage(), label, " should be a dense tensor");
    c10::Device device = platform_.device(view.device);
    TORCH_CHECK(actual->sizes() == view.sizes && actual->dtype() == view.dtype && actual->device() == device, label,
                " should be ", view.dtype, view.sizes, " on ", device, ", but is ", actual->dtype().toScalarType(),
                actual->sizes(), " on ", actual->device());
    bool same_strides = true;
    c10::IntArrayRef strides = actual->strides();
    for (size_t dim = 0; dim < strides.size(); ++dim) {
      same_strides &= view.sizes[dim] <= 1 || strides[dim] == view.strides[dim];
    }
    if (actual->is_empty() || (same_strides && !(aligned && reinterpret_cast<Word>(data[view.slot]) % 16))) return;
    relayout(view, same_strides, write_back);
  }

  Word measure(int slot, Measure what, int dim) override {
    c10::TensorImpl* tensor = slots_[slot].tensor;
    TORCH_CHECK(tensor, "a size was asked of something that is not a tensor");
    if (what == Measure::offset) return tensor->storage_offset();
    return (what == Measure::size ? tensor->sizes() : tensor->strides()).at(dim);
  }

  Word int_item(const Word* view) override {
    c10::Scalar value = item(View::read(view));
    return value.type() == c10::kUInt64 ? value.toUInt64() : value.toLong();
  }

  double float_item(const Word* view) override { return item(View::read(view)).toDouble(); }

  void op(int index, const Word* words) override {
    const OpInfo& info = program_.ops.data[index];
    bool library = info.kind == OpKind::library;
    // A custom op may be defined anew between calls, which leaves an old handle dangling.
    c10::OperatorHandle handle = ops_[index] ? *ops_[index] : find(info);
    torch::jit::Stack stack;
    stack.reserve(handle.schema().arguments().size());
    touched_.clear();
    for (const c10::Argument& argument : handle.schema().arguments()) {
      stack.push_back(value(words, argument.type(), library));
    }
    count(platform_.counters.ops);
    if (library) {
      at::AutoDispatchBelowADInplaceOrView below_autograd;
      handle.callBoxed(stack);
    } else {
      count(platform_.counters.python_ops, info.kind == OpKind::python);
      handle.callBoxed(stack);
      for (Word slot : touched_) locate(slot);  // the op may have resized or replaced an operand's storage
    }
    for (Word results = *words++; results > 0; --results, words += 3) {
      c10::IValue& result = stack.at(words[1]);
      hold(words[0], words[2] < 0 ? result : result.toListRef().at(words[2]));
    }
  }

  void bind(int count, const Word* words) override {
    const Word* slots = words;
    std::vector<c10::IValue> values;
    for (words += count; values.size() < static_cast<size_t>(count);) values.push_back(value(words));
    for (c10::IValue& each : values) hold(*slots++, std::move(each));
  }

  void output(int count, const Word* words) override {
    for (auto& [original, copy] : write_backs_) {
      at::AutoDispatchBelowADInplaceOrView below_autograd;
      original.copy_(copy);
    }
    outputs.resize(count);
    for (Output& output : outputs) {
      const Word* rest = words + 1;
      if (*words == kEarlierOutput) {
        output.earlier = *rest;
        words += 2;
      } else if (*words == kTensor && View::read(rest).whole && is_callers(words[1])) {
        output.input = words[1];
        words = rest;
      } else {
        output.value = value(words);
      }
    }
  }

  [[noreturn]] void fail(const char* message, int count, const Word* values) override {
    fail_check(message, count, values);
  }

  static c10::OperatorHandle find(const OpInfo& info) {
    return c10::Dispatcher::singleton().findSchemaOrThrow(info.name, info.overload);
  }

  static at::Tensor share(c10::TensorImpl* tensor) {
    return at::Tensor(c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim_copy(tensor));
  }

  std::vector<char*> data;
  std::vector<Output> outputs;

 private:
  struct Slot {
    c10::TensorImpl* tensor = nullptr;
    c10::IValue owner;  // the tensor, a block's storage, or a number
    bool borrowed = false;
  };

  // An input that is neither a tensor nor a number, such as a device mesh, is only handed on.
  bool is_callers(size_t slot) const {
    return slots_[slot].borrowed || (slot < program_.inputs.size && slots_[slot].owner.isNone());
  }

  static at::Tensor make(c10::Storage storage, c10::DispatchKeySet keys, const View& view, Word byte_offset) {
    at::Tensor tensor =
        at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, c10::scalarTypeToTypeMeta(view.dtype));
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(view.sizes, view.strides, byte_offset / tensor.itemsize());
    return tensor;
  }

  c10::DispatchKeySet keys(const View& view) const {
    return c10::DispatchKeySet(c10::computeDispatchKey(view.dtype, c10::kStrided, platform_.device(view.device)));
  }

  void locate(Word slot) {
    Slot& held = slots_[slot];
    if (held.tensor && held.tensor->has_storage()) {
      data[slot] = static_cast<char*>(held.tensor->mutable_data());
    } else if (held.owner.isStorage()) {
      data[slot] = static_cast<char*>(held.owner.toStorage().mutable_data());
    }
  }

  // Owns nothing: for an op that keeps no operand.
  at::Tensor transient(const View& view, char* address) const {
    c10::Storage storage(c10::Storage::use_byte_size_t(), view.nbytes(),
                         c10::DataPtr(address, platform_.device(view.device)));
    return make(std::move(storage), keys(view), view, 0);
  }

  c10::IValue tensor(const View& view, bool for_library) {
    const Slot& held = slots_[view.slot];
    if (for_library || (!view.whole && !held.tensor && held.owner.isNone())) {
      return transient(view, data[view.slot] + view.offset);
    }
    touched_.push_back(view.slot);
    if (view.whole) return held.tensor ? share(held.tensor) : held.owner;
    if (!held.tensor) return make(held.owner.toStorage(), keys(view), view, view.offset);
    Word start = held.tensor->storage_offset() * held.tensor->itemsize();
    c10::DispatchKeySet lazy =
        held.tensor->key_set() & c10::DispatchKeySet({c10::DispatchKey::Conjugate, c10::DispatchKey::Negative});
    return make(held.tensor->storage(), keys(view) | lazy, view, start + view.offset);
  }

  c10::IValue value(const Word*& words, const c10::TypePtr& type = nullptr, bool for_library = false) {
    switch (*words++) {
      case kNone:
        return {};
      case kTensor:
        return tensor(View::read(words), for_library);
      case kInt:
        return *words++;
      case kFloat:
        return from_bits(*words++);
      case kBool:
        return *words++ != 0;
      case kComplex:
        words += 2;
        return c10::complex<double>(from_bits(words[-2]), from_bits(words[-1]));
      case kString:
        return program_.strings.data[*words++];
      case kDevice:
        return platform_.device(*words++);
      case kNumberAsTensor:
        return at::native::wrapped_scalar_tensor(value(words).toScalar());
      case kUndefinedTensor:
        ++words;
        return at::Tensor();
      case kList: {
        c10::TypePtr element =
            (type->kind() == c10::OptionalType::Kind ? type->containedType(0) : type)->containedType(0);
        c10::impl::GenericList list(element);
        for (Word count = *words++; count > 0; --count) list.push_back(value(words, element, for_library));
        return list;
      }
    }
    TORCH_INTERNAL_ASSERT(false, "unknown tag ", words[-1]);
  }

  c10::Scalar item(const View& view) {
    c10::IValue source = tensor(view, false);
    return source.isTensor() ? source.toTensor().item() : source.toScalar();
  }

  // Copies a tensor to aligned memory, in the view's layout. With equal strides the bytes are copied as they lie,
  // which also serves a tensor whose elements overlap.
  void relayout(const View& view, bool same_strides, bool write_back) {
    at::AutoDispatchBelowADInplaceOrView below_autograd;
    at::Tensor original = share(slots_[view.slot].tensor);
    char* source = data[view.slot];
    Word bytes = view.nbytes(), one = 1;
    bool borrowed = slots_[view.slot].borrowed;
    allocate(view.slot, bytes, view.device);
    at::Tensor copy = make(slots_[view.slot].owner.toStorage(), keys(view), view, 0);
    if (same_strides) {
      View flat{view.slot, 0, c10::kByte, view.device, false, {&bytes, 1}, {&one, 1}};
      transient(flat, data[view.slot]).copy_(transient(flat, source));
    } else {
      copy.copy_(original);
    }
    if (write_back) write_backs_.emplace_back(std::move(original), copy);
    hold(view.slot, std::move(copy));
    slots_[view.slot].borrowed = borrowed;
  }

  TorchPlatform& platform_;
  const Program& program_;
  const OpHandles& ops_;
  std::vector<Slot> slots_;
  std::vector<Word> touched_;
  std::vector<std::pair<at::Tensor, at::Tensor>> write_backs_;
};

}  // namespace ix
