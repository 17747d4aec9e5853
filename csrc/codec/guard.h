// Remembers what some objects refer to, and proves later that none of them has changed.
#pragma once

#include <vector>

#include "codec/python.h"

namespace asyncdag {

// It keeps all that it has seen alive, so an equal address means the same object.
class Guard {
 public:
  // Returns what the object refers to now.
  nb::list watch(nb::handle object) {
    const std::size_t first = parts_.size();
    for_each_part(object.ptr(),
                  [&](PyObject* part) { return parts_.push_back(nb::borrow(part)), true; });
    watched_.push_back({nb::borrow(object), parts_.size()});
    nb::list parts;
    for (std::size_t i = first; i < parts_.size(); ++i) parts.append(parts_[i]);
    return parts;
  }

  // Watches one key of a dict. Returns its value, or None.
  nb::object look_up(nb::dict table, nb::handle key) {
    const nb::object value = nb::borrow(PyDict_GetItem(table.ptr(), key.ptr()));
    lookups_.push_back({table, nb::borrow(key), value});
    return value ? value : nb::none();
  }

  bool holds() const {
    for (const auto& [table, key, value] : lookups_) {
      if (PyDict_GetItem(table.ptr(), key.ptr()) != value.ptr()) return false;
    }
    std::size_t next = 0;
    for (const Watched& each : watched_) {
      const auto is_same = [&](PyObject* part) {
        return next < each.end && parts_[next++].ptr() == part;
      };
      if (!for_each_part(each.object.ptr(), is_same) || next != each.end) return false;
    }
    return true;
  }

  std::size_t size() const { return parts_.size() + watched_.size() + lookups_.size(); }

 private:
  struct Watched {
    nb::object object;
    std::size_t end;
  };
  struct Lookup {
    nb::object table, key, value;
  };

  // Stops and returns false as soon as `visit` does.
  template <typename Visit>
  static bool for_each_part(PyObject* object, Visit visit) {
    PyTypeObject* type = Py_TYPE(object);
    if (PyType_Check(object)) {
      const auto* heap = reinterpret_cast<PyHeapTypeObject*>(object);
      return visit(reinterpret_cast<PyObject*>(type)) && visit(heap->ht_name) &&
             visit(heap->ht_qualname) && visit(heap->ht_type.tp_bases) &&
             for_each_part(heap->ht_type.tp_dict, visit);
    }
    // The garbage collector's walk leaves out keys that are text.
    if (PyDict_Check(object)) {
      Py_ssize_t position = 0;
      for (PyObject *key, *value; PyDict_Next(object, &position, &key, &value);) {
        if (!visit(key) || !visit(value)) return false;
      }
      if (PyDict_CheckExact(object)) return true;
    }
    const auto stop = [](PyObject* part, void* own) -> int {
      return !(*static_cast<Visit*>(own))(part);
    };
    return !PyObject_IS_GC(object) || type->tp_traverse(object, stop, &visit) == 0;
  }

  std::vector<Watched> watched_;
  std::vector<nb::object> parts_;
  std::vector<Lookup> lookups_;
};

}  // namespace asyncdag
