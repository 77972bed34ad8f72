// A loaded package: its weights, its kernels, and the checks on its inputs.
#pragma once

#include <algorithm>
#include <fstream>
#include <shared_mutex>
#include <sstream>

#include "weights.h"

namespace ix {

// Library ops are never recorded in a package, since torch's C shim has no memory pools.
class PackagePlatform final : public Platform {
 public:
  void* driver_symbol(const char* name) override { return symbol(package.driver_library, name); }
  void* current_stream(int) override { return place.stream; }
  std::shared_ptr<void> allocate(int device, Word bytes) override {
    Tensor memory = allocate_bytes(bytes, device);
    return {memory.owner, memory.data};
  }
  bool may_skip_ops() override { return true; }
  Word library_state(void*) override { return 0; }
  std::unique_ptr<Pool> new_pool(int) override { return nullptr; }
  void record(int, void*, Pool*, void (*body)(const void*), const void* context) override { body(context); }
};

inline PackagePlatform& platform = *new PackagePlatform;

inline void check_processor() {
  std::ifstream file("/proc/cpuinfo");
  std::string present;
  while (std::getline(file, present) && present.rfind("flags", 0) && present.rfind("Features", 0)) continue;
  present.erase(std::remove(present.begin(), present.end(), '_'), present.end());
  std::istringstream wanted(package.cpu_features);
  for (std::string feature; !present.empty() && wanted >> feature;) {
    if ((present + " ").find(" " + feature + " ") == std::string::npos)
      throw std::runtime_error("this package needs the instruction set " + feature + ", which this processor lacks");
  }
}

class Model {
 public:
  // Directs this thread's work to the model's device.
  class Scope {
   public:
    Scope(const Model& model, void* stream)
        : outer_(std::exchange(place, {model.gpu_, model.program_.device, stream})) {
      try {
        if (place.gpu) device_ = place.gpu->enter();
        backend_ = backend::enter();
      } catch (...) {
        place = outer_;
        throw;
      }
    }
    Scope(const Scope&) = delete;
    ~Scope() { place = outer_; }

   private:
    Place outer_;
    std::shared_ptr<void> device_, backend_;
  };

  Model(const std::string& weights, Word start, int device) : program_(ix_program) {
    check_processor();
    if (program_.device >= 0) open_gpu(device);
    for (const OpInfo& op : program_.ops) {
      calls_.push_back(std::find_if(package.calls.begin(), package.calls.end(), [&](const CallInfo& each) {
        return !std::strcmp(each.name, op.name) && !std::strcmp(each.overload, op.overload);
      }));
    }
    Scope scope(*this, nullptr);
    std::vector<Tensor> storages = WeightReader(weights, start).read();
    for (const ConstantInfo& info : package.constants) {
      const Tensor& storage = storages[info.storage];
      const Word* strides = info.layout + info.rank;
      active_.push_back(Value::of({storage.owner,
                                   storage.data + info.offset,
                                   info.dtype,
                                   storage.device,
                                   {info.layout, strides},
                                   {strides, strides + info.rank}}));
    }
    borrowed_.resize(active_.size());
  }

  // Other streams may still be reading the weights.
  ~Model() {
    try {
      if (!gpu_) return;
      Scope scope(*this, nullptr);
      gpu_->synchronize_all();
      kernels_.reset();
      active_.clear();
      gpu_->trim();
    } catch (const std::exception&) {  // the driver has shut down
    }
  }

  int device() const { return program_.device; }

  // Within a Scope, as are the rest.
  std::vector<Value> run(const std::vector<Value>& inputs) {
    check(inputs);
    std::shared_lock lock(mutex_);
    PackageHost host(calls_);
    int slot = 0;
    for (const Value& each : inputs) host.borrow(slot++, each);
    for (const Value& each : active_) host.borrow(slot++, each);
    Call call{&host, nullptr, host.data.data()};
    try {
      kernels_ ? kernels_->run(call) : program_.run(call);
    } catch (const ZeroDivision&) {
      throw std::runtime_error("division or modulo by zero");
    }
    return std::move(host.outputs);
  }

