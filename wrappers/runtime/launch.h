// Loading a kernel, and turning a launch's words into the driver's arguments.
#pragma once

#include <cstring>
#include <map>
#include <vector>

#ifdef __HIP_PLATFORM_AMD__
#include "amd.h"
#else
#include "nvidia.h"
#endif

namespace ix {

struct Kernel {
  const KernelInfo* info;
  CUfunction function;
  CUcontext context;
};

// Modules stay loaded, since a graph that the user captured may outlive the program. Each image is loaded once.
class Modules {
 public:
  Kernel load(Driver& driver, const KernelInfo& info) {
    CUcontext context = driver.primary_context(info.device);
    std::lock_guard lock(mutex_);
    auto& [key, function] = *functions_.try_emplace({info.device, std::string(info.image, info.image_size)}).first;
    if (!function) {
      DeviceScope scope(driver, context);
      CUmodule module;
      CUfunction loaded;
      driver.check(driver.cuModuleLoadData(&module, key.second.data()), "loading ", info.entry);
      driver.check(driver.cuModuleGetFunction(&loaded, module, info.entry), "loading ", info.entry);
      vendor::prepare(driver, info, loaded);
      function = loaded;
    }
    return {&info, function, context};
  }

 private:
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
      if (sizes[axis] > vendor::grid_limit(*kernel.info, axis))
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
      pointers_[index] =
          kind == 'm' ? vendor::encode(driver, maps_[index], values_[index], param + 2) : &values_[index];
      ++index;
    });
    return true;
  }

  void enqueue(const Driver& driver, CUstream stream, bool dependent) {
    const KernelInfo& info = *kernel_->info;
    driver.check(vendor::launch(driver, info, kernel_->function, grid_, pointers_.data(), stream, dependent),
                 "launching ", info.entry);
  }

  CUgraphNode append(const Driver& driver, CUgraph& graph, CUgraphNode last, bool dependent) {
    auto params = vendor::node(*kernel_->info, kernel_->function, grid_, pointers_.data());
    return vendor::append(driver, graph, params, last, dependent && kernel_->info->dependent_launch);
  }

  void repoint(const Driver& driver, CUgraphExec graph, CUgraphNode node) {
    auto params = vendor::node(*kernel_->info, kernel_->function, grid_, pointers_.data());
    driver.check(driver.cuGraphExecKernelNodeSetParams(graph, node, &params), "re-pointing ", kernel_->info->entry);
  }

 private:
  const Kernel* kernel_ = nullptr;
  unsigned grid_[3] = {};
  std::vector<Word> values_;
  std::vector<void*> pointers_;
  std::vector<vendor::TensorMap> maps_;
};

}  // namespace ix
