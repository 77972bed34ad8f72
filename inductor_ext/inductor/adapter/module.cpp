// The Python module that runs a built wrapper on torch's tensors.
#include <ATen/record_function.h>

#include <algorithm>

#include "native.h"
#include "paths.h"

namespace ix {
namespace {

TorchPlatform& platform = *new TorchPlatform;

template <class Body>
PyObject* guarded(Body body) {
  try {
    return body().release();
  } catch (const PythonError&) {
  } catch (const ZeroDivision&) {
    PyErr_SetString(PyExc_ZeroDivisionError, "division or modulo by zero");
  } catch (const std::exception&) {
    torch::translate_exception_to_python(std::current_exception());
  }
  return nullptr;
}

c10::IValue number(PyObject* object) {
  if (PyBool_Check(object)) return object == Py_True;
  if (PyFloat_Check(object)) return PyFloat_AS_DOUBLE(object);
  if (!PyLong_Check(object)) return {};  // an input that the program does not read
  int64_t value = PyLong_AsLongLong(object);
  if (value == -1 && PyErr_Occurred()) throw PythonError{};
  return value;
}

Owned to_python(const c10::IValue& value) {
  if (value.isTensor()) return checked(THPVariable_Wrap(value.toTensor()));
  if (value.isBool()) return retain(value.toBool() ? Py_True : Py_False);
  if (value.isInt()) return checked(PyLong_FromLongLong(value.toInt()));
  if (value.isDouble()) return checked(PyFloat_FromDouble(value.toDouble()));
  return retain(Py_None);
}

class Runner {
 public:
  Runner(const char* path, PyObject* constants, LoadGpuProgram load)
      : library_(dlopen(path, RTLD_NOW | RTLD_LOCAL), dlclose), constants_(retain(constants)) {
    TORCH_CHECK(library_, dlerror());
    program_ = static_cast<const Program*>(dlsym(library_.get(), "ix_program"));
    TORCH_CHECK(program_ && program_->abi_version == kAbiVersion, path, " is not a wrapper of this version");
    std::string file(path);  // ends in a hash, which tells graphs apart
    label_ = std::string("inductor_ext ") + program_->name + " " + file.substr(file.rfind('-') + 1, 8);
    for (const OpInfo& op : program_->ops) {
      ops_.push_back(std::string_view(op.name).starts_with("aten::") ? std::optional(TorchHost::find(op))
                                                                     : std::nullopt);
    }
    if (load) gpu_.reset(load(platform, *program_));
  }

  // A boxed call empties its list, so that an input whose last holder it was is freed at its last use.
  Owned run(c10::ArrayRef<PyObject*> args, PyObject* box) {
    size_t expected = program_->inputs.size - items(constants_.get()).size();
    TORCH_CHECK_TYPE(args.size() == expected, program_->name, " takes ", expected, " inputs, not ", args.size());
    TorchHost host(platform, *program_, ops_);
    std::vector<Owned> borrowed(box ? args.size() : 0);
    int slot = 0;
    for (PyObject* arg : args) {
      c10::TensorImpl* tensor = tensor_of(arg);
      if (!tensor) {
        host.hold(slot, number(arg));
        if (box) borrowed[slot] = retain(arg);
      } else if (box && program_->inputs.data[slot] && Py_REFCNT(arg) == 1) {
        host.hold(slot, TorchHost::share(tensor));
      } else {
        host.borrow(slot, tensor);
        if (box) borrowed[slot] = retain(arg);
      }
      ++slot;
    }
    for (PyObject* constant : items(constants_.get())) host.borrow(slot++, tensor_of(constant));
    if (box && PyList_SetSlice(box, 0, PY_SSIZE_T_MAX, nullptr)) throw PythonError{};

    count(platform.counters.calls);
    {
      WithoutGil released;
      std::optional<at::RecordFunction> range;
      if (auto callbacks = at::getStepCallbacksUnlessEmpty(at::RecordScope::USER_SCOPE)) {
        range.emplace(std::move(*callbacks)).before(label_.c_str());
      }
      Call call{&host, nullptr, host.data.data()};
      gpu_ ? gpu_->run(call) : program_->run(call);
    }

    Owned outputs = checked(PyTuple_New(host.outputs.size()));
    Py_ssize_t index = 0;
    for (const TorchHost::Output& output : host.outputs) {
      size_t input = output.input;
      Owned item = output.earlier >= 0 ? retain(PyTuple_GET_ITEM(outputs.get(), output.earlier))
                   : output.input < 0  ? to_python(output.value)
                   : input >= expected ? retain(items(constants_.get())[input - expected])
                                       : retain(box ? borrowed[input].get() : args[input]);
      PyTuple_SET_ITEM(outputs.get(), index++, item.release());
    }
    return outputs;
  }

