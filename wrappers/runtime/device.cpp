// Linked into packages only.
#include <ix/device.h>

#include "driver.h"

namespace ix {
namespace {

// Declares and looks up a function of the driver.
#ifdef __HIP_PLATFORM_AMD__
#define IX_FUNCTION(member, cuda, hip, ...) CUresult (*member)(__VA_ARGS__) = look_up<decltype(member)>(hip)
#else
#define IX_FUNCTION(member, cuda, hip, ...) CUresult (*member)(__VA_ARGS__) = look_up<decltype(member)>(cuda)
#endif

class DriverDevice final : public Device {
 public:
  DriverDevice(Platform& platform, int index) : driver_(platform), index_(index) {
    driver_.check(look_up<CUresult (*)(unsigned)>("cuInit")(0), "starting the driver");
    context_ = driver_.primary_context(index);
  }

  std::shared_ptr<void> enter() override { return std::make_shared<DeviceScope>(driver_, context_); }

  std::shared_ptr<void> allocate(Word bytes, void* stream) override {
    if (bytes <= 0) return {nullptr, [](void*) {}};
    void* memory;
    DeviceScope scope(driver_, context_);
    driver_.check(take(&memory, bytes, static_cast<CUstream>(stream)), "allocating memory");
    return {memory, [this, stream](void* each) {
              try {
                DeviceScope scope(driver_, context_);
                free_(each, static_cast<CUstream>(stream));
              } catch (const std::exception&) {  // the driver has shut down
              }
            }};
  }

  std::shared_ptr<void> allocate_pinned(Word bytes) override {
    void* memory;
    driver_.check(pin_(&memory, std::max<Word>(bytes, 1), 0), "allocating pinned memory");
    return {memory, unpin_};
  }

  void copy(void* target, const void* source, Word bytes, void* stream) override {
    if (bytes > 0) driver_.check(move(target, source, bytes, static_cast<CUstream>(stream)), "copying");
  }

  void zero(void* target, Word bytes, void* stream) override {
    if (bytes > 0) driver_.check(fill_(target, 0, bytes, static_cast<CUstream>(stream)), "zeroing");
  }

  void synchronize(void* stream) override { driver_.check(wait_(static_cast<CUstream>(stream)), "waiting"); }
  void synchronize_all() override { driver_.check(wait_for_all_(), "waiting"); }

  void trim() override {
    if (!pool_) return;
    IX_FUNCTION(trim_to, "cuMemPoolTrimTo", "hipMemPoolTrimTo", CUmemoryPool, size_t);
    synchronize_all();
    trim_to(pool_, 0);
  }

 private:
  template <class Function>
  Function look_up(const char* name) {
    return reinterpret_cast<Function>(driver_.platform.driver_symbol(name));
  }

  Driver driver_;
  int index_;
  CUcontext context_;

  IX_FUNCTION(free_, "cuMemFreeAsync", "hipFreeAsync", void*, CUstream);
  IX_FUNCTION(pin_, "cuMemHostAlloc", "hipHostMalloc", void**, size_t, unsigned);
  IX_FUNCTION(unpin_, "cuMemFreeHost", "hipHostFree", void*);
  IX_FUNCTION(fill_, "cuMemsetD8Async", "hipMemsetD8Async", void*, unsigned char, size_t, CUstream);
  IX_FUNCTION(wait_, "cuStreamSynchronize", "hipStreamSynchronize", CUstream);
  IX_FUNCTION(wait_for_all_, "cuCtxSynchronize", "hipDeviceSynchronize", void);
  IX_FUNCTION(take_, "cuMemAllocFromPoolAsync", "hipMallocFromPoolAsync", void**, size_t, CUmemoryPool, CUstream);

#ifdef __HIP_PLATFORM_AMD__
  CUresult move(void* target, const void* source, size_t bytes, CUstream stream) {
    return move_(target, source, bytes, hipMemcpyDefault, stream);
  }
  IX_FUNCTION(move_, "", "hipMemcpyAsync", void*, const void*, size_t, hipMemcpyKind, CUstream);
#else
  IX_FUNCTION(move, "cuMemcpyAsync", "", void*, const void*, size_t, CUstream);
#endif

  // The default pool would hand its memory back to the system at every synchronisation.
  CUresult take(void** memory, size_t bytes, CUstream stream) {
    std::call_once(once_, [this] {
      IX_FUNCTION(create, "cuMemPoolCreate", "hipMemPoolCreate", CUmemoryPool*, const CUmemPoolProps*);
      IX_FUNCTION(set, "cuMemPoolSetAttribute", "hipMemPoolSetAttribute", CUmemoryPool, CUmemPool_attribute, void*);
      CUmemPoolProps properties{};
      properties.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
      properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
      properties.location.id = index_;
      uint64_t kept = UINT64_MAX;
      driver_.check(create(&pool_, &properties), "creating a memory pool");
      driver_.check(set(pool_, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &kept), "creating a memory pool");
    });
    return take_(memory, bytes, pool_, stream);
  }

  std::once_flag once_;
  CUmemoryPool pool_ = nullptr;
};

}  // namespace

// Never destroyed, since memory may be given back at any point of the process's exit.
Device* open_device(Platform& platform, int index) {
  static std::mutex mutex;
  static auto& devices = *new std::unordered_map<int, Device*>;
  std::lock_guard lock(mutex);
  Device*& device = devices[index];
  return device ? device : device = new DriverDevice(platform, index);
}

}  // namespace ix
