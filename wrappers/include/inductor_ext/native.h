// The one header of a native override. It needs C++17, and nothing of torch.
//
//   ix::Tensor twice(ix::TensorView x) {
//     IX_CHECK(x.dtype == ix::DType::Float32 && x.is_contiguous(), "x must be contiguous floats");
//     ix::Tensor y = ix::empty_like(x);
//     for (int64_t i = 0; i < x.numel(); ++i) y.data<float>()[i] = 2 * x.data<float>()[i];
//     return y;
//   }
//
// A parameter is a TensorView, a number, a bool, a DType, a std::string, or a std::vector or std::optional of those.
// The result is a Tensor, a std::tuple or std::vector of them, or void.
#pragma once

#include <cstdint>
#include <optional>
#include <sstream>
#include <stdexcept>
#include <string>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

// Raises a RuntimeError in Python, with this file and line and whatever follows the condition.
#define IX_CHECK(condition, ...)                                                         \
  do {                                                                                   \
    if (!(condition)) ::ix::detail::fail(__FILE__, __LINE__, #condition, ##__VA_ARGS__); \
  } while (false)

namespace ix {

enum class DType : int32_t {
  UInt8,
  Int8,
  Int16,
  Int32,
  Int64,
  Float16,
  Float32,
  Float64,
  Complex32,
  Complex64,
  Complex128,
  Bool,
  BFloat16 = 15
};

// Memory that someone else owns. Sizes and strides count elements.
struct TensorView {
  void* pointer;
  DType dtype;
  int32_t device;  // a GPU's index, or -1 for the CPU
  int32_t rank;
  const int64_t* sizes;
  const int64_t* strides;

  template <class T>
  T* data() const {
    return static_cast<T*>(pointer);
  }
  int64_t size(int dim) const { return sizes[axis(dim)]; }
  int64_t stride(int dim) const { return strides[axis(dim)]; }

  int64_t numel() const {
    int64_t count = 1;
    for (int dim = 0; dim < rank; ++dim) count *= sizes[dim];
    return count;
  }

  bool is_contiguous() const {
    int64_t expected = 1;
    for (int dim = rank; dim-- > 0; expected *= sizes[dim]) {
      if (sizes[dim] > 1 && strides[dim] != expected) return numel() == 0;
    }
    return true;
  }

 private:
  int axis(int dim) const {
    if (dim < -rank || dim >= rank) throw std::out_of_range("a tensor has no dimension " + std::to_string(dim));
    return dim < 0 ? dim + rank : dim;
  }
};

namespace detail {

struct Argument {
  enum Kind : char {
    None = 'n',
    Tensor = 't',
    Int = 'i',
    Float = 'f',
    Bool = 'b',
    String = 's',
    Type = 'd',
    List = 'l'
  } kind;
  TensorView tensor;
  int64_t integer;  // also a bool, a dtype, or the number of a list's items, which follow it
  double real;
  const char* text;
};

// One call of a kernel, as its host sees it.
class NativeCall {
 public:
  const Argument* begin;
  const Argument* end;
  void* stream;
  // Fills in the view, and returns the owner.
  virtual void* allocate(TensorView& view, bool zeroed) = 0;
  virtual void release(void* owner) = 0;
  virtual void give(void* owner) = 0;
};

[[gnu::visibility("hidden")]] inline NativeCall*& current() {
  static thread_local NativeCall* call = nullptr;
  return call;
}

inline NativeCall& call() {
  if (!current()) throw std::logic_error("tensors and the stream exist only on the calling thread, during the call");
  return *current();
}

template <class... Parts>
[[noreturn]] void fail(const char* file, int line, const char* condition, const Parts&... parts) {
  std::ostringstream text;
  text << file << ":" << line << ": " << condition << " does not hold" << (sizeof...(parts) ? ": " : "");
  ((void)(text << parts), ...);
  throw std::runtime_error(text.str());
}

}  // namespace detail

// Memory from the host's allocator. It can be moved but not copied, and lives no longer than the call.
class Tensor : public TensorView {
 public:
  Tensor(const std::vector<int64_t>& shape, DType type, int device, bool zeroed)
      : TensorView{nullptr, type, device, static_cast<int32_t>(shape.size()), shape.data(), nullptr},
        owner_(detail::call().allocate(*this, zeroed)) {}
  Tensor(Tensor&& other) noexcept : TensorView(other), owner_(std::exchange(other.owner_, nullptr)) {}
  Tensor& operator=(Tensor&& other) noexcept {
    std::swap<TensorView>(*this, other);
    std::swap(owner_, other.owner_);
    return *this;
  }
  ~Tensor() {
    if (owner_ && detail::current()) detail::current()->release(owner_);
  }

  void* release() { return std::exchange(owner_, nullptr); }

 private:
  void* owner_;
};

// All three are contiguous.
inline Tensor empty(const std::vector<int64_t>& sizes, DType dtype, int device) {
  return {sizes, dtype, device, false};
}
inline Tensor zeros(const std::vector<int64_t>& sizes, DType dtype, int device) { return {sizes, dtype, device, true}; }
inline Tensor empty_like(const TensorView& x) { return empty({x.sizes, x.sizes + x.rank}, x.dtype, x.device); }

// Converts to cudaStream_t or hipStream_t.
struct Stream {
  void* handle;
  template <class T>
  operator T*() const {
    return static_cast<T*>(handle);
  }
};

inline Stream current_stream() { return {detail::call().stream}; }

namespace detail {

template <class T, template <class...> class Template>
constexpr bool is_a = false;
template <template <class...> class Template, class... Parts>
constexpr bool is_a<Template<Parts...>, Template> = true;

template <class T>
T take(const Argument*& next, int position) {
  auto expect = [&](bool matches, const char* wanted) {
    if (!matches)
      throw std::invalid_argument("parameter " + std::to_string(position) + " is " + wanted +
                                  ", but is given something else");
  };
  if (next == call().end) throw std::invalid_argument("it has more parameters than it is given arguments");
  if constexpr (is_a<T, std::optional>) {
    if (next->kind != Argument::None) return take<typename T::value_type>(next, position);
    ++next;
    return std::nullopt;
  } else {
    const Argument& argument = *next++;
    if constexpr (is_a<T, std::vector>) {
      expect(argument.kind == Argument::List, "a list");
      T items;
      for (int64_t count = argument.integer; count > 0; --count)
        items.push_back(take<typename T::value_type>(next, position));
      return items;
    } else if constexpr (std::is_same_v<T, TensorView>) {
      expect(argument.kind == Argument::Tensor, "a tensor");
      return argument.tensor;
    } else if constexpr (std::is_same_v<T, std::string>) {
      expect(argument.kind == Argument::String, "a string");
      return argument.text;
    } else if constexpr (std::is_same_v<T, DType>) {
      expect(argument.kind == Argument::Type, "a dtype");
      return static_cast<DType>(argument.integer);
    } else {
      static_assert(std::is_arithmetic_v<T>, "see the top of native.h for the types that a parameter can have");
      if (std::is_floating_point_v<T> && argument.kind == Argument::Float) return static_cast<T>(argument.real);
      expect(argument.kind == Argument::Int || argument.kind == Argument::Bool,
             std::is_integral_v<T> ? "an integer" : "a number");
      return static_cast<T>(argument.integer);
    }
  }
}

inline void give(Tensor& tensor) { call().give(tensor.release()); }
inline void give(std::vector<Tensor>& tensors) {
  for (Tensor& each : tensors) give(each);
}
template <class... Parts>
void give(std::tuple<Parts...>& parts) {
  std::apply([](auto&... each) { (give(each), ...); }, parts);
}

// Arguments beyond `required` are an op's defaults, which a function need not take.
template <class Result, class... Params>
void invoke(Result (*function)(Params...), NativeCall& host, int required) {
  struct Scope {
    NativeCall* outer;
    ~Scope() { current() = outer; }
  } scope{std::exchange(current(), &host)};
  if (static_cast<int>(sizeof...(Params)) < required) {
    throw std::invalid_argument("it has " + std::to_string(sizeof...(Params)) + " parameters, but is given " +
                                std::to_string(required) + " arguments");
  }
  [[maybe_unused]] const Argument* next = host.begin;
  [[maybe_unused]] int position = 0;
  std::tuple<std::decay_t<Params>...> arguments{take<std::decay_t<Params>>(next, ++position)...};
  if constexpr (std::is_void_v<Result>) {
    std::apply(function, arguments);
  } else {
    Result result = std::apply(function, arguments);
    give(result);
  }
}

}  // namespace detail
}  // namespace ix
