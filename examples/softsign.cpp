// One source for the CPU, CUDA and HIP. It includes nothing of torch.
#include <inductor_ext/native.h>

#if defined(__CUDACC__) || defined(__HIPCC__)
__global__ void softsign_kernel(const float* x, float* y, int64_t count) {
  int64_t i = blockIdx.x * int64_t{256} + threadIdx.x;
  if (i < count) y[i] = x[i] / (1 + (x[i] < 0 ? -x[i] : x[i]));
}
#endif

ix::Tensor softsign(ix::TensorView x) {
  IX_CHECK(x.dtype == ix::DType::Float32 && x.is_contiguous(), "softsign takes contiguous floats");
  ix::Tensor y = ix::empty_like(x);
  const float* in = x.data<float>();
  float* out = y.data<float>();
#if defined(__CUDACC__) || defined(__HIPCC__)
  cudaStream_t stream = ix::current_stream();
  if (x.numel()) softsign_kernel<<<(x.numel() + 255) / 256, 256, 0, stream>>>(in, out, x.numel());
#else
  for (int64_t i = 0; i < x.numel(); ++i) out[i] = in[i] / (1 + (in[i] < 0 ? -in[i] : in[i]));
#endif
  return y;
}
