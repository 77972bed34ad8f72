// torch keeps a cuBLAS workspace, 32 MB on Hopper, for each pair of a thread's handle and a stream. A recording is
// made on a private stream but replayed on the caller's, so it borrows the caller's workspace rather than add one.
#pragma once

#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <dlfcn.h>

#include <map>
#include <mutex>
#include <shared_mutex>
#include <tuple>
#include <vector>

namespace ix {

class Workspaces {
 public:
  explicit Workspaces(void* library) {
    for (const char* name :
         {"_ZN2at4cuda33cublas_handle_stream_to_workspaceEv", "_ZN2at4cuda35cublaslt_handle_stream_to_workspaceEv"}) {
      if (void* getter = dlsym(library, name)) tables_.push_back(reinterpret_cast<Table* (*)()>(getter)());
    }
    for (const char* name : {"_ZN2at4cuda24getCurrentCUDABlasHandleEv", "_ZN2at4cuda24getCurrentCUDABlasHandleEb"}) {
      if (void* getter = dlsym(library, name)) current_handle_ = reinterpret_cast<void* (*)(bool)>(getter);
    }
    if (!current_handle_) tables_.clear();
  }

  // Differs whenever this thread's workspaces on the stream have been freed or replaced.
  int64_t fingerprint(void* stream) {
    uint64_t result = 0;
    if (void* handle = handle_if_used(stream)) {
      for (Table* table : tables_) {
        std::shared_lock lock(table->mutex);
        auto found = table->map.find({handle, stream});
        result = result * 31 + (found == table->map.end() ? 0 : reinterpret_cast<uint64_t>(found->second.address));
      }
    }
    return result;
  }

  // Files this thread's workspaces under another stream.
  void move(void* from, void* to) {
    void* handle = handle_if_used(from);
    if (!handle) return;
    for (Table* table : tables_) {
      std::unique_lock lock(table->mutex);
      if (table->map.count({handle, to})) continue;
      if (auto node = table->map.extract({handle, from})) {
        node.key() = {handle, to};
        table->map.insert(std::move(node));
      }
    }
  }

 private:
  // at::cuda::WorkspaceMapWithMutex, whose header needs the CUDA toolkit. The value's type differs between releases,
  // but starts with the address. Nodes are only read and re-keyed here, never made or destroyed.
  struct Table {
    struct Value {
      void* address;
    };
    std::map<std::tuple<void*, void*>, Value> map;
    std::shared_mutex mutex;
  };

  // Asking for the handle creates it and a workspace, which a model without matmuls should not pay for.
  void* handle_if_used(void* stream) {
    if (!is_used(stream)) return nullptr;
    static thread_local std::map<int, void*> handles;  // a thread keeps its handle for a device until it ends
    void*& handle = handles[c10::impl::getDeviceGuardImpl(c10::kCUDA)->getDevice().index()];
    if (!handle) handle = current_handle_(true);
    return handle;
  }

  bool is_used(void* stream) {
    for (Table* table : tables_) {
      std::shared_lock lock(table->mutex);
      for (auto& entry : table->map) {
        if (std::get<1>(entry.first) == stream) return true;
      }
    }
    return false;
  }

  std::vector<Table*> tables_;
  void* (*current_handle_)(bool) = nullptr;
};

}  // namespace ix
