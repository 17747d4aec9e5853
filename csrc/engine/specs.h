// Reads the dataclasses of ray_asyncdag/runtime/specs.py into their native forms.
#pragma once

#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include "core/gateway.h"
#include "engine/driver.h"
#include "engine/program.h"

namespace asyncdag {

class Fields {
 public:
  explicit Fields(nb::handle object) : object_(object) {}

  template <typename Value = std::uint32_t>
  Value get(const char* name) const {
    return nb::cast<Value>(object_.attr(name));
  }
  auto maybe(const char* name) const { return get<std::optional<std::uint32_t>>(name); }
  auto numbers(const char* name) const { return get<std::vector<std::uint32_t>>(name); }
  nb::object object(const char* name) const { return object_.attr(name); }

  template <typename Read>
  auto each(const char* name, Read read) const {
    std::vector<decltype(read(*this))> items;
    for (nb::handle item : object(name)) items.push_back(read(Fields(item)));
    return items;
  }
  nb::object self() const { return nb::borrow(object_); }

 private:
  nb::handle object_;
};

inline Shape read_shape(nb::handle object) {
  const Fields shape(object);
  return {shape.get("seats"), shape.get("rings"), shape.get("ring_capacity")};
}

inline OutboxSpec read_outbox(const Fields& outbox) {
  return {outbox.get("ring"), outbox.numbers("readers"), outbox.object("landing")};
}

inline DriverSpec read_driver_spec(nb::handle object) {
  const Fields spec(object);
  const auto read_input = [](const Fields& input) {
    return DriverSpec::Input{input.object("selector"), input.object("constant")};
  };
  return {spec.each("inputs", read_input),
          Fields(spec.object("positional")).get("start"),
          Fields(spec.object("positional")).get("stop"),
          spec.get<bool>("takes_other_keywords"),
          spec.get("sinks"),
          spec.numbers("outputs"),
          spec.get("window"),
          spec.get<bool>("has_independent_outputs"),
          spec.get<bool>("stops_on_error")};
}

inline GatewaySpec read_gateway_spec(nb::handle object) {
  const Fields spec(object);
  const auto read_export = [](const Fields& each) {
    return GatewaySpec::Export{each.get("ring"), each.numbers("hosts")};
  };
  const auto read_import = [](const Fields& each) {
    return GatewaySpec::Import{each.get("ring"), each.numbers("readers"),
                               each.get<bool>("is_alarm")};
  };
  return {spec.get("seat"), spec.get<bool>("is_with_driver"), spec.each("exports", read_export),
          spec.each("imports", read_import)};
}

inline StepSpec read_step(const Fields& step) {
  const auto read_receive = [](const Fields& receive) {
    return StepSpec::Receive{receive.get("inbox"), receive.get("target"),
                             receive.get<bool>("is_last_reader"),
                             receive.get<bool>("stays_encoded")};
  };
  const auto read_result = [](const Fields& result) {
    return StepSpec::Result{result.maybe("target"), result.maybe("outbox")};
  };
  return {step.get("id"),
          step.object("function"),
          step.object("keyword_names"),
          step.each("receives", read_receive),
          step.numbers("arguments"),
          step.numbers("last_uses"),
          step.each("results", read_result),
          step.maybe("leaf_outbox"),
          step.get<bool>("reaches_driver"),
          step.get<bool>("takes_lock"),
          step.get<bool>("leaves_lock_held")};
}

inline ProgramSpec read_program_spec(nb::handle object) {
  const Fields spec(object);
  return {spec.each("steps", read_step),
          spec.each("registers", [](const Fields& value) { return value.self(); }),
          spec.numbers("inboxes"),
          spec.each("outboxes", read_outbox),
          read_outbox(Fields(spec.object("alarm"))),
          spec.get<bool>("stops_on_error"),
          spec.object("deferred_types")};
}

}  // namespace asyncdag
