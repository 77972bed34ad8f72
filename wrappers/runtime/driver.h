// The driver's entry points, looked up at first use so that nothing links against it.
#pragma once

#include <cuda.h>
#include <ix/runtime.h>

#include <algorithm>
#include <mutex>
#include <stdexcept>
#include <string>
#include <unordered_map>

namespace ix {

#ifdef __HIP_PLATFORM_AMD__
#define IX_VENDOR_FUNCTIONS(X) X(hipGetErrorString) X(hipModuleLaunchKernel)
#else
#define IX_VENDOR_FUNCTIONS(X) \
  X(cuGetErrorString)          \
  X(cuFuncSetAttribute) X(cuLaunchKernelEx) X(cuTensorMapEncodeTiled) X(cuGraphCreate) X(cuGraphAddKernelNode)
#endif

#define IX_DRIVER_FUNCTIONS(X)      \
  IX_VENDOR_FUNCTIONS(X)            \
  X(cuDeviceGet)                    \
  X(cuDevicePrimaryCtxRetain)       \
  X(cuCtxGetCurrent)                \
  X(cuCtxSetCurrent)                \
  X(cuModuleLoadData)               \
  X(cuModuleGetFunction)            \
  X(cuStreamCreate)                 \
  X(cuStreamIsCapturing)            \
  X(cuStreamBeginCapture)           \
  X(cuStreamEndCapture)             \
  X(cuGraphGetNodes)                \
  X(cuGraphInstantiateWithFlags)    \
  X(cuGraphExecKernelNodeSetParams) \
  X(cuGraphLaunch)                  \
  X(cuGraphExecDestroy)             \
  X(cuGraphDestroy)

// The header renames functions to their current versions by macro, so a name is expanded before it is quoted.
#define IX_QUOTE(name) #name
#define IX_NAME(name) IX_QUOTE(name)

class Driver {
 public:
#define X(name) decltype(&::name) name;
  IX_DRIVER_FUNCTIONS(X)
#undef X
  // Named with its version, because newer headers point the plain name at one that older drivers lack.
  CUresult (*capture_info)(CUstream, CUstreamCaptureStatus*, cuuint64_t*, CUgraph*, const CUgraphNode**, size_t*);
  Platform& platform;

  explicit Driver(Platform& host) : platform(host) {
#define X(name) name = reinterpret_cast<decltype(name)>(host.driver_symbol(IX_NAME(name)));
    IX_DRIVER_FUNCTIONS(X)
#undef X
    capture_info = reinterpret_cast<decltype(capture_info)>(host.driver_symbol("cuStreamGetCaptureInfo_v2"));
  }

  void check(CUresult result, const char* doing, const char* subject = "") const {
    if (result == CUDA_SUCCESS) return;
#ifdef __HIP_PLATFORM_AMD__
    const char *prefix = "HIP error: ", *text = hipGetErrorString(result);
#else
    const char *prefix = "CUDA error: ", *text = nullptr;
    cuGetErrorString(result, &text);
#endif
    throw std::runtime_error(std::string(prefix) + (text ? text : "unknown") + ", while " + doing + subject);
  }

  CUcontext primary_context(int device) {
    std::lock_guard lock(mutex_);
    CUcontext& context = contexts_[device];
    if (!context) {
      CUdevice handle;
      check(cuDeviceGet(&handle, device), "opening the device");
      check(cuDevicePrimaryCtxRetain(&context, handle), "opening the device");
    }
    return context;
  }

  // Streams are recycled rather than destroyed, because the host's allocator may still name them.
  CUstream take_stream(int device) {
    std::lock_guard lock(mutex_);
    if (auto idle = idle_streams_.find(device); idle != idle_streams_.end())
      return idle_streams_.extract(idle).mapped();
    CUstream stream;
    check(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING), "creating a stream");
    return stream;
  }

  void return_stream(int device, CUstream stream) {
    std::lock_guard lock(mutex_);
    idle_streams_.emplace(device, stream);
  }

 private:
  std::mutex mutex_;
  std::unordered_multimap<int, CUstream> idle_streams_;
  std::unordered_map<int, CUcontext> contexts_;
};

// Makes a device current until the end of the scope.
class DeviceScope {
 public:
  DeviceScope(Driver& driver, CUcontext context) : driver_(driver) {
    driver.check(driver.cuCtxGetCurrent(&previous_), "selecting the device");
    if (previous_ == context) {
      previous_ = nullptr;
    } else {
      driver.check(driver.cuCtxSetCurrent(context), "selecting the device");
    }
  }
  DeviceScope(const DeviceScope&) = delete;
  ~DeviceScope() {
    if (previous_) driver_.cuCtxSetCurrent(previous_);
  }

 private:
  Driver& driver_;
  CUcontext previous_ = nullptr;
};

}  // namespace ix
