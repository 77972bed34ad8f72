// All that a generated wrapper sees. It includes nothing of torch, of a GPU toolkit or of the C++ library.
//
// A call has numbered slots: the inputs first, then blocks of memory and the results of ops. Steps describe their
// operands as words:
//
//   view    slot, byte offset, dtype, device, whole, rank, sizes..., strides...
//   value   a Tag, then what the tag's comment names
//   launch  grid x, y, z, then for each parameter
//             'w'  slot (or -1), offset: the argument is the slot's address plus the offset
//             'm'  slot, offset, element type, element size, swizzle, rank, box..., sizes..., strides...
//
// Failures are C++ exceptions. They pass through a wrapper, which owns nothing, to the host that called it.
#pragma once

#include "scalars.h"

#define IX_EXPORT extern "C" __attribute__((visibility("default")))

// Puts a file, from the folder that the compiler runs in, into the library.
#define IX_EMBED(name)                                                                                  \
  asm(".pushsection .rodata\n.balign 64\n" #name ":\n.incbin \"" #name ".bin\"\n.byte 0\n.popsection"); \
  extern "C" __attribute__((visibility("hidden"))) const char name[]

namespace ix {

constexpr int kAbiVersion = 1;

// A device is a GPU's index, or one of these.
constexpr int kCpu = -1, kPinned = -2, kMeta = -3;

enum Tag : Word {
  kNone,
  kTensor,           // view
  kInt,              // value
  kFloat,            // bits
  kBool,             // value
  kComplex,          // real bits, imaginary bits
  kString,           // index in Program::strings
  kDevice,           // device
  kNumberAsTensor,   // value
  kUndefinedTensor,  // 0
  kList,             // count, values...
  kEarlierOutput,    // index
};

enum class Measure { size, stride, offset };
enum class OpKind { library, native, python };

template <class T>
struct Span {
  const T* data;
  int size;
  const T* begin() const { return data; }
  const T* end() const { return data + size; }
};

struct OpInfo {
  const char* name;
  const char* overload;
  OpKind kind;
};

struct KernelInfo {
  const char* entry;
  const char* params;
  const char* image;
  Word image_size;
  int device, threads, shared_bytes, cluster;
  bool cooperative, dependent_launch, prefers_shared;
};

// Memory, tensors and ops, for one call.
class Host {
 public:
  virtual void allocate(int slot, Word bytes, int device) = 0;
  virtual void release(int slot) = 0;
  // aligned, write back, view
  virtual void expect(const char* label, const Word* words) = 0;
  virtual Word measure(int slot, Measure what, int dim) = 0;
  virtual Word int_item(const Word* view) = 0;
  virtual double float_item(const Word* view) = 0;
  // A value for each argument of the schema, the number of results, then for each: slot, index, item
  virtual void op(int index, const Word* words) = 0;
  // slots..., values...
  virtual void bind(int count, const Word* words) = 0;
  virtual void output(int count, const Word* values) = 0;
  // Each of the `count` values replaces one "{}" in the message.
  [[noreturn]] virtual void fail(const char* message, int count, const Word* values) = 0;
};

struct Region {
  int id;
  bool has_library_ops;
  Span<Word> sizes;   // the values of the symbols that a recording bakes in
  Span<Word> pinned;  // slots whose addresses it bakes in
  Span<Word> moving;  // slots that it re-points
};

// Kernel launches and replay, for one call.
class Gpu {
 public:
  // A kernel that is built for it starts before the last has ended, if it directly `follows` another of this program.
  virtual void launch(int kernel, bool follows, const Word* words) = 0;
  // Like Host::allocate, but at the same address on every call that can replay.
  virtual void scratch(int slot, Word bytes, int device) = 0;
  // Has the effect of body(context), which it calls only to launch plainly or to record.
  virtual void replay(const Region& region, void (*body)(const void*), const void* context) = 0;
};

template <class Body>
void replay(Gpu& gpu, const Region& region, const Body& body) {
  gpu.replay(region, [](const void* context) { (*static_cast<const Body*>(context))(); }, &body);
}

struct Call {
  Host* host;
  Gpu* gpu;
  char** data;  // each slot's address
};

struct Program {
  int abi_version;
  const char* name;
  int device;
  int slots;
  Span<bool> inputs;  // for each, whether the program releases it before the call ends
  Span<OpInfo> ops;
  Span<KernelInfo> kernels;
  Span<const char*> strings;
  void (*run)(const Call&);
};

}  // namespace ix