  // Does, for a graph that needs no more of it, what AOTAutograd's wrapper would have.
  Owned run_unwrapped(c10::ArrayRef<PyObject*> args) {
    c10::AutoGradMode no_grad(false);
    c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    for (size_t index : versioned) {
      c10::TensorImpl* tensor = tensor_of(args.at(index));
      if (tensor && !tensor->is_inference()) tensor->bump_version();
    }
    return run(args, nullptr);
  }

  std::vector<size_t> versioned;

 private:
  std::unique_ptr<void, int (*)(void*)> library_;
  Owned constants_;
  std::string label_;
  const Program* program_ = nullptr;
  OpHandles ops_;
  std::unique_ptr<GpuProgram> gpu_;
};

template <class Object>
Object& object_in(PyObject* capsule) {
  return *static_cast<Object*>(PyCapsule_GetPointer(capsule, nullptr));
}

// Two functions that own the object between them.
template <class Object>
Owned bind(std::unique_ptr<Object> object, PyMethodDef& first, PyMethodDef& second) {
  Owned self =
      checked(PyCapsule_New(object.release(), nullptr, [](PyObject* each) { delete &object_in<Object>(each); }));
  return checked(Py_BuildValue("NN", PyCFunction_New(&first, self.get()), PyCFunction_New(&second, self.get())));
}

PyObject* call_boxed(PyObject* self, PyObject* box) {
  return guarded([&] {
    TORCH_CHECK_TYPE(PyList_Check(box), "a compiled graph takes a list of inputs");
    return object_in<Runner>(self).run(items(box), box);
  });
}

PyObject* call_unwrapped(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  return guarded([&] { return object_in<Runner>(self).run_unwrapped({args, static_cast<size_t>(count)}); });
}

template <class Function>
PyCFunction method(Function function) {
  return reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(function));
}

PyMethodDef boxed_method{"call", call_boxed, METH_O, nullptr};
PyMethodDef unwrapped_method{"call_unwrapped", method(call_unwrapped), METH_FASTCALL, nullptr};

// load(path, constants, ix_load's address or 0, inputs whose version is bumped)
// returns the boxed and the unwrapped function.
PyObject* load(PyObject*, PyObject* args) {
  return guarded([&] {
    PyObject *path, *constants, *versioned;
    unsigned long long loader;
    if (!PyArg_ParseTuple(args, "SO!KO!", &path, &PyTuple_Type, &constants, &loader, &PyTuple_Type, &versioned)) {
      throw PythonError{};
    }
    auto runner =
        std::make_unique<Runner>(PyBytes_AS_STRING(path), constants, reinterpret_cast<LoadGpuProgram>(loader));
    for (PyObject* index : items(versioned)) runner->versioned.push_back(PyLong_AsSize_t(index));
    return bind(std::move(runner), boxed_method, unwrapped_method);
  });
}

PyObject* paths_hold(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  return guarded([&] { return retain(object_in<Paths>(self).hold({args, args + count}) ? Py_True : Py_False); });
}

PyObject* paths_call(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  return guarded([&] { return object_in<Paths>(self).call(args[0], {args + 1, args + count}); });
}

PyMethodDef hold_method{"hold", method(paths_hold), METH_FASTCALL, nullptr};
PyMethodDef call_method{"gather", method(paths_call), METH_FASTCALL, nullptr};

// paths(roots, the number of slots) returns hold(*variables) and gather(function, *variables).
PyObject* paths(PyObject*, PyObject* const* args, Py_ssize_t) {
  return guarded(
      [&] { return bind(std::make_unique<Paths>(args[0], PyLong_AsSize_t(args[1])), hold_method, call_method); });
}

// admit(checks, decide, globals, variables): whether both checks pass, if there are any, or else decide(variables).
PyObject* admit(PyObject*, PyObject* const* args, Py_ssize_t) {
  if (PyList_GET_SIZE(args[0])) {
    Owned first = retain(items(args[0])[0]), second = retain(items(args[0])[1]);
    Owned verdict(PyObject_CallFunctionObjArgs(first.get(), args[3], args[2], nullptr));
    if (verdict.get() == Py_True) verdict.reset(PyObject_CallOneArg(second.get(), args[3]));
    if (verdict.get() != Py_False) return verdict.release();
  }
  return PyObject_CallOneArg(args[1], args[3]);
}

// fetch(access, key, object) takes one step.
PyObject* fetch(PyObject*, PyObject* const* args, Py_ssize_t) {
  return guarded([&] {
    Owned found = Step(Step::Access(PyLong_AsLong(args[0])), args[1]).take(args[2], nullptr).found;
    if (!found && !PyErr_Occurred()) PyErr_SetNone(PyExc_KeyError);
    return found;
  });
}

// start_gpu(gpu, the stream getter's address, the handle of torch's GPU library or 0)
PyObject* start_gpu(PyObject*, PyObject* args) {
  PyObject* gpu;
  unsigned long long get_stream, library;
  if (!PyArg_ParseTuple(args, "OKK", &gpu, &get_stream, &library)) return nullptr;
  platform.start(gpu, reinterpret_cast<TorchPlatform::StreamGetter>(get_stream), reinterpret_cast<void*>(library));
  Py_RETURN_NONE;
}

NativeKernels& native_kernels = *new NativeKernels;

void run_native(const c10::OperatorHandle&, torch::jit::Stack* stack) { native_kernels.call(platform, *stack); }

// start_native(loader)
PyObject* start_native(PyObject*, PyObject* loader) {
  return guarded([&] {
    native_kernels.set_loader(loader);
    for (const char* name : {"inductor_ext::native", "inductor_ext::native_unrecorded"}) {
      new c10::RegistrationHandleRAII(c10::Dispatcher::singleton().registerImpl(
          {name, ""}, c10::DispatchKey::CompositeExplicitAutograd,
          c10::KernelFunction::makeFromBoxedFunction<&run_native>(), std::nullopt, nullptr, "inductor_ext"));
    }
    return retain(Py_None);
  });
}

struct Extent {
  const char *begin = nullptr, *end = nullptr;
  explicit Extent(c10::TensorImpl* tensor) {
    if (!tensor || !tensor->has_storage() || tensor->is_empty() || tensor->is_python_dispatch()) return;
    begin = static_cast<const char*>(tensor->data());
    end = begin + View{0, 0, tensor->dtype().toScalarType(), 0, false, tensor->sizes(), tensor->strides()}.nbytes();
  }
};

// overlaps(inputs, mutated indices in rising order): whether a mutated input shares memory with another input.
PyObject* overlaps(PyObject*, PyObject* const* args, Py_ssize_t) {
  return guarded([&] {
    c10::SmallVector<Extent, 64> written, read;
    c10::ArrayRef<PyObject*> mutated = items(args[1]);
    Py_ssize_t index = 0;
    for (PyObject* input : items(args[0])) {
      bool is_written = !mutated.empty() && PyLong_AsSsize_t(mutated[0]) == index;
      if (Extent extent(tensor_of(input)); extent.begin) (is_written ? written : read).push_back(extent);
      if (is_written) mutated = mutated.slice(1);
      ++index;
    }
    std::sort(written.begin(), written.end(), [](Extent a, Extent b) { return a.begin < b.begin; });
    bool found = std::adjacent_find(written.begin(), written.end(),
                                    [](Extent a, Extent b) { return b.begin < a.end; }) != written.end();
    for (Extent extent : read) {
      auto next = std::partition_point(written.begin(), written.end(), [&](Extent a) { return a.end <= extent.begin; });
      found |= next != written.end() && next->begin < extent.end;
    }
    return retain(found ? Py_True : Py_False);
  });
}

PyObject* counters(PyObject*, PyObject*) {
#define X(name) #name, static_cast<long long>(platform.counters.name.load())
  return Py_BuildValue("{sLsLsLsLsLsLsLsLsL}", X(calls), X(plain_launches), X(ops), X(python_ops), X(recordings),
                       X(failed_recordings), X(replays), X(replayed_nodes), X(repointed_nodes));
#undef X
}

PyMethodDef functions[] = {
    {"load", load, METH_VARARGS, nullptr},
    {"paths", method(paths), METH_FASTCALL, nullptr},
    {"admit", method(admit), METH_FASTCALL, nullptr},
    {"fetch", method(fetch), METH_FASTCALL, nullptr},
    {"start_gpu", start_gpu, METH_VARARGS, nullptr},
    {"start_native", start_native, METH_O, nullptr},
    {"overlaps", method(overlaps), METH_FASTCALL, nullptr},
    {"counters", counters, METH_NOARGS, nullptr},
    {},
};
PyModuleDef definition{PyModuleDef_HEAD_INIT, "inductor_ext_adapter", nullptr, -1, functions};

}  // namespace
}  // namespace ix

PyMODINIT_FUNC PyInit_inductor_ext_adapter() { return PyModule_Create(&ix::definition); }