  // Nothing changes unless every tensor fits. A `borrowed` one is used where it lies.
  void update(const std::map<std::string, Tensor>& given, bool inactive, bool complete, bool borrowed) {
    std::unique_lock lock(mutex_);
    std::map<int, const Tensor*> changes;
    for (auto& [name, tensor] : given) {
      auto is_named = [&name = name](const NameInfo& each) { return name == each.name; };
      const NameInfo* info = std::find_if(package.names.begin(), package.names.end(), is_named);
      if (info == package.names.end()) throw std::runtime_error("the model has no constant " + name);
      const Tensor& old = active_[info->constant].tensor;
      if (tensor.dtype != old.dtype || tensor.sizes != old.sizes || (borrowed && tensor.device != old.device))
        throw std::runtime_error("constant " + name + " should be " + layout_name(old) + ", but is " +
                                 layout_name(tensor));
      changes[info->constant] = &tensor;
    }
    for (const NameInfo& info : package.names) {
      if (complete && !changes.count(info.constant))
        throw std::runtime_error(std::string("constant ") + info.name + " is missing");
    }
    wait();
    if (inactive && inactive_.empty()) {
      inactive_ = active_;
      inactive_borrowed_ = borrowed_;
    }
    std::vector<Value>& values = inactive ? inactive_ : active_;
    std::vector<bool>& is_borrowed = inactive ? inactive_borrowed_ : borrowed_;
    for (auto [index, source] : changes) {
      Tensor& target = values[index].tensor;
      bool is_shared = !inactive_.empty() && inactive_[index].tensor.data == active_[index].tensor.data;
      if (!borrowed && (is_shared || is_borrowed[index])) target = backend::allocate(target);
      borrowed ? void(target = *source) : backend::copy(target, *source);
      is_borrowed[index] = borrowed;
    }
    wait();
  }

  void swap() {
    std::unique_lock lock(mutex_);
    if (inactive_.empty()) return;
    active_.swap(inactive_);
    borrowed_.swap(inactive_borrowed_);
  }

  void drop_inactive() {
    std::unique_lock lock(mutex_);
    wait();
    inactive_.clear();
  }

  Tensor constant(int index, bool inactive) {
    std::shared_lock lock(mutex_);
    return (inactive && !inactive_.empty() ? inactive_ : active_)[index].tensor;
  }

 private:
  void open_gpu(int device) {
    gpu_ = open_device(platform, program_.device = device);
    infos_.assign(program_.kernels.begin(), program_.kernels.end());
    for (KernelInfo& info : infos_) info.device = device;
    program_.kernels.data = infos_.data();
    try {
      kernels_.reset(ix_load(platform, program_));
    } catch (const std::exception& error) {
      throw std::runtime_error(std::string("this package is for ") + package.target +
                               ", and this GPU cannot load it: " + error.what());
    }
  }

  void wait() {
    if (gpu_) gpu_->synchronize_all();
  }

  // The Program checks the sizes.
  void check(const std::vector<Value>& inputs) const {
    if (inputs.size() != static_cast<size_t>(package.inputs.size))
      throw std::runtime_error("the model takes " + std::to_string(package.inputs.size) + " tensors, not " +
                               std::to_string(inputs.size()));
    for (size_t index = 0; index < inputs.size(); ++index) {
      const InputInfo& info = package.inputs.data[index];
      const Tensor& tensor = inputs[index].tensor;
      auto fail = [&](const std::string& what) { throw std::runtime_error(std::string("input ") + info.name + what); };
      if (inputs[index].tag != kTensor) fail(" should be a dense tensor with memory of its own");
      if (tensor.dtype != info.dtype || tensor.device != placed(info.device) ||
          tensor.sizes.size() != size_t(info.rank)) {
        fail(" should be " + std::string(describe(info.dtype).name) + " of rank " + std::to_string(info.rank) + " on " +
             device_name(placed(info.device)) + ", but is " + layout_name(tensor));
      }
      for (size_t dim = 0; dim < tensor.sizes.size(); ++dim) {
        if (tensor.sizes[dim] > 1 && tensor.strides[dim] < 0) fail(" has a negative stride");
        if (tensor.sizes[dim] > 1 && tensor.strides[dim] == 0 && info.mutated)
          fail(" is written, so it cannot be expanded");
      }
      for (size_t other = 0; info.mutated && other < inputs.size(); ++other) {
        if (other != index && tensor.overlaps(inputs[other].tensor))
          fail(std::string(" is written, so it cannot share memory with ") + package.inputs.data[other].name);
      }
    }
  }

  Program program_;
  std::vector<KernelInfo> infos_;
  std::vector<const CallInfo*> calls_;
  Device* gpu_ = nullptr;
  std::unique_ptr<GpuProgram> kernels_;
  std::shared_mutex mutex_;
  std::vector<Value> active_, inactive_;
  std::vector<bool> borrowed_, inactive_borrowed_;
};

// For the C functions, which return null or the message of what went wrong. It lasts until the thread's next failure.
template <class Body>
const char* reported(Body body) {
  static thread_local std::string message;
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    return (message = error.what()).c_str();
  }
}

}  // namespace ix

IX_EXPORT uint32_t ix_api_version() { return 1; }

IX_EXPORT const char* ix_create(const char* file, uint64_t weights_offset, int32_t device, ix::Model** model) {
  return ix::reported([&] { *model = new ix::Model(file, weights_offset, device); });
}

IX_EXPORT void ix_destroy(ix::Model* model) { delete model; }

IX_EXPORT void ix_counters(int64_t* recordings_and_replays) {
  recordings_and_replays[0] = ix::platform.counters.recordings;
  recordings_and_replays[1] = ix::platform.counters.replays;
}
