// What passes between a host and the GPU runtime.
#pragma once

#include <atomic>
#include <cstddef>
#include <memory>
#include <stdexcept>
#include <string>

#include "program.h"

namespace ix {

struct Counters {
  std::atomic<Word> calls{0};
  std::atomic<Word> plain_launches{0};
  std::atomic<Word> ops{0};
  std::atomic<Word> python_ops{0};
  std::atomic<Word> recordings{0};
  std::atomic<Word> failed_recordings{0};
  std::atomic<Word> replays{0};
  std::atomic<Word> replayed_nodes{0};
  std::atomic<Word> repointed_nodes{0};
};

inline void count(std::atomic<Word>& counter, Word amount = 1) { counter.fetch_add(amount, std::memory_order_relaxed); }

[[noreturn]] inline void fail_check(std::string message, int count, const Word* values) {
  for (size_t at = std::string::npos; count-- > 0 && (at = message.rfind("{}", at)) != std::string::npos;) {
    message.replace(at, 2, std::to_string(values[count]));
  }
  throw std::runtime_error(message);
}

// Memory that library ops allocate while they are recorded. It must outlive those recordings.
class Pool {
 public:
  virtual ~Pool() = default;
  virtual Word reserved_bytes() const = 0;
};

// The process-wide services of a host.
class Platform {
 public:
  Counters counters;

  virtual void* driver_symbol(const char* name) = 0;
  virtual void* current_stream(int device) = 0;
  // Memory for use on the current stream.
  virtual std::shared_ptr<void> allocate(int device, Word bytes) = 0;
  // False while something observes each op, which a replay would hide from it.
  virtual bool may_skip_ops() = 0;
  // Changes whenever a library op on this thread and stream would launch other kernels or use another workspace.
  virtual Word library_state(void* stream) = 0;
  virtual std::unique_ptr<Pool> new_pool(int device) = 0;
  // Calls body(context) with ops directed to `capturing`, and their allocations to `pool`, if there is one.
  virtual void record(int device, void* capturing, Pool* pool, void (*body)(const void*), const void* context) = 0;
};

// A Program with its kernels loaded.
class GpuProgram {
 public:
  virtual ~GpuProgram() = default;
  virtual void run(Call call) = 0;
};

// The type of the runtime's one export, ix_load.
using LoadGpuProgram = GpuProgram* (*)(Platform&, const Program&);

}  // namespace ix
