// The bindings. ray_asyncdag/_native.pyi documents them for Python.
#include <linux/memfd.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unordered_map.h>
#include <nanobind/stl/vector.h>

#include "codec/arrays.h"
#include "codec/classes.h"
#include "codec/hooks.h"
#include "core/gateway.h"
#include "core/router.h"
#include "engine/driver.h"
#include "engine/serve.h"
#include "engine/specs.h"
#include "engine/turn.h"

using namespace asyncdag;
using namespace nb::literals;

namespace {

void translate_errno(const std::exception_ptr& thrown, void*) {
  try {
    std::rethrow_exception(thrown);
  } catch (const std::system_error& error) {
    set_os_error(error);
  }
}

long descriptor_or_error(long result, const char* action) {
  if (result < 0) throw_errno(action);
  return result;
}

nb::tuple as_bytes(const std::pair<std::vector<Span>, std::uint64_t>& recording) {
  const auto& [spans, dropped] = recording;
  return nb::make_tuple(nb::bytes(spans.data(), spans.size() * sizeof(Span)), dropped);
}

template <typename Owner>
nb::class_<Owner> recording_class(nb::module_& module, const char* name) {
  nb::class_<Owner> bound(module, name);
  bound.def("start_recording", [](Owner& self, std::size_t spans) { self.recorder().start(spans); })
      .def("stop_recording", [](Owner& self) { return as_bytes(self.recorder().stop()); })
      .def_prop_ro("is_recording", [](Owner& self) { return self.recorder().is_on(); });
  return bound;
}

void bind_codec(nb::module_& module) {
  module.attr("Lease") = Lease::create_type();
  module.def("set_codec_hooks", [](nb::handle hooks) {
    const auto hook = [&](const char* name) -> nb::object { return hooks.attr(name); };
    CodecHooks::get() = {hook("custom_reducers"), hook("describe_class"),   hook("dump_definition"),
                         hook("load_definition"), hook("guard_definition"), hook("begin_reducing"),
                         hook("fill_reduced"),    hook("dump_value"),       hook("load_value"),
                         hook("describe_tensor"), hook("gather_tensor"),    hook("load_tensor"),
                         hook("refuse_dropped")};
  });
  nb::enum_<Layout>(module, "Layout")
      .value("OPAQUE", Layout::kOpaque)
      .value("INSTANCE", Layout::kInstance)
      .value("ENUM", Layout::kEnum)
      .value("NAMED_TUPLE", Layout::kNamedTuple)
      .value("TENSOR", Layout::kTensor);
  module.def("is_plain_array", is_plain_array);
  module.def("is_plain_scalar", is_plain_scalar);
  nb::class_<Guard>(module, "Guard")
      .def(nb::init<>())
      .def("watch", &Guard::watch)
      .def("look_up", &Guard::look_up)
      .def("holds", &Guard::holds)
      .def("__len__", &Guard::size);
  nb::class_<Encoded>(module, "Encoded")
      .def(nb::new_([](nb::handle value, Memory& memory, nb::handle target_device) {
             auto encoded = std::make_shared<Encoded>();
             encode(value, &memory, target_device, *encoded);
             return encoded;
           }),
           "value"_a.none(), "memory"_a, "target_device"_a);
  nb::class_<Received>(module, "Received").def("decode", [](Received& self) {
    return decode(self);
  });
  nb::class_<Captured, Received>(module, "Captured");
  module.def(
      "capture", [](nb::handle value) { return capture(value, nb::none()); }, "value"_a.none());
}

void bind_memory(nb::module_& module) {
  module.attr("FILE_BYTES") = Arena::kFileBytes;
  nb::enum_<Activity>(module, "Activity")
      .value("AWAITING_INPUT", Activity::kAwaitingInput)
      .value("AWAITING_LOCK", Activity::kAwaitingLock)
      .value("RUNNING", Activity::kRunning)
      .value("AWAITING_MEMORY", Activity::kAwaitingMemory);
  module.def("set_budget", [](int file, std::int64_t limit) {
    if (ftruncate(file, sizeof(Budget)) < 0) throw_errno("cannot size the budget's file");
    reinterpret_cast<Budget*>(Mapping(file, 0, sizeof(Budget)).data())->limit = limit;
  });
  // Python builds for old C libraries, such as conda's, have neither of these in `os`.
  module.def("open_memfd", [](const char* name) {
    return descriptor_or_error(syscall(SYS_memfd_create, name, MFD_CLOEXEC), "memfd_create");
  });
  module.def("open_pidfd", [](int pid) {
    constexpr long kPidfdOpen = 434;
    return descriptor_or_error(syscall(kPidfdOpen, pid, 0), "pidfd_open");
  });
  module.def("pages_of", [](nb::handle object) -> nb::object {
    const Lease& lease = Lease::of(object);
    if (lease.memory->has_left()) return nb::none();
    const Arena::Block& block = lease.memory->arena().block(lease.block);
    const auto start = reinterpret_cast<std::uintptr_t>(lease.memory->arena().data(lease.block));
    return nb::make_tuple(lease.memory, lease.block, start, block.committed.load(), block.trims);
  });
  module.def(
      "writable_view", [](nb::handle object, std::uintptr_t address, bool is_alone) -> nb::object {
        const Lease& lease = Lease::of(object);
        const nb::object view = lease.memory->view(lease, is_alone, /*writable=*/true);
        if (!view) return nb::none();
        return nb::make_tuple(view, address - reinterpret_cast<std::uintptr_t>(lease.data()));
      });
  module.def("prepare_for_fork", Memory::prepare_for_fork);
  module.def("disown_all_memory", Memory::disown_all);

  nb::class_<Memory>(module, "Memory", nb::is_weak_referenceable())
      .def(nb::new_([](int file, int budget_file, nb::handle shape, std::uint32_t process) {
        return std::make_shared<Memory>(file, budget_file, read_spec<Shape>(shape), process);
      }))
      .def("lend", &Memory::lend)
      .def("leave", &Memory::leave)
      .def("mark_left",
           [](Memory& self, const std::vector<std::uint32_t>& processes) {
             self.region().mark_left(processes);
           })
      .def("close",
           [](Memory& self) {
             self.leave();
             self.region().close_file();
           })
      .def("trim", [](Memory& self) { self.has_left() ? void() : self.arena().trim(); })
      .def("trims_of", [](Memory& self, BlockId block) { return self.arena().block(block).trims; })
      .def("limit_runs", [](Memory& self, std::uint64_t limit) { self.region().limit_runs(limit); })
      .def("refund_budget", [](Memory& self) { self.arena().refund_budget(); })
      .def("activity_of",
           [](Memory& self, std::uint32_t index) {
             const ProcessStatus& status = self.region().status(index);
             return std::tuple(status.execution.load(), status.step.load(), status.activity.load());
           })
      .def_prop_ro("holds_blocks", &Memory::holds_blocks)
      .def_prop_ro("has_left", &Memory::has_left)
      .def_prop_ro("keeps_free_pages", [](Memory& self) { return self.arena().keeps_free_pages(); })
      .def_prop_ro("limit", [](Memory& self) { return self.arena().limit(); })
      .def_prop_ro("committed_bytes", [](Memory& self) { return self.arena().committed_bytes(); })
      .def_prop_ro("leased_bytes", [](Memory& self) { return self.arena().leased_bytes(); })
      .def_prop_ro("committed_by_other_graphs",
                   [](Memory& self) { return self.arena().committed_by_other_graphs(); });
}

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
                                   c.queued, c.bytes);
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

