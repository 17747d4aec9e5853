// Binds what runs in a hub, and the balancer that pools share with it.
#include "bindings/bindings.h"
#include "core/gateway.h"
#include "core/router.h"

namespace asyncdag {

void bind_gateway(nb::module_& module) {
  nb::class_<Gateway>(module, "Gateway")
      .def("__init__",
           [](Gateway* self, int file, int budget_file, nb::handle shape, nb::handle spec,
              const Eventfds& eventfds, const Eventfds& sockets) {
             std::construct_at(self, file, budget_file, read_spec<Shape>(shape),
                               read_spec<GatewaySpec>(spec), eventfds, sockets);
           })
      .def("run",
           [](Gateway& self) -> nb::object {
             std::optional<Gateway::Breakage> breakage;
             without_gil([&] { breakage = self.run(); });
             if (!breakage) return nb::none();
             return nb::make_tuple(breakage->host, breakage->reason.c_str());
           })
      .def("stop", &Gateway::stop);
}

struct RouterThread {
  std::vector<std::shared_ptr<Router>> routers;
  std::atomic<bool> is_stopped = false;
};

void bind_routing(nb::module_& module) {
  nb::class_<Router>(module, "Router")
      .def(nb::new_([](int file, int budget_file, nb::handle shape, nb::handle spec,
                       const Eventfds& eventfds) {
        return std::make_shared<Router>(file, budget_file, read_spec<Shape>(shape),
                                        read_spec<RouterSpec>(spec), eventfds);
      }))
      .def("add", &Router::add)
      .def("drain", &Router::drain)
      .def("drop", &Router::drop)
      .def("reclaim", &Router::reclaim)
      .def("expect_replicas", &Router::expect_replicas)
      .def("held_by", &Router::held_by)
      .def("counts",
           [](Router& self) {
             const Router::Counts c = self.counts();
             return nb::make_tuple(c.calls, c.requests, c.skips, c.retries, c.lost_replicas,
                                   summary_of(c.latencies), c.queued, c.bytes);
           })
      .def("start_recording", &Router::start_recording)
      .def("stop_recording", [](Router& self) { return as_bytes(self.stop_recording()); });
  nb::class_<RouterThread>(module, "RouterThread")
      .def("__init__",
           [](RouterThread* self, std::vector<std::shared_ptr<Router>> routers) {
             std::construct_at(self, routers);
           })
      .def("run",
           [](RouterThread& self) {
             std::vector<Router*> routers;
             for (const auto& router : self.routers) routers.push_back(router.get());
             std::exception_ptr error;
             without_gil([&] {
               try {
                 serve_routers(routers, self.is_stopped);
               } catch (const std::exception&) {
                 error = std::current_exception();
               }
             });
             if (error) std::rethrow_exception(error);
           })
      .def("stop", [](RouterThread& self) {
        self.is_stopped = true;
        self.routers[0]->bell().ring_regardless();
      });

  using Pool = Balancer<nb::object>;
  nb::class_<Pool>(module, "Balancer")
      .def(nb::init<std::size_t, Nanos>())
      .def("add", &Pool::add)
      .def("remove", &Pool::remove)
      .def("set_calls", &Pool::set_calls)
      .def("least_busy",
           [](Pool& self, nb::handle is_ready) {
             return self.least_busy(
                 [&](std::uint32_t id) { return call(is_ready, nb::int_(id)).is(Py_True); });
           })
      .def("push", [](Pool& self, nb::object request) { self.push(request, now()); })
      .def("push_again", &Pool::push_again)
      .def("seconds_until_due",
           [](Pool& self) { return static_cast<double>(self.due() - now()) / kSecond; })
      .def("peek_batch",
           [](Pool& self, nb::handle is_wanted) {
             std::vector<nb::object> batch;
             self.peek_batch(
                 batch, [&](nb::handle request) { return call(is_wanted, request).is(Py_True); });
             return batch;
           })
      .def("pop", &Pool::pop)
      .def("waiting",
           [](Pool& self) {
             std::vector<nb::object> requests;
             for (const auto& each : self.backlog) requests.push_back(each.request);
             return requests;
           })
      .def("keep_only",
           [](Pool& self, nb::handle is_wanted) {
             // Built apart, so that Ctrl-C in the function leaves the backlog whole.
             decltype(self.backlog) kept;
             for (const auto& each : self.backlog) {
               if (call(is_wanted, each.request).is(Py_True)) kept.push_back(each);
             }
             self.backlog.swap(kept);
           })
      .def("__len__", [](Pool& self) { return self.backlog.size(); });
}

}  // namespace asyncdag
