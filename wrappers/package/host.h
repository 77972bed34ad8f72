// One call's values, behind the Host interface.
#pragma once

#include <cstring>

#include "native.h"

namespace ix {

inline std::string device_name(int device) {
  return device >= 0                                 ? "cuda:" + std::to_string(device)
         : device == kOtherDevice || device == kMeta ? "another device"
                                                     : "cpu";
}

inline std::string layout_name(const Tensor& tensor) {
  std::string sizes;
  for (Word size : tensor.sizes) sizes += (sizes.empty() ? "" : ", ") + std::to_string(size);
  return describe(tensor.dtype).name + ("[" + sizes + "] on ") + device_name(tensor.device);
}

// A Program knows one GPU, as number 0.
inline int placed(Word device) { return device >= 0 ? place.index : device; }

class PackageHost final : public Host {
 public:
  explicit PackageHost(const std::vector<const CallInfo*>& calls)
      : data(ix_program.slots), calls_(calls), slots_(ix_program.slots) {}

  void borrow(int slot, const Value& value) { hold(slot, {std::shared_ptr<void>(), &value}); }

  void allocate(int slot, Word bytes, int device) override {
    hold(slot, Value::of(allocate_bytes(bytes, placed(device))));
  }

  void release(int slot) override { slots_[slot].reset(); }

  void expect(const char* label, const Word* words) override {
    bool aligned = *words++, write_back = *words++;
    Word slot = words[0], rank = words[5];
    const Word *sizes = words + 6, *strides = sizes + rank;
    const Tensor& actual = slots_[slot]->tensor;
    bool fits = slots_[slot]->tag == kTensor && actual.dtype == words[2] &&
                std::max(actual.device, kCpu) == std::max(placed(words[3]), kCpu) &&
                std::equal(sizes, strides, actual.sizes.begin(), actual.sizes.end());
    bool same_strides = fits;
    for (Word dim = 0; fits && dim < rank; ++dim)
      same_strides &= sizes[dim] <= 1 || actual.strides[dim] == strides[dim];
    if (same_strides && !(aligned && reinterpret_cast<Word>(actual.data) % 16)) return;
    Tensor wanted{nullptr, nullptr, int(words[2]), placed(words[3]), {sizes, strides}, {strides, strides + rank}};
    if (!fits)
      throw std::runtime_error(label + (" should be " + layout_name(wanted)) + ", but is " + layout_name(actual));
    if (!actual.nbytes()) return;
    wanted = backend::allocate(wanted);
    same_strides ? backend::copy(wanted.bytes(), actual.bytes()) : backend::copy(wanted, actual);
    if (write_back) write_backs_.emplace_back(actual, wanted);
    hold(slot, Value::of(std::move(wanted)));
  }

  Word measure(int slot, Measure what, int dim) override {
    const Tensor& tensor = slots_[slot]->tensor;
    return what == Measure::offset ? 0 : (what == Measure::size ? tensor.sizes : tensor.strides).at(dim);
  }

  Word int_item(const Word* view) override {
    Value item = read(tensor(view));
    return item.tag == kFloat ? Word(item.real()) : item.word;
  }

  double float_item(const Word* view) override { return read(tensor(view)).real(); }

  void op(int index, const Word* words) override {
    const CallInfo& info = *calls_[index];
    std::vector<Value> arguments;
    for (const char* letter = info.arguments; *letter; ++letter) {
      if (*letter != '?' && *letter != '[') arguments.push_back(value(words));
    }
    bool is_native = std::strncmp(info.name, "inductor_ext::", 14) == 0;
    std::vector<Value> results = is_native ? PackageNativeCall::run(arguments) : backend::call(info, arguments);
    for (Word count = *words++; count > 0; --count, words += 3) {
      hold(words[0], words[2] < 0 ? results.at(words[1]) : results.at(words[1]).items.at(words[2]));
    }
  }