void bind_driver(nb::module_& module) {
  module.attr("NO_VALUE") = Execution::no_value = nb::builtins()["object"]().release();
  module.attr("ALL_OUTPUTS") = Execution::kAllOutputs;
  module.attr("SPAN_FORMAT") = Span::kFormat;
  nb::enum_<SpanKind>(module, "SpanKind", nb::is_arithmetic())
      .value("WAITING", SpanKind::kWait)
      .value("DECODING", SpanKind::kDecode)
      .value("WAITING_FOR_LOCK", SpanKind::kLock)
      .value("CALL", SpanKind::kCall)
      .value("SENDING", SpanKind::kSend)
      .value("FINISHING", SpanKind::kFinish)
      .value("SUBMITTING", SpanKind::kSubmit)
      .value("RESULT", SpanKind::kResult)
      .value("QUEUED", SpanKind::kQueued)
      .value("SKIPPED", SpanKind::kSkip);
  module.def("start_turn", [] { Turn::of_this_thread().start(); });
  module.def("is_turn_over", [] { return Turn::of_this_thread().is_over(now()); });
  module.def("note_wake", [] { Turn::of_this_thread().note_wake(); });
  module.def("note_woken", [](std::size_t waiters) { Turn::of_this_thread().note_woken(waiters); });

  nb::class_<Pause>(module, "Pause", nb::is_weak_referenceable()).def("end", &Pause::end);
  recording_class<Driver>(module, "Driver")
      .def(nb::new_([](nb::handle spec, nb::object events) {
        return std::make_shared<Driver>(read_spec<DriverSpec>(spec), events);
      }))
      .def("connect",
           [](Driver& self, std::shared_ptr<Memory> memory, const Eventfds& eventfds,
              nb::list specs, const Driver::Rings& sinks, const Driver::Rings& alarms) {
             self.connect(memory, eventfds, read_spec<std::vector<OutboxSpec>>(specs), sinks,
                          alarms);
           })
      .def("submit",
           [](Driver& self, nb::tuple args, nb::dict kwargs, bool is_barrier_if_dropped) {
             return self.submit(
                 args, kwargs,
                 is_barrier_if_dropped ? Submission::kBarrierIfDropped : Submission::kPlain);
           })
      .def("submit_ahead",
           [](Driver& self, nb::tuple args, nb::dict kwargs) {
             return self.submit(args, kwargs, Submission::kAhead);
           })
      .def("submit_in_vain", &Driver::submit_in_vain)
      .def("want", &Driver::want)
      .def("first_failure", &Driver::first_failure)
      .def("submit_within_turn",
           [](Driver& self, nb::tuple args, nb::dict kwargs) {
             return Turn::of_this_thread().allows_submit()
                        ? self.submit(args, kwargs, Submission::kPlain)
                        : nb::int_(0);
           })
      .def("halt", &Driver::halt)
      .def("abandon", &Driver::abandon)
      .def("disconnect", &Driver::disconnect)
      .def("wake", &Driver::wake)
      .def("drain", &Driver::drain)
      .def("wait_for_progress", &Driver::wait_for_progress, "seen"_a, "timeout"_a.none())
      .def("linger_or_arm", &Driver::linger_or_arm)
      .def("mark_fetched", &Driver::mark_fetched)
      .def("keep_with", &Driver::keep_with)
      .def("report_unread_failures", &Driver::report_unread_failures)
      .def("is_failed_or_over", &Driver::is_failed_or_over)
      .def("is_finished", &Driver::is_finished)
      .def("pause", [](std::shared_ptr<Driver> self) { return new Pause(self); })
      .def("latency", &Driver::latency)
      .def("bytes_sent", &Driver::bytes_sent)
      .def_prop_ro("failed", &Driver::failed)
      .def_prop_ro("time_in_use", &Driver::time_in_use)
      .def_prop_ro("progress", &Driver::progress)
      .def_prop_ro("submitted", &Driver::submitted)
      .def_prop_ro("executions", &Driver::executions)
      .def_prop_ro("unfinished", &Driver::unfinished)
      .def_prop_ro("cancelled", &Driver::cancelled)
      .def_prop_ro("retired", &Driver::retired)
      .def_prop_ro("fetched", &Driver::fetched)
      .def_prop_ro("room", &Driver::room)
      .def_prop_ro("is_open", &Driver::is_open)
      .def_prop_ro("barrier", &Driver::barrier);

  nb::class_<Execution>(module, "Execution")
      .def("is_done", &Execution::is_done)
      .def("wait", &Execution::wait, "output"_a, "timeout"_a.none())
      .def("get", &Execution::get, "output"_a, "timeout"_a.none())
      .def("is_done_within_turn", &Execution::is_done_within_turn)
      .def("take_within_turn", &Execution::take_within_turn)
      .def("cancel", &Execution::cancel)
      .def("give_up_output", &Execution::give_up_output)
      .def("value", &Execution::value)
      .def("failure", &Execution::failure)
      .def_prop_ro("is_cancelled", &Execution::is_cancelled)
      .def_prop_ro("index", &Execution::index)
      .def_prop_ro("input_bytes", &Execution::input_bytes);
}

