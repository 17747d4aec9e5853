// What the codec knows about the classes and other globals that it has met, so that each is
// pickled only once.
#pragma once

#include <memory>
#include <string>

#include "codec/python.h"

namespace asyncdag {

// Keep in step with Layout in ray_asyncdag/channels/classes.py.
enum class Layout { kOpaque, kInstance, kEnum, kNamedTuple, kTensor };

// A global or one state of a class, as it travels. Setting an attribute on the class makes a new
// one.
struct Definition {
  std::uint64_t token;
  std::string pickled;
  nb::object loaded;
};

struct KnownClass {
  nb::object type;
  unsigned version;
  Layout layout;
  nb::object slot_names;
  std::shared_ptr<Definition> definition;
};

std::shared_ptr<KnownClass> know_class(PyTypeObject* type);
// Null if the class has to travel inside each message.
std::shared_ptr<Definition> definition_of(KnownClass& known);
// For an object that its name or contents fix for good, such as a function that can be imported.
std::shared_ptr<Definition> define_global(nb::handle value);
std::shared_ptr<Definition> known_global(nb::handle value);
void load_definition(const std::shared_ptr<Definition>& definition);
// Makes the next message pickle each class anew, with the globals that it uses by then.
void refresh_classes();

// Null if it has none.
nb::object custom_reducer(PyTypeObject* type);

}  // namespace asyncdag
