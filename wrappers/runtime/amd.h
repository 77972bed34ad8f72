// What HIP does differently from CUDA, beyond its names. nvidia.h has the same functions.
#pragma once

#include "driver.h"

namespace ix::vendor {

// HIP gives each update of a node new argument memory, and frees that only with the graph.
constexpr size_t kRepointsPerRecording = 1 << 16;

struct TensorMap {};

inline void* encode(const Driver&, TensorMap&, Word, const Word*) {
  throw std::runtime_error("AMD GPUs have no tensor maps");
}

inline void prepare(const Driver&, const KernelInfo&, hipFunction_t) {}  // shared memory needs no opting in

// HIP counts an axis's threads in 32 bits.
inline Word grid_limit(const KernelInfo& info, int axis) {
  return axis ? INT32_MAX : std::min<Word>(INT32_MAX, UINT32_MAX / info.threads);
}

inline hipError_t launch(const Driver& driver, const KernelInfo& info, hipFunction_t function, const unsigned* grid,
                         void** arguments, hipStream_t stream, bool) {
  return driver.hipModuleLaunchKernel(function, grid[0], grid[1], grid[2], info.threads, 1, 1, info.shared_bytes,
                                      stream, arguments, nullptr);
}

// `func` takes a module's function as well as a host one.
inline hipKernelNodeParams node(const KernelInfo& info, hipFunction_t function, const unsigned* grid,
                                void** arguments) {
  hipKernelNodeParams params{};
  params.func = function;
  params.gridDim = dim3(grid[0], grid[1], grid[2]);
  params.blockDim = dim3(info.threads);
  params.sharedMemBytes = info.shared_bytes;
  params.kernelParams = arguments;
  return params;
}

inline bool can_append(const KernelInfo&) { return false; }  // its graphs are always captured
inline hipGraphNode_t append(const Driver&, hipGraph_t&, const hipKernelNodeParams&, hipGraphNode_t, bool) {
  return {};
}

}  // namespace ix::vendor
