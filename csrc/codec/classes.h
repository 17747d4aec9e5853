// How the instances of each class are written.
#pragma once

#include "codec/python.h"

namespace asyncdag {

enum class Layout { kOpaque, kInstance, kEnum, kNamedTuple, kTensor };

struct KnownClass {
  unsigned version;
  Layout layout;
  nb::object slot_names;
};

KnownClass know_class(PyTypeObject* type);

// Null if it has none.
nb::object custom_reducer(PyTypeObject* type);

}  // namespace asyncdag
