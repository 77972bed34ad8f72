// The parts of a launch that only CUDA has. amd.h has the same functions.
#pragma once

#include "driver.h"

namespace ix::vendor {

constexpr size_t kRepointsPerRecording = SIZE_MAX;

struct alignas(128) TensorMap {
  CUtensorMap map;
};

// The driver wants the innermost dimension first, and the strides of the others in bytes.
inline void* encode(const Driver& driver, TensorMap& map, Word address, const Word* words) {
  int rank = static_cast<int>(words[3]);
  cuuint64_t sizes[5], strides[5];
  cuuint32_t box[5], steps[5] = {1, 1, 1, 1, 1};
  for (int dim = 0; dim < rank; ++dim) {
    box[rank - 1 - dim] = static_cast<cuuint32_t>(words[4 + dim]);
    sizes[rank - 1 - dim] = words[4 + rank + dim];
    strides[rank - 1 - dim] = words[4 + 2 * rank + dim] * words[1];
  }
  driver.check(driver.cuTensorMapEncodeTiled(&map.map, static_cast<CUtensorMapDataType>(words[0]), rank,
                                             reinterpret_cast<void*>(address), sizes, strides + 1, box, steps,
                                             CU_TENSOR_MAP_INTERLEAVE_NONE, static_cast<CUtensorMapSwizzle>(words[2]),
                                             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
               "encoding a tensor map");
  return &map;
}

inline void prepare(const Driver& driver, const KernelInfo& info, CUfunction function) {
  if (info.prefers_shared) {
    driver.check(driver.cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100),
                 "loading ", info.entry);
  }
  constexpr int kSharedBytesWithoutOptIn = 48 << 10;
  if (info.shared_bytes <= kSharedBytesWithoutOptIn) return;
  auto attribute = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
  driver.check(driver.cuFuncSetAttribute(function, attribute, info.shared_bytes), "loading ", info.entry);
}

inline Word grid_limit(const KernelInfo&, int axis) { return axis ? 65535 : INT32_MAX; }

inline CUresult launch(const Driver& driver, const KernelInfo& info, CUfunction function, const unsigned* grid,
                       void** arguments, CUstream stream, bool dependent) {
  CUlaunchAttribute attributes[3];
  unsigned count = 0;
  if (info.cooperative) {
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_COOPERATIVE;
    attributes[count++].value.cooperative = 1;
  }
  if (dependent && info.dependent_launch) {
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    attributes[count++].value.programmaticStreamSerializationAllowed = 1;
  }
  if (info.cluster > 1) {
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    attributes[count++].value.clusterDim = {static_cast<unsigned>(info.cluster), 1, 1};
  }
  unsigned threads = info.threads, shared = info.shared_bytes;
  CUlaunchConfig config{grid[0], grid[1], grid[2], threads, 1, 1, shared, stream, attributes, count};
  return driver.cuLaunchKernelEx(&config, function, arguments, nullptr);
}

inline CUDA_KERNEL_NODE_PARAMS node(const KernelInfo& info, CUfunction function, const unsigned* grid,
                                    void** arguments) {
  unsigned threads = info.threads, shared = info.shared_bytes;
  return {function, grid[0], grid[1], grid[2], threads, 1, 1, shared, arguments};
}

inline bool can_append(const KernelInfo& info) { return !info.cooperative && info.cluster == 1; }

// Adds a kernel to a graph, or to a new one, after `last` if there is one.
inline CUgraphNode append(const Driver& driver, CUgraph& graph, const CUDA_KERNEL_NODE_PARAMS& params, CUgraphNode last,
                          bool dependent) {
  CUgraphNode added;
  if (!graph) driver.check(driver.cuGraphCreate(&graph, 0), "recording");
  driver.check(driver.cuGraphAddKernelNode(&added, graph, &last, last && !dependent, &params), "recording");
  if (!last || !dependent) return added;
  // Older drivers lack this, and would have no use for it.
  using Connect = CUresult (*)(CUgraph, const CUgraphNode*, const CUgraphNode*, const CUgraphEdgeData*, size_t);
  static std::atomic<Connect> connect{nullptr};
  if (!connect) connect = reinterpret_cast<Connect>(driver.platform.driver_symbol("cuGraphAddDependencies_v2"));
  CUgraphEdgeData edge{CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC, 0, CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC};
  driver.check(connect.load()(graph, &last, &added, &edge, 1), "recording");
  return added;
}

}  // namespace ix::vendor
