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
  nb::object pickled = call(CodecHooks::get().dump_class, known.type);
  if (pickled.is_none()) return nullptr;
  auto definition = std::make_shared<Definition>();
  std::random_device entropy;
  definition->token = std::uniform_int_distribution<std::uint64_t>()(entropy);
  definition->pickled.assign(PyBytes_AS_STRING(pickled.ptr()), PyBytes_GET_SIZE(pickled.ptr()));
  definition->loaded = known.type;
  // Pickling caches things on the class, which is no change worth sending.
  known.version = current_version(as_type(known.type));
  known.definition = definition;
  remember(tables().by_token, definition->token, known.type);
  return definition;
}

nb::handle load_definition(const std::shared_ptr<Definition>& definition) {
  if (definition->loaded) return definition->loaded;
  auto& by_token = tables().by_token;
  // Loading our own class when it comes back would replace its methods with copies.
  if (auto found = by_token.find(definition->token); found != by_token.end()) {
    return definition->loaded = found->second;
  }
  nb::object type = call(CodecHooks::get().load_class,
                         nb::bytes(definition->pickled.data(), definition->pickled.size()));
  definition->loaded = type;
  remember(by_token, definition->token, type);
  know_class(as_type(type))->definition = definition;
  return definition->loaded;
}

void refresh_classes() { std::exchange(tables().by_type, {}); }

bool has_custom_reducer(PyTypeObject* type) {
  for (nb::handle reducers : nb::borrow<nb::tuple>(CodecHooks::get().custom_reducers)) {
    if (PyDict_GetItem(reducers.ptr(), reinterpret_cast<PyObject*>(type))) return true;
  }
  return false;
}

}  // namespace asyncdag