void bind_actor(nb::module_& module) {
  nb::class_<ActorLock>(module, "ActorLock")
      .def(nb::init<>())
      .def("acquire",
           [](ActorLock& self) {
             if (!self.acquire([] { return PyErr_CheckSignals() < 0; })) throw nb::python_error();
           })
      .def("release", &ActorLock::release)
      .def_prop_ro("is_mine", &ActorLock::is_mine);

  nb::enum_<Program::State>(module, "State")
      .value("RAN", Program::State::kRan)
      .value("STUCK", Program::State::kStuck)
      .value("SHORT_OF_MEMORY", Program::State::kShortOfMemory)
      .value("SUSPENDED", Program::State::kSuspended)
      .value("OVER", Program::State::kOver);

  nb::class_<Call>(module, "Call");
  recording_class<Program>(module, "Program")
      .def(
          "__init__",
          [](Program* self, std::shared_ptr<Memory> memory, const Eventfds& eventfds,
             nb::handle spec, std::uint64_t first_execution, std::shared_ptr<ActorLock> lock,
             nb::object events) {
            std::construct_at(self, memory, eventfds, read_spec<ProgramSpec>(spec), first_execution,
                              lock, events);
          },
          "memory"_a, "eventfds"_a, "spec"_a, "first_execution"_a, "lock"_a.none(), "events"_a)
      .def("serve_for_a_turn", serve_for_a_turn)
      .def("begin", &Program::begin)
      .def("finish", &Program::finish, "call"_a, "value"_a.none())
      .def("finish_with_error", &Program::finish_with_error)
      .def("is_cancelled", nb::overload_cast<const Call&>(&Program::is_cancelled, nb::const_))
      .def("flush", &Program::flush)
      .def("wake", [](Program& self) { self.bell().ring(); })
      .def("stop", &Program::stop)
      .def("counts", &Program::counts)
      .def("interrupt", &Program::interrupt)
      .def_prop_ro("eventfd", [](Program& self) { return self.bell().eventfd(); })
      .def_prop_ro("is_over", nb::overload_cast<>(&Program::is_over, nb::const_))
      .def_prop_ro("is_in_method", &Program::is_in_method);
  module.attr("MEMORY_RETRY_SECONDS") = static_cast<double>(kMemoryRetry) / kSecond;
  module.def("serve_on_thread", serve_on_thread);
}

}  // namespace

NB_MODULE(_native, module) {
  // Daemon threads rightly hold graphs and programs when the interpreter exits.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate_errno);
  bind_codec(module);
  bind_memory(module);
  bind_gateway(module);
  bind_routing(module);
  bind_driver(module);
  bind_actor(module);
}
