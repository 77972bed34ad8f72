// The little of Python and of torch's Python bindings that the adapter needs. The bindings' own headers bring in
// pybind11 and most of ATen, which would triple the build's time.
#pragma once

#include <ATen/core/TensorBase.h>
#include <Python.h>

#include <exception>
#include <memory>

#pragma GCC visibility push(default)
extern PyObject* THPVariableClass;
PyObject* THPVariable_Wrap(const at::TensorBase&);
namespace torch {
void translate_exception_to_python(const std::exception_ptr&);
}
#pragma GCC visibility pop

namespace ix {

// Null if the object is not a tensor.
inline c10::TensorImpl* tensor_of(PyObject* object) {
  struct Head {
    PyObject base;
    c10::TensorImpl* tensor;
  };
  bool is_tensor = PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(THPVariableClass));
  return is_tensor ? reinterpret_cast<Head*>(object)->tensor : nullptr;
}

inline c10::ArrayRef<PyObject*> items(PyObject* list_or_tuple) {
  return {PySequence_Fast_ITEMS(list_or_tuple), static_cast<size_t>(PySequence_Fast_GET_SIZE(list_or_tuple))};
}

struct Decref {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};
using Owned = std::unique_ptr<PyObject, Decref>;

// Python's error indicator is set.
struct PythonError {};

inline Owned checked(PyObject* result) {
  if (!result) throw PythonError{};
  return Owned(result);
}

inline Owned retain(PyObject* object) { return Owned(Py_NewRef(object)); }

class WithGil {
 public:
  WithGil() : state_(PyGILState_Ensure()) {}
  WithGil(const WithGil&) = delete;
  ~WithGil() { PyGILState_Release(state_); }

 private:
  PyGILState_STATE state_;
};

class WithoutGil {
 public:
  WithoutGil() : thread_(PyEval_SaveThread()) {}
  WithoutGil(const WithoutGil&) = delete;
  ~WithoutGil() noexcept(false) { PyEval_RestoreThread(thread_); }  // unwinds a daemon thread when Python exits

 private:
  PyThreadState* thread_;
};

}  // namespace ix
