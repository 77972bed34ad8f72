// Follows attributes and items from a frame's variables, checks what it finds there, and collects some of it.
// `frames/paths.py` says what each field means.
#pragma once

#include <c10/core/impl/LocalDispatchKeySet.h>

#include <algorithm>
#include <bit>
#include <unordered_map>

#include "steps.h"

namespace ix {

inline bool is_same_constant(PyObject* a, PyObject* b) {
  if (a == b) return true;
  if (Py_TYPE(a) != Py_TYPE(b)) return false;
  if (PyTuple_CheckExact(a)) return std::ranges::equal(items(a), items(b), is_same_constant);
  if (PyFloat_CheckExact(a)) {
    return std::bit_cast<int64_t>(PyFloat_AS_DOUBLE(a)) == std::bit_cast<int64_t>(PyFloat_AS_DOUBLE(b));
  }
  return (PyLong_CheckExact(a) || PyUnicode_CheckExact(a)) && PyObject_RichCompareBool(a, b, Py_EQ) == 1;
}

struct Walk {
  explicit Walk(size_t count) : slots(count) {}

  bool collect(int slot, PyObject* value) {
    if (!slots[slot]) slots[slot] = retain(value);
    return slots[slot].get() == value;
  }

  std::vector<Owned> slots;
  c10::impl::LocalDispatchKeySet local = c10::impl::tls_local_dispatch_key_set();
};

class TensorKind {
 public:
  explicit TensorKind(PyObject* fields) : TensorKind(*tensor_of(items(fields)[0])) {
    for (PyObject* each : items(items(fields)[1])) extents_.push_back(PyLong_AsLongLong(each));
  }

  bool has(const c10::TensorImpl& tensor, const Walk& walk) const {
    if (keys_of(tensor, walk) != keys_ || tensor.dtype() != dtype_ || tensor.device() != device_ ||
        tensor.requires_grad() != requires_grad_ || 2 * static_cast<size_t>(tensor.dim()) != extents_.size()) {
      return false;
    }
    const int64_t* expected = extents_.data();
    for (c10::IntArrayRef part : {tensor.sizes(), tensor.strides()}) {
      for (int64_t actual : part) {
        if (*expected >= 0 && *expected != actual) return false;
        ++expected;
      }
    }
    return true;
  }

 private:
  explicit TensorKind(const c10::TensorImpl& seen)
      : keys_(keys_of(seen, Walk(0))),
        dtype_(seen.dtype()),
        device_(seen.device()),
        requires_grad_(seen.requires_grad()) {}

  static c10::DispatchKeySet keys_of(const c10::TensorImpl& tensor, const Walk& walk) {
    return (tensor.key_set() | walk.local.included_) - walk.local.excluded_;
  }

  c10::DispatchKeySet keys_;
  caffe2::TypeMeta dtype_;
  c10::Device device_;
  bool requires_grad_;
  c10::SmallVector<int64_t, 4> extents_;
};

class Path {
 public:
  explicit Path(PyObject* fields) : step_(Step::Access(PyLong_AsLong(items(fields)[0])), items(fields)[1]) {
    PyObject *used, *constant, *tensor, *children;
    if (!PyArg_ParseTuple(fields, "OOpKKOOiO", &used, &used, &absent_, &type_, &identity_, &constant, &tensor, &slot_,
                          &children)) {
      throw PythonError{};
    }
    if (constant != Py_None) constant_ = retain(items(constant)[0]);
    if (tensor != Py_None) tensor_ = std::make_unique<TensorKind>(tensor);
    children_ = all(children);
    for (const Path& child : children_) size_ += child.size_;
  }

  static std::vector<Path> all(PyObject* list) { return {items(list).begin(), items(list).end()}; }

  // A large path remembers the trail that it took from an object. If that keeps changing, its children do so instead.
  bool holds(PyObject* value, Walk& walk) {
    if (size_ < kShortestTrail || misses_ > kMostMisses || !dicts_have_versions()) return check(value, walk, nullptr);
    auto known = trails_.find(value);
    bool is_known = known != trails_.end();
    if (is_known && known->second->words.are_intact()) {
      misses_ = 0;
      return retrace(known->second, walk);
    }
    auto trail = std::make_shared<Trail>();
    if (!check(value, walk, trail.get())) return false;
    trails_[value] = std::move(trail);
    misses_ = trails_.size() > kMostTrails ? kMostMisses + 1 : misses_ + is_known;
    if (misses_ > kMostMisses) trails_.clear();
    return true;
  }

