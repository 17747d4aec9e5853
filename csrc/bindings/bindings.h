// The bindings, which ray_asyncdag/_native.pyi documents for Python.
#pragma once

#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unordered_map.h>
#include <nanobind/stl/vector.h>

#include "core/latencies.h"
#include "core/measures.h"
#include "engine/specs.h"

namespace asyncdag {

using namespace nb::literals;

void bind_codec(nb::module_& module);
void bind_memory(nb::module_& module);
void bind_gateway(nb::module_& module);
void bind_routing(nb::module_& module);
void bind_driver(nb::module_& module);
void bind_actor(nb::module_& module);

inline nb::tuple as_bytes(const std::pair<std::vector<Span>, std::uint64_t>& recording) {
  const auto& [spans, dropped] = recording;
  return nb::make_tuple(nb::bytes(spans.data(), spans.size() * sizeof(Span)), dropped);
}

inline nb::tuple summary_of(const Latencies& latencies) {
  const std::vector<Nanos> percentiles{latencies.percentile(0.5), latencies.percentile(0.9),
                                       latencies.percentile(0.99)};
  return nb::make_tuple(percentiles, latencies.counts(), latencies.total_seconds());
}

template <typename Owner>
nb::class_<Owner> recording_class(nb::module_& module, const char* name) {
  nb::class_<Owner> bound(module, name);
  bound.def("start_recording", [](Owner& self, std::size_t spans) { self.recorder().start(spans); })
      .def("stop_recording", [](Owner& self) { return as_bytes(self.recorder().stop()); })
      .def_prop_ro("is_recording", [](Owner& self) { return self.recorder().is_on(); });
  return bound;
}

}  // namespace asyncdag
