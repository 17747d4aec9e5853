// The Python half of the codec, which ray_asyncdag/codec/hooks.py registers. Its set_up() must run
// before anything is encoded or decoded.
#pragma once

#include <stdexcept>

#include "codec/python.h"

namespace asyncdag {

struct CodecHooks {
  nb::object custom_reducers;  // A tuple of dicts keyed by class.
  nb::object describe_class, dump_definition, load_definition, guard_definition;
  nb::object begin_reducing, fill_reduced;
  nb::object dump_value, load_value;
  nb::object describe_tensor, gather_tensor, load_tensor;
  nb::object refuse_dropped;

  static void set(CodecHooks hooks) { stored() = std::move(hooks); }
  static const CodecHooks& get() {
    if (stored().dump_value.is_valid()) [[likely]]
      return stored();
    throw std::logic_error("The codec was used before ray_asyncdag.codec.hooks.set_up().");
  }

 private:
  static CodecHooks& stored() {
    static auto* hooks = new CodecHooks;
    return *hooks;
  }
};

}  // namespace asyncdag
