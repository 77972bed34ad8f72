// The GPU's memory, for a package, which may have no other way to it.
#pragma once

#include "runtime.h"

namespace ix {

class Device {
 public:
  virtual ~Device() = default;
  // Until the result is dropped, this device is the thread's current one.
  virtual std::shared_ptr<void> enter() = 0;
  // In the order of the stream, which must outlive the memory.
  virtual std::shared_ptr<void> allocate(Word bytes, void* stream) = 0;
  virtual std::shared_ptr<void> allocate_pinned(Word bytes) = 0;
  // Either side may be the host's.
  virtual void copy(void* target, const void* source, Word bytes, void* stream) = 0;
  virtual void zero(void* target, Word bytes, void* stream) = 0;
  virtual void synchronize(void* stream) = 0;
  virtual void synchronize_all() = 0;
  // Hands back to the system what `allocate` has kept for reuse.
  virtual void trim() = 0;
};

// A package for the CPU is linked with neither.
[[gnu::weak]] Device* open_device(Platform& platform, int index);
extern "C" [[gnu::weak]] GpuProgram* ix_load(Platform& platform, const Program& program);

}  // namespace ix
