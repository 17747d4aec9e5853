#include "codec/classes.h"

#include <unordered_map>

#include "codec/hooks.h"

namespace asyncdag {

namespace {

constexpr std::size_t kMostClasses = 4096;

// CPython resets a type's tag when the type or a base is changed, and gives it a new one at the
// next lookup. No two types get the same. Zero means that it has none.
unsigned current_version(PyTypeObject* type) {
  static PyObject* name = PyUnicode_InternFromString("__class__");
  _PyType_Lookup(type, name);
  return type->tp_version_tag;
}

}  // namespace

KnownClass know_class(PyTypeObject* type) {
  // It keeps no class alive: one that takes the address of a dead one has another version.
  static auto& by_type = *new std::unordered_map<PyTypeObject*, KnownClass>;
  if (auto found = by_type.find(type); found != by_type.end()) {
    const unsigned version = found->second.version;
    if (version != 0 && version == type->tp_version_tag) return found->second;
  }
  const nb::object description =
      call(CodecHooks::get().describe_class, nb::handle(reinterpret_cast<PyObject*>(type)));
  const KnownClass known{current_version(type), nb::cast<Layout>(description[0]), description[1]};
  if (by_type.size() >= kMostClasses) by_type.clear();
  return by_type[type] = known;
}

nb::object custom_reducer(PyTypeObject* type) {
  for (nb::handle reducers : nb::borrow<nb::tuple>(CodecHooks::get().custom_reducers)) {
    PyObject* reducer = PyDict_GetItem(reducers.ptr(), reinterpret_cast<PyObject*>(type));
    if (reducer) return nb::borrow(reducer);
  }
  return {};
}

}  // namespace asyncdag
