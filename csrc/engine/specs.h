// Reads any spec (core/spec.h) from Python.
#pragma once

#include <nanobind/stl/optional.h>

#include "codec/python.h"

namespace asyncdag {

template <typename Value>
Value read_spec(nb::handle from) {
  Value value{};
  if constexpr (requires { value.fields(); }) {
    static const nb::handle keys = nb::str(Value::kFieldNames).attr("split")(", ").release();
    const auto names = nb::borrow<nb::list>(keys);
    if (nb::len(from) != names.size()) nb::raise("a spec needs the keys %s", Value::kFieldNames);
    auto name = names.begin();
    const auto read = [&]<typename Field>(Field& field) {
      field = read_spec<Field>(from[*name++]);
    };
    std::apply([&](auto&... fields) { (read(fields), ...); }, value.fields());
  } else if constexpr (requires { value.emplace().fields(); }) {
    if (!from.is_none()) value = read_spec<typename Value::value_type>(from);
  } else if constexpr (requires { value.emplace_back(); }) {
    for (nb::handle item : from) value.push_back(read_spec<typename Value::value_type>(item));
  } else {
    value = nb::cast<Value>(from);
  }
  return value;
}

}  // namespace asyncdag
