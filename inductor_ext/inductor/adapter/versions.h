// A word of memory for a dict, which takes a new value when the dict changes or another takes its address.
#pragma once

#include <deque>
#include <unordered_map>
#include <vector>

#include "python.h"

namespace ix {

#if PY_VERSION_HEX < 0x030D0000

inline bool dicts_have_versions() { return true; }
inline const void* version_of(PyObject* dict) { return &reinterpret_cast<PyDictObject*>(dict)->ma_version_tag; }

#else

// Python no longer keeps the number, but reports each change to a dict that is watched.
class Versions {
 public:
  // Never destroyed: dicts change until the process ends.
  static Versions& get() {
    static Versions& versions = *new Versions;
    return versions;
  }

  bool is_watching() const { return watcher_ >= 0; }

  const void* of(PyObject* dict) {
    uint64_t*& word = words_[dict];
    if (!word) {
      if (unused_.empty()) unused_.push_back(&memory_.emplace_back());
      word = unused_.back();
      unused_.pop_back();
      PyDict_Watch(watcher_, dict);
    }
    return word;
  }

 private:
  // Python 3.13.0 does not report every change to an instance's attributes.
  Versions() {
#ifndef Py_GIL_DISABLED
    if (Py_Version >= 0x030D0100 && (watcher_ = PyDict_AddWatcher(changing)) < 0) PyErr_Clear();
#endif
  }

  static int changing(PyDict_WatchEvent event, PyObject* dict, PyObject*, PyObject*) {
    Versions& self = get();
    if (auto found = self.words_.find(dict); found != self.words_.end()) {
      ++*found->second;
      if (event == PyDict_EVENT_DEALLOCATED) {
        self.unused_.push_back(found->second);
        self.words_.erase(found);
      }
    }
    return 0;
  }

  int watcher_ = -1;
  std::deque<uint64_t> memory_;  // a word only grows, also when it passes to another dict
  std::vector<uint64_t*> unused_;
  std::unordered_map<PyObject*, uint64_t*> words_;
};

inline bool dicts_have_versions() { return Versions::get().is_watching(); }
inline const void* version_of(PyObject* dict) { return Versions::get().of(dict); }

#endif

}  // namespace ix
