// One step from a Python object to another, and the words of memory that decide where it leads.
#pragma once

#include <cstring>
#include <string_view>
#include <vector>

#include "versions.h"

namespace ix {

// Each word lies in an object that the words before it prove to be alive, and of the right type.
class Words {
 public:
  void add(const void* at) { words_.push_back({at, read(at)}); }

  bool are_intact() const {
    for (const auto& [at, value] : words_) {
      if (read(at) != value) return false;
    }
    return true;
  }

 private:
  static uint64_t read(const void* at) {
    uint64_t value;
    std::memcpy(&value, at, sizeof value);
    return value;
  }

  std::vector<std::pair<const void*, uint64_t>> words_;
};

class Step {
 public:
  enum Access : int {
    kDictItem,
    kItem,
    kAttribute,
    kOwnAttribute,
    kInstanceDict,
    kType,
    kTypeDict,
    kMro,
    kLength,
    kKeys
  };

  struct Outcome {
    Owned found;  // if null, Python's error may be set
    bool is_witnessed;
  };

  Step(Access access, PyObject* key) : access_(access), key_(retain(key)) {}

  // The caller has added the words of `from`'s type, and of its version if it is a dict.
  Outcome take(PyObject* from, Words* words) const {
    PyObject* key = key_.get();
    auto* type = reinterpret_cast<PyTypeObject*>(from);
    auto note = [&](const void* at) { words ? words->add(at) : void(); };
    auto field = [&](auto* at) { return note(at), borrowed(reinterpret_cast<PyObject*>(*at)); };
    switch (access_) {
      case kDictItem:
        return borrowed(PyDict_Check(from) ? PyDict_GetItem(from, key) : nullptr);
      case kItem:
        if (PyObject* found = PyDict_CheckExact(from) ? PyDict_GetItem(from, key) : nullptr) return borrowed(found);
        if ((PyTuple_CheckExact(from) || PyList_CheckExact(from)) && PyLong_CheckExact(key)) {
          if (size_t index = PyLong_AsSsize_t(key); index < items(from).size()) {
            note(&reinterpret_cast<PyVarObject*>(from)->ob_size);
            if (PyList_CheckExact(from)) note(&reinterpret_cast<PyListObject*>(from)->ob_item);
            return field(&items(from)[index]);
          }
        }
        return {Owned(PyObject_GetItem(from, key)), false};
      case kAttribute:
        if (PyObject** at = member(from); at && *at) return field(at);
        if (Outcome plain = attribute(from, words); plain.is_witnessed) return plain;
        return {Owned(PyObject_GetAttr(from, key)), false};
      case kOwnAttribute:
        if (Outcome plain = attribute(from, words); plain.is_witnessed) return plain;
        return {Owned(PyObject_GenericGetAttr(from, key)), false};
      case kInstanceDict:
        return dict_of(from, words);
      case kType:
        return field(&from->ob_type);
      case kTypeDict:
        return PyType_Check(from) ? field(&type->tp_dict) : borrowed(nullptr);
      case kMro:
        return PyType_Check(from) ? field(&type->tp_mro) : borrowed(nullptr);
      case kLength:
        if (PyDict_Check(from)) return {Owned(PyLong_FromSsize_t(PyDict_GET_SIZE(from))), true};
        if (!PyTuple_Check(from) && !PyList_Check(from)) return borrowed(nullptr);
        note(&reinterpret_cast<PyVarObject*>(from)->ob_size);
        return {Owned(PyLong_FromSsize_t(Py_SIZE(from))), true};
      case kKeys:
        return {Owned(PyDict_Check(from) ? PyList_AsTuple(checked(PyDict_Keys(from)).get()) : nullptr), true};
    }
    return borrowed(nullptr);
  }

 private:
  static Outcome borrowed(PyObject* found) { return {Owned(Py_XNewRef(found)), true}; }

  static Outcome dict_of(PyObject* object, Words* words) {
    Owned dict(PyType_Check(object) ? nullptr : PyObject_GenericGetDict(object, nullptr));
    if (dict && words) words->add(_PyObject_GetDictPtr(object));
    bool is_witnessed = dict != nullptr;
    return {std::move(dict), is_witnessed};
  }

  // Where a function or a cell keeps the attribute.
  PyObject** member(PyObject* from) const {
    if (!PyFunction_Check(from) && !PyCell_Check(from)) return nullptr;
    std::string_view name = PyUnicode_AsUTF8(key_.get());
    if (PyCell_Check(from)) return name == "cell_contents" ? &reinterpret_cast<PyCellObject*>(from)->ob_ref : nullptr;
    auto* function = reinterpret_cast<PyFunctionObject*>(from);
    return name == "__code__"         ? &function->func_code
           : name == "__closure__"    ? &function->func_closure
           : name == "__defaults__"   ? &function->func_defaults
           : name == "__kwdefaults__" ? &function->func_kwdefaults
                                      : nullptr;
  }

  // A look-up that runs no code, or else an outcome that is not witnessed.
  Outcome attribute(PyObject* from, Words* words) const {
    static PyObject* const name = PyUnicode_InternFromString("__getattribute__");
    PyTypeObject* type = Py_TYPE(from);
    PyObject *getter = _PyType_Lookup(type, name), *inherited = _PyType_Lookup(type, key_.get());
    auto uses = [&](PyTypeObject& base) { return getter == _PyType_Lookup(&base, name); };
    auto is_versioned = [&](PyTypeObject* each) {
      if (words) words->add(&each->tp_version_tag);
      return each->tp_version_tag != 0;
    };
    if (!is_versioned(type)) return {};
    if (PyType_Check(from)) {
      auto* self = reinterpret_cast<PyTypeObject*>(from);
      if (access_ != kAttribute || inherited || !uses(PyType_Type)) return {};
      PyObject* found = _PyType_Lookup(self, key_.get());
      bool is_plain = found && (PyFunction_Check(found) || !Py_TYPE(found)->tp_descr_get);
      return is_plain && is_versioned(self) ? borrowed(found) : Outcome{};
    }
    bool is_generic = access_ == kOwnAttribute || uses(PyBaseObject_Type) || uses(PyModule_Type);
    if (!is_generic || (inherited && Py_TYPE(inherited)->tp_descr_get)) return {};
    Owned dict = dict_of(from, words).found;
    if (!dict) return PyErr_Clear(), Outcome{};
    if (words) words->add(version_of(dict.get()));
    PyObject* own = PyDict_GetItem(dict.get(), key_.get());
    return own || inherited || access_ == kOwnAttribute ? borrowed(own ? own : inherited) : Outcome{};
  }

  Access access_;
  Owned key_;
};

}  // namespace ix
