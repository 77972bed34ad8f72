// Loading a kernel, and turning a launch's words into the driver's arguments.
#pragma once

#include <cstring>
#include <map>
#include <vector>

#include "driver.h"

namespace ix {

struct Kernel {
  const KernelInfo* info;
  CUfunction function;
  CUcontext context;
};

// Modules stay loaded, since a graph that the user captured may outlive the program. Each image is loaded once.
class Modules {
 public:
  Kernel load(Driver& driver, const KernelInfo& info, const Image& image) {
    CUcontext context = driver.primary_context(info.device);
    std::lock_guard lock(mutex_);
    auto& [key, function] = *functions_.try_emplace({info.device, std::string(image.data, image.size)}).first;
    if (!function) {
      DeviceScope scope(driver, context);
      CUmodule module;
      CUfunction loaded;
      driver.check(driver.cuModuleLoadData(&module, key.second.data()), "loading ", info.entry);
      driver.check(driver.cuModuleGetFunction(&loaded, module, info.entry), "loading ", info.entry);
      if (info.shared_bytes > kSharedBytesWithoutOptIn) {
        auto attribute = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        driver.check(driver.cuFuncSetAttribute(loaded, attribute, info.shared_bytes), "loading ", info.entry);
      }
      function = loaded;
    }
    return {&info, function, context};
  }

 private:
  static constexpr int kSharedBytesWithoutOptIn = 48 << 10;
  std::mutex mutex_;
  std::map<std::pair<int, std::string>, CUfunction> functions_;
};

// Calls visit(kind, words) for each parameter of a launch, and returns the end of its words.
template <class Words, class Visit>
Words for_each_param(const Kernel& kernel, Words words, Visit visit) {
  words += 3;
  for (const char* kind = kernel.info->params; *kind; ++kind) {
    visit(*kind, words);
    words += *kind == 'm' ? 6 + 3 * words[5] : 2;
  }
  return words;
}

// One launch, with its arguments resolved against the slots' present addresses. Reused, so that it seldom allocates.
class Launch {
 public:
  // False if the grid is empty, which the driver would reject.
  bool resolve(const Driver& driver, const Kernel& kernel, const Word* words, char* const* data) {
    if (words[0] <= 0 || words[1] <= 0 || words[2] <= 0) return false;
    kernel_ = &kernel;
    Word sizes[] = {words[0] * kernel.info->cluster, words[1], words[2]};
    for (int axis = 0; axis < 3; ++axis) {
      if (sizes[axis] > INT32_MAX)
        throw std::runtime_error(std::string("the grid is too large for ") + kernel.info->entry);
      grid_[axis] = static_cast<unsigned>(sizes[axis]);
    }
    size_t count = std::strlen(kernel.info->params), index = 0;
    values_.resize(count);
    pointers_.resize(count);
    if (std::strchr(kernel.info->params, 'm')) maps_.resize(count);
    for_each_param(kernel, words, [&](char kind, const Word* param) {
      // Little-endian: a narrower parameter reads the low bytes of its word.
      values_[index] = (param[0] < 0 ? 0 : reinterpret_cast<Word>(data[param[0]])) + param[1];
      pointers_[index] = kind == 'm' ? encode(driver, maps_[index].map, values_[index], param + 2) : &values_[index];
      ++index;
    });
    return true;
  }

  void enqueue(const Driver& driver, CUstream stream, bool dependent) {
    const KernelInfo& info = *kernel_->info;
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
    CUlaunchConfig config{grid_[0], grid_[1], grid_[2], threads, 1, 1, shared, stream, attributes, count};
    driver.check(driver.cuLaunchKernelEx(&config, kernel_->function, pointers_.data(), nullptr), "launching ",
                 info.entry);
  }

  void repoint(const Driver& driver, CUgraphExec graph, CUgraphNode node) {
    const KernelInfo& info = *kernel_->info;
    unsigned threads = info.threads, shared = info.shared_bytes;
    CUDA_KERNEL_NODE_PARAMS params{kernel_->function, grid_[0], grid_[1], grid_[2], threads, 1, 1, shared,
                                   pointers_.data()};
    driver.check(driver.cuGraphExecKernelNodeSetParams(graph, node, &params), "re-pointing ", info.entry);
  }

 private:
  struct alignas(128) AlignedMap {
    CUtensorMap map;
  };

  // The driver wants the innermost dimension first, and the strides of the others in bytes.
  static void* encode(const Driver& driver, CUtensorMap& map, Word address, const Word* words) {
    int rank = static_cast<int>(words[3]);
    cuuint64_t sizes[5], strides[5];
    cuuint32_t box[5], steps[5] = {1, 1, 1, 1, 1};
    for (int dim = 0; dim < rank; ++dim) {
      box[rank - 1 - dim] = static_cast<cuuint32_t>(words[4 + dim]);
      sizes[rank - 1 - dim] = words[4 + rank + dim];
      strides[rank - 1 - dim] = words[4 + 2 * rank + dim] * words[1];
    }
    driver.check(driver.cuTensorMapEncodeTiled(&map, static_cast<CUtensorMapDataType>(words[0]), rank,
                                               reinterpret_cast<void*>(address), sizes, strides + 1, box, steps,
                                               CU_TENSOR_MAP_INTERLEAVE_NONE, static_cast<CUtensorMapSwizzle>(words[2]),
                                               CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
                 "encoding a tensor map");
    return &map;
  }

  const Kernel* kernel_ = nullptr;
  unsigned grid_[3] = {};
  std::vector<Word> values_;
  std::vector<void*> pointers_;
  std::vector<AlignedMap> maps_;
};

}  // namespace ix
