// The primitives of codegen/expr.py, with Python's meaning. Compiler builtins stand in for <cmath>, which would take
// longer to parse than a whole wrapper.
#pragma once

#include <stdint.h>

namespace ix {

using Word = int64_t;

struct ZeroDivision {};

inline double from_bits(Word bits) {
  double value;
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}

inline Word fp64_bits(double value) {
  Word bits;
  __builtin_memcpy(&bits, &value, sizeof bits);
  return bits;
}

inline Word fp32_bits(double value) {
  float narrow = static_cast<float>(value);
  uint32_t bits;
  __builtin_memcpy(&bits, &narrow, sizeof bits);
  return bits;
}

namespace op {

inline Word mod(Word a, Word b) {
  if (b == 0) throw ZeroDivision{};
  Word rest = b == -1 ? 0 : a % b;
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

inline double mod(double a, double b) {
  if (b == 0) throw ZeroDivision{};
  double rest = __builtin_fmod(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

inline Word floordiv(Word a, Word b) { return (a - mod(a, b)) / b; }
inline double floordiv(double a, double b) { return __builtin_round((a - mod(a, b)) / b); }

inline double truediv(double a, double b) {
  if (b == 0) throw ZeroDivision{};
  return a / b;
}

inline Word ipow(Word base, Word exponent) {
  Word result = 1;
  for (; exponent > 0; exponent >>= 1, base = exponent ? base * base : base) {
    if (exponent & 1) result *= base;
  }
  return result;
}

inline double round_decimal(double value, Word digits) {
  long double scale = __builtin_powl(10, digits);
  return static_cast<double>(__builtin_nearbyintl(value * scale) / scale);
}

// clang-format off
template <class T> T max(T a, T b) { return b > a ? b : a; }
template <class T> T min(T a, T b) { return b < a ? b : a; }
template <class T> T abs(T a) { return a <= 0 ? 0 - a : a; }
template <class A, class B> Word eq(A a, B b) { return a == b; }
template <class A, class B> Word ne(A a, B b) { return a != b; }
template <class A, class B> Word lt(A a, B b) { return a < b; }
template <class A, class B> Word le(A a, B b) { return a <= b; }
template <class A, class B> Word gt(A a, B b) { return a > b; }
template <class A, class B> Word ge(A a, B b) { return a >= b; }
template <class T> Word to_int(T a) { return static_cast<Word>(a); }
template <class T> Word floor(T a) { return to_int(a) - (a < to_int(a)); }
template <class T> Word ceil(T a) { return to_int(a) + (a > to_int(a)); }
// clang-format on

inline Word round_even(double a) { return to_int(__builtin_nearbyint(a)); }
inline double to_float(double a) { return a; }
inline Word lshift(Word a, Word b) { return static_cast<Word>(static_cast<uint64_t>(a) << b); }
inline Word rshift(Word a, Word b) { return a >> min<Word>(b, 63); }
inline Word bit_and(Word a, Word b) { return a & b; }
inline Word bit_or(Word a, Word b) { return a | b; }
inline Word bit_xor(Word a, Word b) { return a ^ b; }
inline double pow(double a, double b) { return __builtin_pow(a, b); }

#define IX_UNARY(name) \
  inline double name(double a) { return __builtin_##name(a); }
IX_UNARY(sqrt)
IX_UNARY(exp)
IX_UNARY(log)
IX_UNARY(log2)
IX_UNARY(sin)
IX_UNARY(cos)
IX_UNARY(tan)
IX_UNARY(sinh)
IX_UNARY(cosh)
IX_UNARY(tanh)
IX_UNARY(asin)
IX_UNARY(acos)
IX_UNARY(atan)
#undef IX_UNARY

}  // namespace op
}  // namespace ix
