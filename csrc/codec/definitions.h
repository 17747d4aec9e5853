// Classes and other globals, pickled once and reused for as long as that is provably the same.
//
// Ray pickles a script's class into every message, and loading it resets the reader's copy. So
// both ends keep a Guard over all that the pickle covers, and start afresh when theirs fails.
// A message is pickled whole if a class reaches what cannot be watched, or shares an object with
// it.
#pragma once

#include <memory>
#include <string>

#include "codec/guard.h"

namespace asyncdag {

// One state of a global, as it travels. The token is a hash of the pickle.
struct Definition {
  std::uint64_t token;
  std::string pickled;
};
using Definitions = std::vector<std::shared_ptr<const Definition>>;

// A global that this process has, and the definition that it equals while the guard holds. The
// lists are those of Reach in ray_asyncdag/codec/reach.py.
struct Global {
  nb::object value;
  std::shared_ptr<const Definition> definition;
  Guard guard;
  bool is_by_value;
  std::vector<nb::object> classes, mutables, constants;
};

// For a class, a code object, or an object that is sent by its name. Null if it has to travel
// inside the message.
std::shared_ptr<const Global> define(nb::handle value);
// Null unless it has been defined and is unchanged.
std::shared_ptr<const Global> known_global(nb::handle value);
std::vector<nb::object> load_definitions(const Definitions& definitions);

}  // namespace asyncdag