  void bind(int count, const Word* words) override {
    const Word* slots = words;
    std::vector<Value> values;
    for (words += count; values.size() < static_cast<size_t>(count);) values.push_back(value(words));
    for (Value& each : values) hold(*slots++, std::move(each));
  }

  void output(int count, const Word* words) override {
    for (auto& [original, copy] : write_backs_) backend::copy(original, copy);
    while (outputs.size() < static_cast<size_t>(count)) {
      if (*words != kEarlierOutput) {
        outputs.push_back(as_tensor(value(words)));
        continue;
      }
      outputs.push_back(Value(outputs[words[1]]));
      words += 2;
    }
  }

  [[noreturn]] void fail(const char* message, int count, const Word* values) override {
    fail_check(message, count, values);
  }

  std::vector<char*> data;
  std::vector<Value> outputs;  // tensors, or none

 private:
  void hold(Word slot, std::shared_ptr<const Value> value) {
    data[slot] = value->tensor.data;
    slots_[slot] = std::move(value);
  }
  void hold(Word slot, Value value) { hold(slot, std::make_shared<const Value>(std::move(value))); }

  Value tensor(const Word*& words) {
    const Word *view = words, *sizes = view + 6, *strides = sizes + view[5];
    words = strides + view[5];
    const auto& held = slots_[view[0]];
    if (view[4]) return *held;
    return Value::of({held ? held->tensor.owner : nullptr,
                      data[view[0]] + view[1],
                      int(view[2]),
                      placed(view[3]),
                      {sizes, strides},
                      {strides, words}});
  }

  Value value(const Word*& words) {
    switch (Tag tag = Tag(*words++)) {
      case kNone:
        return {};
      case kTensor:
        return tensor(words);
      case kString:
        return {tag, 0, ix_program.strings.data[*words++]};
      case kDevice:
        return {tag, placed(*words++)};
      case kNumberAsTensor:
        return as_tensor(value(words));
      case kList: {
        Value list{tag};
        for (Word count = *words++; count > 0; --count) list.items.push_back(value(words));
        return list;
      }
      default:
        return {tag, *words++};
    }
  }

  static Value as_tensor(Value number) {
    if (number.tag == kTensor || number.tag == kNone) return number;
    Tensor tensor = backend::allocate({nullptr, nullptr,
                                       number.tag == kFloat  ? kFloat64
                                       : number.tag == kBool ? kBoolean
                                                             : kInt64});
    std::memcpy(tensor.data, &number.word, tensor.itemsize());
    return Value::of(std::move(tensor));
  }

  static Value read(const Value& source) {
    if (source.tag != kTensor) return source;
    const Tensor& tensor = source.tensor;
    Word bits = 0, width = 8 * tensor.itemsize();
    if (tensor.device >= 0) {
      place.gpu->copy(&bits, tensor.data, tensor.itemsize(), place.stream);
      place.gpu->synchronize(place.stream);
    } else {
      std::memcpy(&bits, tensor.data, tensor.itemsize());
    }
    switch (tensor.dtype) {
      case kFloat64:
        return {kFloat, bits};
      case kFloat32:
      case kBFloat16: {
        float real;
        bits <<= 32 - width;
        std::memcpy(&real, &bits, sizeof real);
        return {kFloat, fp64_bits(real)};
      }
      case kFloat16: {
        Word exponent = bits >> 10 & 31, fraction = bits & 1023;
        double size = exponent == 31 ? (fraction ? __builtin_nan("") : __builtin_inf())
                                     : __builtin_ldexp(fraction + 1024 * !!exponent, std::max<Word>(exponent, 1) - 25);
        return {kFloat, fp64_bits(bits >> 15 ? -size : size)};
      }
    }
    bool is_signed = describe(tensor.dtype).dlpack_code == 0;
    return {kInt, is_signed ? op::lshift(bits, 64 - width) >> (64 - width) : bits};
  }

  const std::vector<const CallInfo*>& calls_;
  std::vector<std::shared_ptr<const Value>> slots_;
  std::vector<std::pair<Tensor, Tensor>> write_backs_;
};

}  // namespace ix
