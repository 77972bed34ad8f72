/* Runs a standalone package from C or C++, on Linux. There is nothing to link but -ldl.
 *
 * A function that returns a string returns NULL on success, and otherwise what went wrong. That text lasts until the
 * thread's next failure. Several threads may run one model at once.
 */
#ifndef INDUCTOR_EXT_STANDALONE_H
#define INDUCTOR_EXT_STANDALONE_H

#include <dlfcn.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define IX_API_VERSION 1

/* The parts of DLPack 1 that are needed, unless its own header came first. */
#ifndef DLPACK_MAJOR_VERSION
enum { kDLCPU = 1, kDLCUDA = 2, kDLCUDAHost = 3, kDLROCM = 10 };
enum { kDLInt = 0, kDLUInt = 1, kDLFloat = 2, kDLBfloat = 4, kDLComplex = 5, kDLBool = 6 };
typedef struct {
  int32_t device_type, device_id;
} DLDevice;
typedef struct {
  uint8_t code, bits;
  uint16_t lanes;
} DLDataType;
typedef struct {
  void* data;
  DLDevice device;
  int32_t ndim;
  DLDataType dtype;
  int64_t* shape;
  int64_t* strides; /* in elements; NULL if contiguous */
  uint64_t byte_offset;
} DLTensor;
typedef struct DLManagedTensorVersioned {
  struct {
    uint32_t major, minor;
  } version;
  void* manager_ctx;
  void (*deleter)(struct DLManagedTensorVersioned* self);
  uint64_t flags;
  DLTensor dl_tensor;
} DLManagedTensorVersioned;
#endif

/* A stream is a CUstream or a hipStream_t, or NULL for the default one. It must outlive the model and the tensors. */
typedef struct {
  void* model;
  /* Enqueues a call. Each output is the caller's, to free with its deleter. An output that is None is NULL. */
  const char* (*run)(void* model, const DLTensor* inputs, size_t input_count, DLManagedTensorVersioned** outputs,
                     size_t output_count, void* stream);
  /* A contiguous copy on the model's GPU, or with `to_host` on the CPU. It is complete when this returns. */
  const char* (*copy)(void* model, const DLTensor* source, int to_host, DLManagedTensorVersioned** copy, void* stream);
  const char* (*synchronize)(void* model, void* stream);
  void (*destroy)(void* model);
} IxModel;

static inline uint64_t ix_number_(const unsigned char* bytes, int width) {
  uint64_t value = 0;
  memcpy(&value, bytes, width);
  return value;
}

/* Finds an uncompressed entry of a zip file by its name below the top folder. Returns where it starts, or 0. */
static inline uint64_t ix_find_(const unsigned char* zip, uint64_t length, const char* name, uint64_t* size) {
  if (length < 98 || memcmp(zip + length - 22, "PK\5\6", 4)) return 0;
  uint64_t at =
      memcmp(zip + length - 98, "PK\6\6", 4) ? ix_number_(zip + length - 6, 4) : ix_number_(zip + length - 50, 8);
  while (at < length - 46 && !memcmp(zip + at, "PK\1\2", 4)) {
    const unsigned char* entry = zip + at;
    uint64_t name_length = ix_number_(entry + 28, 2), header = ix_number_(entry + 42, 4);
    at += 46 + name_length + ix_number_(entry + 30, 2) + ix_number_(entry + 32, 2);
    if (at > length - 22) return 0;
    const unsigned char *slash = (const unsigned char*)memchr(entry + 46, '/', name_length),
                        *end = entry + 46 + name_length;
    if (!slash || (size_t)(end - slash - 1) != strlen(name) || memcmp(slash + 1, name, strlen(name))) continue;
    *size = ix_number_(entry + 24, 4);
    if (*size == UINT32_MAX) *size = ix_number_(end + 4, 8), end += 16; /* both sizes are in the zip64 field */
    if (header == UINT32_MAX) header = ix_number_(end + 4, 8);
    if (ix_number_(entry + 10, 2) || header > length - 30) return 0;
    header += 30 + ix_number_(zip + header + 26, 2) + ix_number_(zip + header + 28, 2);
    return header <= length && *size <= length - header ? header : 0;
  }
  return 0;
}

/* Loads the model `name`, which is "model" unless the package has several, onto the GPU numbered `device`. */
static inline const char* ix_open(const char* path, const char* name, int device, IxModel* result) {
  char entry[512], library_path[64];
  struct stat status;
  uint64_t size = 0, weights_size, start, weights;
  int file = open(path, O_RDONLY);
  if (file < 0) return "the package cannot be opened";
  void* zip = fstat(file, &status) ? MAP_FAILED : mmap(NULL, status.st_size, PROT_READ, MAP_PRIVATE, file, 0);
  close(file);
  if (zip == MAP_FAILED) return "the package cannot be read";
  snprintf(entry, sizeof entry, "data/aotinductor/%s/%s.wrapper.so", name, name);
  start = ix_find_((const unsigned char*)zip, status.st_size, entry, &size);
  weights = ix_find_((const unsigned char*)zip, status.st_size, "data/constants/weights.bin", &weights_size);
  /* The copy stays open, because the loader knows a library by its path. */
  file = start && weights ? (int)syscall(SYS_memfd_create, "inductor_ext package", 1) : -1;
  int is_copied = file >= 0 && write(file, (const char*)zip + start, size) == (ssize_t)size;
  munmap(zip, status.st_size);
  if (!is_copied) return "the package is truncated, is compressed, or has no model of that name";
  snprintf(library_path, sizeof library_path, "/proc/self/fd/%d", file);
  void* library = dlopen(library_path, RTLD_NOW | RTLD_LOCAL);
  if (!library)
    return strstr(dlerror(), "libtorch") ? "the package is not standalone"
                                         : "the package is damaged, or is for another system";
  uint32_t (*version)(void);
  const char* (*create)(const char*, uint64_t, int32_t, void**);
  *(void**)&version = dlsym(library, "ix_api_version");
  *(void**)&create = dlsym(library, "ix_create");
  *(void**)&result->run = dlsym(library, "ix_run");
  *(void**)&result->copy = dlsym(library, "ix_copy");
  *(void**)&result->synchronize = dlsym(library, "ix_synchronize");
  *(void**)&result->destroy = dlsym(library, "ix_destroy");
  if (version && version() > IX_API_VERSION) return "the package is of a newer format than this header";
  if (!version || !result->run) return "the package is not standalone";
  return create(path, weights, device, &result->model);
}

#endif
