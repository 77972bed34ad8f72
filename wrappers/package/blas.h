// Matrix products through cuBLAS, which is opened only if a package has one that is not a kernel of its own.
#pragma once

#include <map>
#include <mutex>

#include "backend.h"

namespace ix {

class Blas {
 public:
  // out = a b, for matrices or batches of them.
  static void multiply(const Tensor& a, const Tensor& b, const Tensor& out) {
    static Blas& blas = *new Blas;
    size_t row = out.sizes.size() - 2, column = row + 1;
    if (!out.nbytes()) return;
    if (!a.nbytes()) return place.gpu->zero(out.data, out.nbytes(), place.stream);
    Operand result(out);
    if (result.transposed) return multiply(turned(b), turned(a), turned(out));
    if (!result.stride) {
      Tensor dense =
          backend::allocate({nullptr, nullptr, out.dtype, out.device, out.sizes, contiguous_strides(out.sizes)});
      multiply(a, b, dense);
      return backend::copy(out, dense);
    }
    // cuBLAS reads rows as columns, so it is asked for the transpose of the result.
    Operand first(b), second(a);
    if (!first.stride) return multiply(a, contiguous_copy(b, b.device), out);
    if (!second.stride) return multiply(contiguous_copy(a, a.device), b, out);
    bool wide = out.dtype == kFloat64;
    int type = wide ? 1 : out.dtype == kFloat32 ? 0 : out.dtype == kFloat16 ? 2 : 14;
    int compute = wide ? kCompute64 : type == 0 && package.tf32 ? kComputeTf32 : kCompute32;
    static const float singles[] = {1, 0};
    static const double doubles[] = {1, 0};
    const void *one = wide ? static_cast<const void*>(doubles) : singles,
               *zero = wide ? static_cast<const void*>(doubles + 1) : singles + 1;
    std::lock_guard lock(blas.mutex_);
    check(blas.gemm_(blas.handle(), first.transposed, second.transposed, out.sizes[column], out.sizes[row],
                     a.sizes[column], one, b.data, type, first.stride, row ? b.strides[0] : 0, a.data, type,
                     second.stride, row ? a.strides[0] : 0, zero, out.data, type, result.stride,
                     row ? out.strides[0] : 0, row ? out.sizes[0] : 1, compute, -1));
  }

 private:
  static constexpr int kCompute32 = 68, kCompute64 = 70, kComputeTf32 = 77;

  struct Operand {
    bool transposed = false;
    Word stride = 0;  // between rows, or between columns if transposed; zero if neither is contiguous

    explicit Operand(const Tensor& x) {
      Word rows = x.sizes.end()[-2], columns = x.sizes.back(), down = x.strides.end()[-2], along = x.strides.back();
      if ((along == 1 || columns == 1) && (down >= columns || rows == 1)) {
        stride = rows == 1 ? columns : down;
      } else if ((down == 1 || rows == 1) && (along >= rows || columns == 1)) {
        transposed = true;
        stride = columns == 1 ? rows : along;
      }
    }
  };

  static Tensor turned(Tensor x) {
    std::swap(x.sizes.back(), x.sizes.end()[-2]);
    std::swap(x.strides.back(), x.strides.end()[-2]);
    return x;
  }

  static void check(int status) {
    if (status) throw std::runtime_error("cuBLAS failed with status " + std::to_string(status));
  }

  template <class Function>
  static Function look_up(const char* name) {
    return reinterpret_cast<Function>(
        symbol(dlopen("libcublas.so.13", RTLD_LAZY) ? "libcublas.so.13" : "libcublas.so.12", name));
  }

  // A handle has a workspace, which two streams must not share.
  void* handle() {
    void*& found = handles_[{place.index, place.stream}];
    if (!found) {
      check(look_up<int (*)(void**)>("cublasCreate_v2")(&found));
      check(look_up<int (*)(void*, void*)>("cublasSetStream_v2")(found, place.stream));
    }
    return found;
  }

  int (*gemm_)(void*, int, int, Word, Word, Word, const void*, const void*, int, Word, Word, const void*, int, Word,
               Word, const void*, void*, int, Word, Word, Word, int,
               int) = look_up<decltype(gemm_)>("cublasGemmStridedBatchedEx_64");
  std::mutex mutex_;
  std::map<std::pair<int, void*>, void*> handles_;
};

}  // namespace ix
