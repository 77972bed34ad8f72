// A package on the driver alone, with the entry points that <inductor_ext/standalone.h> finds.
#include <inductor_ext/standalone.h>

#include <random>

#include "blas.h"
#include "model.h"

namespace ix {
namespace {

int32_t gpu_type() { return std::strncmp(package.target, "gfx", 3) ? kDLCUDA : kDLROCM; }

Tensor borrowed(const DLTensor& given) {
  Tensor tensor{nullptr, static_cast<char*>(given.data) + given.byte_offset, -1};
  for (int dtype = 0; dtype < 64 && given.dtype.lanes == 1; ++dtype) {
    if (describe(dtype).dlpack_code == given.dtype.code && 8 * describe(dtype).itemsize == given.dtype.bits)
      tensor.dtype = dtype;
  }
  int32_t type = given.device.device_type;
  tensor.device = type == gpu_type()                      ? given.device.device_id
                  : type == kDLCPU || type == kDLCUDAHost ? kCpu
                                                          : kOtherDevice;
  tensor.sizes.assign(given.shape, given.shape + given.ndim);
  tensor.strides =
      given.strides ? std::vector<Word>(given.strides, given.strides + given.ndim) : contiguous_strides(tensor.sizes);
  return tensor;
}

struct Managed : DLManagedTensorVersioned {
  Tensor tensor;
};

DLManagedTensorVersioned* managed(const Tensor& source) {
  auto* made = new Managed{{{1, 0}}, source.owner.use_count() ? source : contiguous_copy(source, source.device)};
  Tensor& tensor = made->tensor;
  DType dtype = describe(tensor.dtype);
  made->deleter = [](DLManagedTensorVersioned* each) { delete static_cast<Managed*>(each); };
  made->dl_tensor = {tensor.data,
                     {tensor.device >= 0 ? gpu_type() : kDLCPU, std::max(tensor.device, 0)},
                     int32_t(tensor.sizes.size()),
                     {uint8_t(dtype.dlpack_code), uint8_t(8 * dtype.itemsize), 1},
                     tensor.sizes.data(),
                     tensor.strides.data()};
  return made;
}

bool is_dense(const Tensor& tensor) {
  return tensor.nbytes() ==
         std::accumulate(tensor.sizes.begin(), tensor.sizes.end(), tensor.itemsize(), std::multiplies<>());
}

void move(const Tensor& target, const Tensor& source) {
  if (target.device < 0 && source.device < 0) return void(std::memmove(target.data, source.data, source.nbytes()));
  place.gpu->copy(target.data, source.data, source.nbytes(), place.stream);
  if (target.device < 0 || source.device < 0) place.gpu->synchronize(place.stream);
}

// The same layout in the host's memory.
Tensor mirrored(const Tensor& tensor, bool with_contents) {
  if (tensor.device < 0) return tensor;
  Tensor mirror = backend::allocate({nullptr, nullptr, tensor.dtype, kCpu, tensor.sizes, tensor.strides});
  if (with_contents) move(mirror, tensor);
  return mirror;
}

void copy_elements(const Tensor& target, const Tensor& source, size_t dim, char* to, const char* from, Word width) {
  if (dim == target.sizes.size()) return void(std::memcpy(to, from, width));
  for (Word at = 0; at < target.sizes[dim]; ++at) {
    copy_elements(target, source, dim + 1, to + at * target.strides[dim] * width,
                  from + at * source.strides[dim] * width, width);
  }
}

// The seeds of Inductor's random numbers.
void draw(Word low, Word high, const Tensor& out) {
  static thread_local std::mt19937_64 engine{std::random_device()()};
  Tensor seeds = mirrored(out, false);
  std::generate_n(reinterpret_cast<Word*>(seeds.data), seeds.nbytes() / sizeof(Word),
                  [&] { return std::uniform_int_distribution<Word>(low, high - 1)(engine); });
  move(out, seeds);
}

}  // namespace

Tensor backend::allocate(Tensor like) {
  Word bytes = like.nbytes();
  like.owner = like.device >= 0         ? place.gpu->allocate(bytes, place.stream)
               : like.device == kPinned ? place.gpu->allocate_pinned(bytes)
                                        : std::shared_ptr<void>(new char[bytes], std::default_delete<char[]>());
  like.data = static_cast<char*>(like.owner.get());
  return like;
}

// With no kernel for it, a change of layout goes by way of the host.
void backend::copy(const Tensor& target, const Tensor& source) {
  if (!target.nbytes()) return;
  if (source.has_strides(target.strides) && is_dense(source)) return move(target, source);
  Tensor to = mirrored(target, !is_dense(target)), from = mirrored(source, true);
  copy_elements(to, from, 0, to.data, from.data, to.itemsize());
  if (target.device >= 0) move(target, to);
}

// inductor_ext/package/calls.py lets no other op through.
std::vector<Value> backend::call(const CallInfo& info, std::vector<Value>& arguments) {
  std::string_view name = info.name;
  const Tensor& first = arguments[0].tensor;
  if (name == "aten::clone") return {Value::of(contiguous_copy(first, first.device))};
  if (name == "aten::copy_") copy(first, arguments[1].tensor);
  if (name == "aten::zero_") place.gpu->zero(first.data, first.nbytes(), place.stream);
  if (name == "aten::randint") draw(arguments[0].word, arguments[1].word, arguments.back().tensor);
  if (name == "aten::mm" || name == "aten::bmm") Blas::multiply(first, arguments[1].tensor, arguments[2].tensor);
  return {};
}

std::shared_ptr<void> backend::enter() { return nullptr; }

IX_EXPORT const char* ix_run(Model* model, const DLTensor* inputs, size_t input_count,
                             DLManagedTensorVersioned** outputs, size_t output_count, void* stream) {
  return reported([&] {
    if (output_count != size_t(package.outputs))
      throw std::runtime_error("the model has " + std::to_string(package.outputs) + " outputs");
    std::vector<Value> values;
    while (values.size() < input_count) values.push_back(Value::of(borrowed(*inputs++)));
    Model::Scope scope(*model, stream);
    for (const Value& each : model->run(values)) *outputs++ = each.tag == kTensor ? managed(each.tensor) : nullptr;
  });
}

IX_EXPORT const char* ix_copy(Model* model, const DLTensor* source, int to_host, DLManagedTensorVersioned** copy,
                              void* stream) {
  return reported([&] {
    Tensor tensor = borrowed(*source);
    if (tensor.dtype < 0 || (tensor.device != kCpu && tensor.device != model->device()))
      throw std::runtime_error("a tensor that is " + layout_name(tensor) + " cannot be copied");
    if (tensor.device >= 0 &&
        std::any_of(tensor.strides.begin(), tensor.strides.end(), [](Word each) { return each < 0; }))
      throw std::runtime_error("a tensor on the GPU has a negative stride");
    Model::Scope scope(*model, stream);
    *copy = managed(contiguous_copy(tensor, to_host ? kCpu : model->device()));
    place.gpu->synchronize(stream);
  });
}

// For inductor_ext.standalone, which cannot be called back at every point where a consumer may drop a tensor.

IX_EXPORT void ix_release(DLManagedTensorVersioned* tensor) { tensor->deleter(tensor); }

// A Python capsule that shares the tensor, in DLPack's present form or its earlier one.
IX_EXPORT void* ix_capsule(Managed* tensor, bool versioned, void* (*create)(void*, const char*, void (*)(void*)),
                           int (*is_named)(void*, const char*), void* (*address)(void*, const char*)) {
  struct Unversioned {
    DLTensor tensor;
    DLManagedTensorVersioned* owner;
    void (*deleter)(Unversioned*);
  };
  static auto named = is_named;
  static auto open = address;
  auto drop_if_unused = [](void* capsule) {
    if (named(capsule, "dltensor_versioned")) ix_release(static_cast<Managed*>(open(capsule, "dltensor_versioned")));
    if (auto old = named(capsule, "dltensor") ? static_cast<Unversioned*>(open(capsule, "dltensor")) : nullptr)
      old->deleter(old);
  };
  DLManagedTensorVersioned* shared = managed(tensor->tensor);
  if (versioned) return create(shared, "dltensor_versioned", drop_if_unused);
  auto deleter = [](Unversioned* each) { ix_release(std::unique_ptr<Unversioned>(each)->owner); };
  return create(new Unversioned{shared->dl_tensor, shared, deleter}, "dltensor", drop_if_unused);
}

IX_EXPORT const char* ix_synchronize(Model* model, void* stream) {
  return reported([&] {
    Model::Scope scope(*model, stream);
    place.gpu->synchronize(stream);
  });
}

}  // namespace ix