 private:
  static constexpr size_t kShortestTrail = 8, kMostMisses = 3, kMostTrails = 256;

  // The objects are alive, and where they were, for as long as the words are intact.
  struct Trail {
    Words words;
    std::vector<std::pair<const TensorKind*, PyObject*>> tensors;
    std::vector<std::pair<int, PyObject*>> slots;
    std::vector<std::pair<Path*, PyObject*>> unwitnessed;  // steps that are taken each time, and from where
    std::vector<Owned> constants;                          // so that no other value takes one's address
  };

  static bool retrace(std::shared_ptr<const Trail> trail, Walk& walk) {
    for (auto [kind, tensor] : trail->tensors) {
      if (!kind->has(*tensor_of(tensor), walk)) return false;
    }
    for (auto [slot, value] : trail->slots) {
      if (!walk.collect(slot, value)) return false;
    }
    c10::SmallVector<Owned, 32> kept;  // these steps may run any code
    for (auto [path, from] : trail->unwitnessed) kept.push_back(retain(from));
    for (auto [path, from] : trail->unwitnessed) {
      if (!path->holds_from(from, walk, nullptr)) return false;
    }
    return true;
  }

  bool check(PyObject* value, Walk& walk, Trail* trail) {
    if (type_ && type_ != reinterpret_cast<uintptr_t>(Py_TYPE(value))) return false;
    if (identity_ && identity_ != reinterpret_cast<uintptr_t>(value)) return false;
    if (constant_ && !is_same_constant(value, constant_.get())) return false;
    if (tensor_ && !tensor_->has(*tensor_of(value), walk)) return false;
    if (slot_ >= 0 && !walk.collect(slot_, value)) return false;
    if (trail) {
      if (type_ || !children_.empty()) trail->words.add(&value->ob_type);
      if (PyDict_Check(value) && !children_.empty()) trail->words.add(version_of(value));
      if (constant_) trail->constants.push_back(retain(value));
      if (tensor_) trail->tensors.emplace_back(tensor_.get(), value);
      if (slot_ >= 0) trail->slots.emplace_back(slot_, value);
    }
    return std::ranges::all_of(children_, [&](Path& child) { return child.holds_from(value, walk, trail); });
  }

  bool holds_from(PyObject* from, Walk& walk, Trail* trail) {
    auto [found, is_witnessed] = step_.take(from, trail ? &trail->words : nullptr);
    if (trail && !is_witnessed) trail->unwitnessed.emplace_back(this, from);
    if (!absent_) return found && (trail && is_witnessed ? check(found.get(), walk, trail) : holds(found.get(), walk));
    if (found || (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_AttributeError))) return false;
    PyErr_Clear();
    return true;
  }

  Step step_;
  int absent_, slot_;
  unsigned long long type_, identity_;
  Owned constant_;
  std::unique_ptr<TensorKind> tensor_;
  std::vector<Path> children_;
  size_t size_ = 1, misses_ = 0;
  std::unordered_map<PyObject*, std::shared_ptr<const Trail>> trails_;
};

// One path for each argument of a call.
class Paths {
 public:
  Paths(PyObject* roots, size_t slots) : roots_(Path::all(roots)), slots_(slots) {}

  // Whether every check holds, and no two slots have the same object.
  bool hold(c10::ArrayRef<PyObject*> args) {
    Walk walk(slots_);
    if (!follow(args, walk)) {
      if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) throw PythonError{};
      PyErr_Clear();
      return false;
    }
    std::ranges::sort(walk.slots);
    return std::ranges::adjacent_find(walk.slots) == walk.slots.end();
  }

  // Calls the function with what the slots have collected.
  Owned call(PyObject* function, c10::ArrayRef<PyObject*> args) {
    static_assert(sizeof(Owned) == sizeof(PyObject*));
    Walk walk(slots_);
    if (!follow(args, walk)) throw PythonError{};
    return checked(PyObject_Vectorcall(function, reinterpret_cast<PyObject**>(walk.slots.data()), slots_, nullptr));
  }

 private:
  bool follow(c10::ArrayRef<PyObject*> args, Walk& walk) {
    return std::ranges::equal(roots_, args, [&](Path& root, PyObject* arg) { return root.holds(arg, walk); });
  }

  std::vector<Path> roots_;
  size_t slots_;
};

}  // namespace ix
