// The GPU runtime's view of torch. What is needed on every call is done here; what is needed only to record is left
// to a Python object, made in inductor_ext/inductor/host.py.
#pragma once

#include <ATen/Context.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <ix/runtime.h>

#include <chrono>
#include <optional>
#include <thread>

#include "python.h"
#include "workspaces.h"

namespace ix {

// The runtime knows nothing of Python, so a Python error reaches it as text.
template <class... Args>
Owned call_method(PyObject* object, const char* name, const char* format, Args... args) {
  if (PyObject* result = PyObject_CallMethod(object, name, format, args...)) return Owned(result);
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  Owned held[] = {Owned(type), Owned(value), Owned(traceback)};
  Owned text(PyObject_Repr(value));
  throw std::runtime_error(text ? PyUnicode_AsUTF8(text.get()) : name);
}

class TorchPool final : public Pool {
 public:
  explicit TorchPool(Owned object) : object(std::move(object)) {}
  ~TorchPool() override {
    WithGil gil;
    object.reset();
  }
  Word reserved_bytes() const override { return reserved; }

  Owned object;
  Word reserved = 0;
};

class TorchPlatform final : public Platform {
 public:
  using StreamGetter = int32_t (*)(int32_t device, void** stream);

  // With no library, the GPU's memory is the CPU's. That is how a simulated driver runs a wrapper.
  void start(PyObject* gpu, StreamGetter get_stream, void* torch_library) {
    gpu_ = Py_NewRef(gpu);
    get_stream_ = get_stream;
    if (torch_library) {
      gpu_type_ = c10::kCUDA;
      workspaces_.emplace(torch_library);
    }
  }

  c10::Device device(Word code) const {
    if (code == kMeta) return c10::kMeta;
    return code < 0 || gpu_type_ == c10::kCPU ? c10::Device(c10::kCPU) : c10::Device(gpu_type_, code);
  }

  c10::Allocator* allocator(Word code) const {
    if (code == kPinned) return at::detail::getCUDAHooks().getPinnedMemoryAllocator();
    c10::Device where = device(code);
    return where.is_cuda() ? at::detail::getCUDAHooks().getCUDADeviceAllocator() : c10::GetAllocator(where.type());
  }

  void* driver_symbol(const char* name) override {
    WithGil gil;
    return PyLong_AsVoidPtr(call_method(gpu_, "driver_symbol", "s", name).get());
  }

  void* current_stream(int device) override {
    void* stream = nullptr;
    TORCH_CHECK(get_stream_(device, &stream) == 0, "could not get the current stream of device ", device);
    return stream;
  }

  std::shared_ptr<void> allocate(int device, Word bytes) override {
    auto memory = std::make_shared<c10::DataPtr>(allocator(device)->allocate(bytes));
    return {memory, memory->get()};
  }

  bool may_skip_ops() override { return !c10::impl::TorchDispatchModeTLS::any_modes_set(); }

  // Dynamo's guards cover the matmul settings but not cuDNN's, and no guard precedes a backward pass.
  Word library_state(void* stream) override {
    const at::Context& context = at::globalContext();
    Word state = workspaces_ ? workspaces_->fingerprint(stream) : 0;
    for (Word setting :
         {Word(context.float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL)),
          Word(context.float32Precision(at::Float32Backend::CUDA, at::Float32Op::CONV)),
          Word(context.allowFP16ReductionCuBLAS()), Word(context.allowBF16ReductionCuBLAS()),
          Word(context.allowFP16AccumulationCuBLAS()), Word(context.userEnabledCuDNN()), Word(context.benchmarkCuDNN()),
          Word(context.deterministicCuDNN()), Word(context.deterministicAlgorithms())}) {
      state = static_cast<Word>(static_cast<uint64_t>(state) * 31 + setting);
    }
    return state;
  }

  std::unique_ptr<Pool> new_pool(int device) override {
    WithGil gil;
    return std::make_unique<TorchPool>(call_method(gpu_, "new_pool", "i", device));
  }

  // The driver fails any thread that synchronises the device during a capture. Holding the GIL keeps Python threads
  // from starting to, and the pause lets one that has just let go of it get past the driver's check.
  void record(int device, void* capturing, Pool* pool, void (*body)(const void*), const void* context) override {
    WithGil gil;
    auto capture = [&] {
      std::this_thread::sleep_for(std::chrono::microseconds(300));
      body(context);
    };
    if (!pool) return capture();
    auto& owner = static_cast<TorchPool&>(*pool);
    void* caller = current_stream(device);
    call_method(owner.object.get(), "begin", "K", reinterpret_cast<unsigned long long>(capturing));
    std::exception_ptr failure;
    try {
      if (workspaces_) workspaces_->move(caller, capturing);
      capture();
    } catch (...) {
      failure = std::current_exception();
    }
    if (workspaces_) workspaces_->move(capturing, caller);
    owner.reserved += PyLong_AsLongLong(call_method(owner.object.get(), "end", nullptr).get());
    if (failure) std::rethrow_exception(failure);
  }

 private:
  PyObject* gpu_ = nullptr;
  StreamGetter get_stream_ = nullptr;
  c10::DeviceType gpu_type_ = c10::kCPU;
  std::optional<Workspaces> workspaces_;
};

}  // namespace ix
