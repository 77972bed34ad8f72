// What a package's wrapper says of its model, beside the Program. codegen/package.py prints it.
#pragma once

#include "program.h"

namespace ix {

struct InputInfo {
  const char* name;
  int dtype, device, rank;
  bool mutated;
};

// Bytes of the weights file.
struct StorageInfo {
  Word offset, bytes;
  int device;
  uint64_t checksum;  // the sum of its 64-bit words
};

// One of the Program's last inputs.
struct ConstantInfo {
  int storage;
  Word offset;
  int dtype, rank;
  const Word* layout;  // sizes, then strides
};

struct NameInfo {
  const char* name;
  int constant;
};

// How the host calls an op. `arguments` has a letter for each, after any "?" for optional and "[" for a list:
// (T)ensor, (i)nt, (f)loat, (b)ool, (s)tring, (D)evice or (S)calar. `results` has the same, and "W" for an argument.
struct CallInfo {
  const char* name;
  const char* overload;
  const char* function;  // in torch's C shim; empty for a call through the dispatcher
  const char* arguments;
  const char* results;
  int outs;  // the last arguments, which the shim takes first
};

struct NativeInfo {
  const char* key;
  const char* image;
  Word image_size;
};

struct Package {
  const char* target;
  const char* cpu_features;  // as in /proc/cpuinfo, without underscores
  const char* driver_library;
  const char* torch_library;
  const char* in_spec;
  const char* out_spec;
  int outputs;
  bool tf32;
  Span<InputInfo> inputs;
  Span<StorageInfo> storages;
  Span<ConstantInfo> constants;
  Span<NameInfo> names;
  Span<CallInfo> calls;
  Span<NativeInfo> natives;
};

extern const Package package;

}  // namespace ix

IX_EXPORT const ix::Program ix_program;
