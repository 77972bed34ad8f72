// What a package needs of its surroundings. torch.cpp gets it from torch's C shim, and standalone.cpp from the driver.
#pragma once

#include <dlfcn.h>
#include <ix/device.h>
#include <ix/package.h>

#include <string>
#include <vector>

namespace ix {

struct DType {
  const char* name;
  int itemsize;
  int dlpack_code;
};

// By torch's numbering, as in codegen/dtypes.py.
inline DType describe(int dtype) {
  switch (dtype) {  // clang-format off
    case 0: return {"uint8", 1, 1};        case 1: return {"int8", 1, 0};        case 2: return {"int16", 2, 0};
    case 3: return {"int32", 4, 0};        case 4: return {"int64", 8, 0};       case 5: return {"float16", 2, 2};
    case 6: return {"float32", 4, 2};      case 7: return {"float64", 8, 2};     case 8: return {"complex32", 4, 5};
    case 9: return {"complex64", 8, 5};    case 10: return {"complex128", 16, 5};  case 11: return {"bool", 1, 6};
    case 15: return {"bfloat16", 2, 4};    case 23: return {"float8_e5m2", 1, 12};
    case 24: return {"float8_e4m3fn", 1, 10};    case 25: return {"float8_e5m2fnuz", 1, 13};
    case 26: return {"float8_e4m3fnuz", 1, 11};  case 27: return {"uint16", 2, 1};
    case 28: return {"uint32", 4, 1};      case 29: return {"uint64", 8, 1};     case 44: return {"float8_e8m0fnu", 1, 14};
    case 45: return {"float4_e2m1fn_x2", 1, 17};
  }  // clang-format on
  return {"of an unknown type", 1, -1};
}

constexpr int kByte = 0, kInt64 = 4, kFloat16 = 5, kFloat32 = 6, kFloat64 = 7, kBoolean = 11, kBFloat16 = 15;
constexpr int kOtherDevice = -4;

struct Tensor {
  std::shared_ptr<void> owner;  // null if the memory is the caller's, or the arena's
  char* data = nullptr;
  int dtype = kByte, device = kCpu;
  std::vector<Word> sizes, strides;

  Word itemsize() const { return describe(dtype).itemsize; }

  // From its first element to its last.
  Word nbytes() const {
    Word last = 0;
    for (size_t dim = 0; dim < sizes.size(); ++dim) {
      if (sizes[dim] <= 0) return 0;
      last += (sizes[dim] - 1) * strides[dim];
    }
    return (last + 1) * itemsize();
  }

  Tensor bytes() const { return {owner, data, kByte, device, {nbytes()}, {1}}; }

  bool overlaps(const Tensor& other) const {
    return device == other.device && nbytes() && other.nbytes() && data < other.data + other.nbytes() &&
           other.data < data + nbytes();
  }

  bool has_strides(const std::vector<Word>& wanted) const {
    for (size_t dim = 0; dim < sizes.size(); ++dim) {
      if (sizes[dim] > 1 && strides[dim] != wanted[dim]) return false;
    }
    return true;
  }
};

inline std::vector<Word> contiguous_strides(const std::vector<Word>& sizes) {
  std::vector<Word> strides(sizes.size(), 1);
  for (size_t dim = sizes.size(); dim-- > 1;) strides[dim - 1] = strides[dim] * std::max<Word>(sizes[dim], 1);
  return strides;
}

struct Value {
  Tag tag = kNone;
  Word word = 0;  // an integer, a bool, a device, or the bits of a float
  const char* text = nullptr;
  Tensor tensor;
  std::vector<Value> items;

  static Value of(Tensor tensor) { return {kTensor, 0, nullptr, std::move(tensor)}; }
  double real() const { return tag == kFloat ? from_bits(word) : word; }
};

inline void* symbol(const char* library, const char* name) {
  void* handle = dlopen(library, RTLD_NOW | RTLD_LOCAL);
  void* found = handle ? dlsym(handle, name) : nullptr;
  if (!found)
    throw std::runtime_error(std::string("this package needs ") + name + " from " + library + ": " + dlerror());
  return found;
}

// The GPU, if any, and the stream of the call that this thread is in.
struct Place {
  Device* gpu = nullptr;
  int index = kCpu;
  void* stream = nullptr;
};
inline thread_local Place place;

namespace backend {

// The fields of `like` but its memory.
Tensor allocate(Tensor like);
// The sizes and the dtype are the same.
void copy(const Tensor& target, const Tensor& source);
std::vector<Value> call(const CallInfo& info, std::vector<Value>& arguments);
// Until the result is dropped, ops go to `place`.
std::shared_ptr<void> enter();

}  // namespace backend

inline Tensor allocate_bytes(Word bytes, int device) {
  return backend::allocate({nullptr, nullptr, kByte, device, {std::max<Word>(bytes, 0)}, {1}});
}

inline Tensor contiguous_copy(const Tensor& source, int device) {
  Tensor copy =
      backend::allocate({nullptr, nullptr, source.dtype, device, source.sizes, contiguous_strides(source.sizes)});
  backend::copy(copy, source);
  return copy;
}

}  // namespace ix
