#include "codec/classes.h"

#include <random>
#include <unordered_map>

#include "codec/hooks.h"

namespace asyncdag {

namespace {

// A program that makes classes without end must not make us keep them all.
constexpr std::size_t kMostClasses = 4096;

struct Tables {
  std::unordered_map<PyTypeObject*, std::shared_ptr<KnownClass>> by_type;
  std::unordered_map<PyObject*, std::shared_ptr<Definition>> globals;
  std::unordered_map<std::uint64_t, nb::object> by_token;
};

Tables& tables() {
  static auto* all = new Tables;
  return *all;
}

// What is displaced dies only after the table is whole again, since that may run Python.
template <typename Table>
void remember(Table& table, typename Table::key_type key, typename Table::mapped_type value) {
  Table evicted;
  if (table.size() >= kMostClasses) evicted.swap(table);
  std::swap(table[key], value);
}

// CPython resets a type's tag when the type or a base is changed, and gives it a new one at the
// next lookup. Zero means that it has none.
unsigned current_version(PyTypeObject* type) {
  static PyObject* name = PyUnicode_InternFromString("__class__");
  _PyType_Lookup(type, name);
  return type->tp_version_tag;
}

PyTypeObject* as_type(nb::handle object) { return reinterpret_cast<PyTypeObject*>(object.ptr()); }

std::shared_ptr<Definition> define(nb::handle value) {
  const nb::object pickled = call(CodecHooks::get().dump_definition, value);
  if (pickled.is_none()) return nullptr;
  auto definition = std::make_shared<Definition>();
  std::random_device entropy;
  definition->token = std::uniform_int_distribution<std::uint64_t>()(entropy);
  definition->pickled.assign(PyBytes_AS_STRING(pickled.ptr()), PyBytes_GET_SIZE(pickled.ptr()));
  definition->loaded = nb::borrow(value);
  remember(tables().by_token, definition->token, definition->loaded);
  return definition;
}

}  // namespace

std::shared_ptr<KnownClass> know_class(PyTypeObject* type) {
  auto& by_type = tables().by_type;
  if (auto found = by_type.find(type); found != by_type.end()) {
    const unsigned version = found->second->version;
    if (version != 0 && version == type->tp_version_tag) return found->second;
  }
  nb::object object = nb::borrow(reinterpret_cast<PyObject*>(type));
  nb::object description = call(CodecHooks::get().describe_class, object);
  auto known = std::make_shared<KnownClass>(
      KnownClass{object, current_version(type), static_cast<Layout>(nb::cast<int>(description[0])),
                 description[1], nullptr});
  remember(by_type, type, known);
  return known;
}

std::shared_ptr<Definition> definition_of(KnownClass& known) {
  if (known.definition) return known.definition;
  known.definition = define(known.type);
  // Pickling caches things on the class, which is no change worth sending.
  known.version = current_version(as_type(known.type));
  return known.definition;
}

std::shared_ptr<Definition> define_global(nb::handle value) {
  const std::shared_ptr<Definition> definition = define(value);
  if (definition) remember(tables().globals, value.ptr(), definition);
  return definition;
}

std::shared_ptr<Definition> known_global(nb::handle value) {
  const auto found = tables().globals.find(value.ptr());
  return found == tables().globals.end() ? nullptr : found->second;
}

void load_definition(const std::shared_ptr<Definition>& definition) {
  if (definition->loaded) return;
  auto& by_token = tables().by_token;
  // Loading our own class when it comes back would replace its methods with copies.
  if (auto found = by_token.find(definition->token); found != by_token.end()) {
    definition->loaded = found->second;
    return;
  }
  const nb::bytes pickled(definition->pickled.data(), definition->pickled.size());
  const nb::object value = definition->loaded = call(CodecHooks::get().load_definition, pickled);
  remember(by_token, definition->token, value);
  if (PyType_Check(value.ptr())) {
    know_class(as_type(value))->definition = definition;
  } else {
    remember(tables().globals, value.ptr(), definition);
  }
}

void refresh_classes() {
  std::exchange(tables().by_type, {});
  std::exchange(tables().globals, {});
}

nb::object custom_reducer(PyTypeObject* type) {
  for (nb::handle reducers : nb::borrow<nb::tuple>(CodecHooks::get().custom_reducers)) {
    PyObject* reducer = PyDict_GetItem(reducers.ptr(), reinterpret_cast<PyObject*>(type));
    if (reducer) return nb::borrow(reducer);
  }
  return {};
}

}  // namespace asyncdag
