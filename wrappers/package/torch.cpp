// A package on torch's stable C shim, with the entry points of an AOTInductor library.
#define TORCH_TARGET_VERSION 0x020b000000000000
#include <torch/csrc/stable/c/shim.h>

#include <unordered_map>

#include "model.h"

extern "C" [[gnu::weak, gnu::visibility("default")]] const char* torch_exception_get_what_without_backtrace();

namespace ix {
namespace {

using Handle = AtenTensorHandle;
constexpr int32_t kTorchCpu = 0, kTorchCuda = 1;

void check(AOTITorchError error, const char* doing) {
  if (!error) return;
  const char* cause = torch_exception_get_what_without_backtrace ? torch_exception_get_what_without_backtrace()
                                                                 : "see the standard error stream";
  throw std::runtime_error(std::string(doing) + " failed: " + cause);
}
#define IX_SHIM(function, ...) check(function(__VA_ARGS__), #function)

std::shared_ptr<void> own(Handle handle) {
  return {handle, [](void* each) { aoti_torch_delete_tensor_object(static_cast<Handle>(each)); }};
}

// None for what is not a dense tensor.
Value value_of(std::shared_ptr<void> owner) {
  Handle handle = static_cast<Handle>(owner.get());
  bool is_defined = false;
  int32_t layout = -1, type;
  if (handle) IX_SHIM(aoti_torch_is_defined, handle, &is_defined);
  if (is_defined) IX_SHIM(aoti_torch_get_layout, handle, &layout);
  Tensor tensor{std::move(owner)};
  int64_t rank, *sizes, *strides;
  if (layout != aoti_torch_layout_strided() || aoti_torch_get_data_ptr(handle, reinterpret_cast<void**>(&tensor.data)))
    return {};
  IX_SHIM(aoti_torch_get_dtype, handle, &tensor.dtype);
  IX_SHIM(aoti_torch_get_device_type, handle, &type);
  IX_SHIM(aoti_torch_get_device_index, handle, &tensor.device);
  IX_SHIM(aoti_torch_get_dim, handle, &rank);
  IX_SHIM(aoti_torch_get_sizes, handle, &sizes);
  IX_SHIM(aoti_torch_get_strides, handle, &strides);
  if (type != kTorchCuda) tensor.device = type == kTorchCpu ? kCpu : kOtherDevice;
  tensor.sizes.assign(sizes, sizes + rank);
  tensor.strides.assign(strides, strides + rank);
  if (!tensor.data && tensor.nbytes() && tensor.device != kOtherDevice) return {};
  return Value::of(std::move(tensor));
}

// A new handle. It shares its owner's storage, unless that would take another dtype from the middle of it.
Handle handle_of(const Tensor& tensor, bool must_own) {
  Handle base = static_cast<Handle>(tensor.owner.get()), made;
  int64_t rank = tensor.sizes.size();
  const Word *sizes = tensor.sizes.data(), *strides = tensor.strides.data();
  int32_t dtype = -1;
  int64_t start = -1;
  char* data = nullptr;
  if (base) {
    IX_SHIM(aoti_torch_get_dtype, base, &dtype);
    IX_SHIM(aoti_torch_get_storage_offset, base, &start);
    IX_SHIM(aoti_torch_get_data_ptr, base, reinterpret_cast<void**>(&data));
  }
  Word offset = tensor.nbytes() ? tensor.data - data : 0;
  if (dtype == tensor.dtype) {
    IX_SHIM(aoti_torch__reinterpret_tensor, base, rank, sizes, strides, offset / tensor.itemsize(), &made);
  } else if (start == 0) {
    IX_SHIM(aoti_torch__alloc_from_pool, base, offset, tensor.dtype, rank, sizes, strides, &made);
  } else if (must_own) {
    return handle_of(contiguous_copy(tensor, tensor.device), true);
  } else {
    IX_SHIM(aoti_torch_create_tensor_from_blob, tensor.data, rank, sizes, strides, 0, tensor.dtype,
            tensor.device >= 0 ? kTorchCuda : kTorchCpu, std::max(tensor.device, kCpu), &made);
  }
  return made;
}

const char* after(const char* type) { return *type == '?' || *type == '[' ? after(type + 1) : type + 1; }

// The dispatcher takes over whatever it is given.
StableIValue boxed(const Value& value, const char* type) {
  switch (*type) {
    case '?':
      return value.tag == kNone ? 0 : reinterpret_cast<StableIValue>(new StableIValue(boxed(value, type + 1)));
    case '[': {
      StableListHandle list;
      IX_SHIM(torch_new_list_reserve_size, value.items.size(), &list);
      for (const Value& item : value.items) IX_SHIM(torch_list_push_back, list, boxed(item, type + 1));
      return reinterpret_cast<StableIValue>(list);
    }
    case 'T': {
      Handle handle;
      if (value.tag == kTensor) return reinterpret_cast<StableIValue>(handle_of(value.tensor, false));
      IX_SHIM(aoti_torch_new_uninitialized_tensor, &handle);
      return reinterpret_cast<StableIValue>(handle);
    }
    case 's': {
      StringHandle text;
      IX_SHIM(torch_new_string_handle, value.text, std::strlen(value.text), &text);
      return reinterpret_cast<StableIValue>(text);
    }
    case 'D':
      return value.word >= 0 ? StableIValue(kTorchCuda) << 32 | value.word : uint32_t(-1);
  }
  return value.word;
}

Value unboxed(StableIValue word, const char* type) {
  switch (*type) {
    case '?':
      return word ? unboxed(*std::unique_ptr<StableIValue>(reinterpret_cast<StableIValue*>(word)), type + 1) : Value{};
    case '[': {
      auto list = reinterpret_cast<StableListHandle>(word);
      Value items{kList};
      size_t count;
      IX_SHIM(torch_list_size, list, &count);
      for (size_t index = 0; index < count; ++index) {
        IX_SHIM(torch_list_get_item, list, index, &word);
        items.items.push_back(unboxed(word, type + 1));
      }
      IX_SHIM(torch_delete_list, list);
      return items;
    }
    case 'T':
    case 'W':
      return value_of(own(reinterpret_cast<Handle>(word)));
    case 'b':
      return {kBool, Word(word & 1)};
  }
  return {*type == 'f' ? kFloat : kInt, Word(word)};
}

std::vector<Value> call_dispatcher(const CallInfo& info, const std::vector<Value>& arguments) {
  std::vector<StableIValue> stack;
  const char* type = info.arguments;
  for (const Value& argument : arguments) stack.push_back(boxed(argument, std::exchange(type, after(type))));
  stack.resize(stack.size() + std::strlen(info.results));
  check(torch_call_dispatcher(info.name, info.overload, stack.data(), TORCH_TARGET_VERSION), info.name);
  std::vector<Value> results;
  for (type = info.results; *type; type = after(type)) results.push_back(unboxed(stack[results.size()], type));
  return results;
}

// The dispatcher's entry cannot take a Scalar, but an op's own function can. Linux passes a function its integers and
// its doubles apart, each in order, so one signature serves all of them.
std::vector<Value> call_function(const CallInfo& info, const std::vector<Value>& arguments) {
  Word words[16] = {}, cells[32], *cell = cells;
  double reals[8] = {};
  size_t word = info.outs, real = 0, index = 0;
  std::vector<std::shared_ptr<void>> handles;
  std::list<std::vector<Word>> lists;
  auto plain = [&](const Value& value, char type) {
    if (type == 'T') return reinterpret_cast<Word>(handles.emplace_back(own(handle_of(value.tensor, false))).get());
    return type == 's'                  ? reinterpret_cast<Word>(value.text)
           : type == 'S' || type == 'f' ? fp64_bits(value.real())
                                        : value.word;
  };
  for (const char* type = info.arguments; *type; type = after(type), ++index) {
    const Value& value = arguments[index];
    if (index + info.outs >= arguments.size()) {
      words[index + info.outs - arguments.size()] = plain(value, *type);
    } else if (*type == '?') {
      words[word++] = value.tag == kNone ? 0 : reinterpret_cast<Word>(&(*cell++ = plain(value, type[1])));
    } else if (*type == '[') {
      std::vector<Word>& list = lists.emplace_back();
      for (const Value& item : value.items) list.push_back(plain(item, type[1]));
      words[word++] = reinterpret_cast<Word>(list.data());
      words[word++] = list.size();
    } else if (*type == 'S' || *type == 'f') {
      reals[real++] = value.real();
    } else {
      words[word++] = plain(value, *type);
    }
  }
  Word* made = cell;
  for (const char* type = info.results; *type; ++type) {
    if (*type == 'T') words[word++] = reinterpret_cast<Word>(cell++);
  }
  static thread_local std::unordered_map<const CallInfo*, void*> functions;
  void*& function = functions[&info];
  if (!function)
    function = symbol(std::strstr(info.function, "_cpu_") ? "libtorch_cpu.so" : package.torch_library, info.function);
  using W = Word;
  using D = double;
  const W* w = words;
  const D* r = reals;
  check(reinterpret_cast<AOTITorchError (*)(W, W, W, W, W, W, W, W, W, W, W, W, W, W, W, W, D, D, D, D, D, D, D, D)>(
            function)(w[0], w[1], w[2], w[3], w[4], w[5], w[6], w[7], w[8], w[9], w[10], w[11], w[12], w[13], w[14],
                      w[15], r[0], r[1], r[2], r[3], r[4], r[5], r[6], r[7]),
        info.name);
  std::vector<Value> results;
  for (const char* type = info.results; *type; ++type)
    results.push_back(*type == 'T' ? unboxed(*made++, type) : Value{});
  return results;
}

void* current_stream(const Model& model) {
  void* stream = nullptr;
  if (model.device() < 0) return stream;
  static auto get = reinterpret_cast<int32_t (*)(int32_t, void**)>(
      symbol(package.torch_library, "aoti_torch_get_current_cuda_stream"));
  check(get(model.device(), &stream), "finding the current stream");
  return stream;
}

// Takes over the inputs' handles, and gives a null one for an output that is None.
void run(Model& model, Handle* inputs, size_t input_count, Handle* outputs, size_t output_count, void* stream) {
  std::vector<std::shared_ptr<void>> handles;
  for (size_t index = 0; index < input_count; ++index) handles.push_back(own(std::exchange(inputs[index], nullptr)));
  if (output_count != size_t(package.outputs))
    throw std::runtime_error("the model has " + std::to_string(package.outputs) + " outputs");
  std::vector<Value> values;
  for (auto& handle : handles) values.push_back(value_of(std::move(handle)));
  Model::Scope scope(model, stream);
  for (const Value& each : model.run(values)) *outputs++ = each.tag == kTensor ? handle_of(each.tensor, true) : nullptr;
}

struct NamedHandle {
  const char* name;
  Handle handle;
};
using Constants = std::unordered_map<std::string, Handle>;

AOTITorchError update(Model* model, const Constants* given, bool inactive, bool complete, bool borrowed) {
  std::map<std::string, Tensor> tensors;
  for (auto& [name, handle] : *given) {
    Handle copy;
    IX_SHIM(aoti_torch_new_tensor_handle, handle, &copy);
    Value value = value_of(own(copy));
    if (value.tag != kTensor) throw std::runtime_error("constant " + name + " should be a dense tensor");
    tensors[name] = value.tensor;
  }
  Model::Scope scope(*model, current_stream(*model));
  model->update(tensors, inactive, complete, borrowed);
  return 0;
}

}  // namespace

Tensor backend::allocate(Tensor like) {
  Handle handle;
  auto empty = like.device == kPinned ? aoti_torch_empty_strided_pinned : aoti_torch_empty_strided;
  check(empty(like.sizes.size(), like.sizes.data(), like.strides.data(), like.dtype,
              like.device >= 0 ? kTorchCuda : kTorchCpu, std::max(like.device, kCpu), &handle),
        "allocating memory");
  like.owner = own(handle);
  IX_SHIM(aoti_torch_get_data_ptr, handle, reinterpret_cast<void**>(&like.data));
  return like;
}

void backend::copy(const Tensor& target, const Tensor& source) {
  auto to = own(handle_of(target, false)), from = own(handle_of(source, false));
  IX_SHIM(aoti_torch_copy_, static_cast<Handle>(to.get()), static_cast<Handle>(from.get()), 0);
}

std::vector<Value> backend::call(const CallInfo& info, std::vector<Value>& arguments) {
  return *info.function ? call_function(info, arguments) : call_dispatcher(info, arguments);
}

std::shared_ptr<void> backend::enter() {
  using Guard = void*;
  Guard guard = nullptr;
  int32_t (*leave)(Guard) = nullptr;
  if (place.gpu) {
    static void* create = symbol(package.torch_library, "aoti_torch_create_cuda_stream_guard");
    static void* destroy = symbol(package.torch_library, "aoti_torch_delete_cuda_stream_guard");
    check(reinterpret_cast<int32_t (*)(void*, int32_t, Guard*)>(create)(place.stream, place.index, &guard),
          "selecting the stream");
    leave = reinterpret_cast<decltype(leave)>(destroy);
  }
  bool had_gradients = aoti_torch_grad_mode_is_enabled();
  aoti_torch_grad_mode_set_enabled(false);
  return {guard, [=](Guard each) {
            aoti_torch_grad_mode_set_enabled(had_gradients);
            if (leave) leave(each);
          }};
}

// For inductor_ext's own loader.

IX_EXPORT const char* ix_run_torch(Model* model, Handle* inputs, size_t input_count, Handle* outputs,
                                   size_t output_count) {
  return reported([&] { run(*model, inputs, input_count, outputs, output_count, current_stream(*model)); });
}

IX_EXPORT const char* ix_update_torch(Model* model, const char** names, Handle* handles, size_t count, bool complete,
                                      bool borrowed) {
  Constants given;
  std::vector<std::shared_ptr<void>> owners;
  while (count-- > 0) owners.push_back(own(given[names[count]] = handles[count]));
  return reported([&] { update(model, &given, false, complete, borrowed); });
}

// For torch's loaders, which are C++. An error code would lose the message, so failures are thrown through to them.

#define IX_CONTAINER(name, ...) IX_EXPORT AOTITorchError AOTInductorModelContainer##name(__VA_ARGS__)

IX_CONTAINER(CreateWithDevice, Model** model, size_t, const char* device, const char*) {
  std::string name = device;
  if ((name.rfind("cuda", 0) == 0) != (ix_program.device >= 0))
    throw std::runtime_error(std::string("this package is for ") + package.target + ", not for " + name);
  int32_t index = name.size() > 5 ? std::stoi(name.substr(5)) : -1;
  if (ix_program.device >= 0 && index < 0) IX_SHIM(aoti_torch_get_current_device_index, &index);
  Dl_info own_file;
  dladdr(&package, &own_file);
  std::string folder = own_file.dli_fname;
  *model = new Model(folder.substr(0, folder.rfind('/') + 1) + "weights.bin", 0, index);
  return 0;
}

IX_CONTAINER(CreateWithExternalConstants, Model** model, size_t, const char* device, const char*,
             const NamedHandle* given, size_t count) {
  AOTInductorModelContainerCreateWithDevice(model, 1, device, nullptr);
  std::unique_ptr<Model> owner(*model);
  Constants constants;
  while (count-- > 0) constants[given[count].name] = given[count].handle;
  update(*model, &constants, false, false, true);
  return owner.release(), 0;
}

IX_CONTAINER(DidCallLoadConstants, Model*, bool* did) { return *did = true, 0; }
IX_EXPORT AOTITorchError AOTInductorGetLastError(const char** message) { return *message = "", 0; }

IX_CONTAINER(Delete, Model* model) { return delete model, 0; }

IX_CONTAINER(Run, Model* model, Handle* inputs, size_t input_count, Handle* outputs, size_t output_count, void* stream,
             void*) {
  return run(*model, inputs, input_count, outputs, output_count, stream), 0;
}

IX_CONTAINER(RunSingleThreaded, Model* model, Handle* inputs, size_t input_count, Handle* outputs, size_t output_count,
             void* stream, void*) {
  return run(*model, inputs, input_count, outputs, output_count, stream), 0;
}

IX_CONTAINER(GetCallSpec, Model*, const char** in, const char** out) {
  return *in = package.in_spec, *out = package.out_spec, 0;
}
IX_CONTAINER(GetNumInputs, Model*, size_t* count) { return *count = package.inputs.size, 0; }
IX_CONTAINER(GetNumOutputs, Model*, size_t* count) { return *count = package.outputs, 0; }
IX_CONTAINER(GetNumConstants, Model*, size_t* count) { return *count = package.names.size, 0; }
IX_CONTAINER(GetConstantName, Model*, size_t at, const char** name) { return *name = package.names.data[at].name, 0; }
IX_CONTAINER(GetConstantOriginalFQN, Model*, size_t at, const char** name) {
  return *name = package.names.data[at].name, 0;
}

IX_CONTAINER(GetConstantDtype, Model*, size_t at, int32_t* dtype) {
  return *dtype = package.constants.data[package.names.data[at].constant].dtype, 0;
}

IX_CONTAINER(ExtractConstantsMap, Model* model, Constants* found, bool inactive) {
  static thread_local std::vector<std::shared_ptr<void>> handles;  // the caller only borrows them
  handles.clear();
  for (const NameInfo& info : package.names) {
    handles.push_back(own((*found)[info.name] = handle_of(model->constant(info.constant, inactive), true)));
  }
  return 0;
}

IX_CONTAINER(UpdateConstantBuffer, Model* model, Constants* given, bool inactive, bool complete) {
  return update(model, given, inactive, complete, false);
}

IX_CONTAINER(UpdateConstantBufferFromCpu, Model* model, Constants* given, bool inactive, bool complete) {
  return update(model, given, inactive, complete, false);
}

IX_CONTAINER(UpdateUserManagedConstantBuffer, Model* model, Constants* given, bool inactive, bool complete) {
  return update(model, given, inactive, complete, true);
}

IX_CONTAINER(UpdateInactiveConstantBuffer, Model* model, Constants* given) {
  return update(model, given, true, true, false);
}
IX_CONTAINER(SwapConstantBuffer, Model* model) { return model->swap(), 0; }
IX_CONTAINER(RunConstantFolding, Model*, bool, void*, void*) { return 0; }  // nothing is derived from the weights

IX_CONTAINER(FreeInactiveConstantBuffer, Model* model) {
  Model::Scope scope(*model, current_stream(*model));
  return model->drop_inactive(), 0;
}

IX_CONTAINER(GetConstantsBlobSize, Model*, uint64_t* size) { return *size = 0, 0; }

IX_EXPORT AOTITorchError AOTInductorModelUpdateConstantsFromBlob(Model*, const uint8_t*) {
  throw std::runtime_error("this package's weights are replaced by name, with load_constants");
}

}  // namespace ix
