// Binds the driver's and the actor's ends of a graph.
#include "bindings/bindings.h"
#include "engine/driver.h"
#include "engine/serve.h"
#include "engine/turn.h"

namespace asyncdag {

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
  module.def("open_timer", [] {
    const int timer = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK);
    if (timer < 0) throw_errno("cannot make a timer");
    return timer;
  });
  module.def("set_alarm", [](int timer) { Turn::of_this_thread().set_alarm(timer); });
  module.def("note_woken", [](std::size_t waiters) { Turn::of_this_thread().note_woken(waiters); });

  // Plain numbers are quicker to pass than the members of an enum.
  module.attr("PLAIN") = static_cast<int>(Submission::kPlain);
  module.attr("BARRIER_IF_DROPPED") = static_cast<int>(Submission::kBarrierIfDropped);
  module.attr("AHEAD") = static_cast<int>(Submission::kAhead);
  module.attr("STREAM") = static_cast<int>(Submission::kStream);
  nb::class_<Latencies>(module, "Latencies")
      .def(nb::init<>())
      .def("add", &Latencies::add)
      .def("summary", summary_of);
  nb::class_<Pause>(module, "Pause", nb::is_weak_referenceable()).def("end", &Pause::end);
  recording_class<Driver>(module, "Driver")
      .def(nb::new_([](nb::handle spec, nb::object events) {
        return std::make_shared<Driver>(read_spec<DriverSpec>(spec), events);
      }))
      .def("connect",
           [](Driver& self, std::shared_ptr<Memory> memory, const Eventfds& eventfds,
              nb::handle spec) { self.connect(memory, eventfds, read_spec<ConnectionSpec>(spec)); })
      .def("submit",
           [](Driver& self, nb::tuple args, nb::dict kwargs, int kind) {
             return self.submit(args, kwargs, static_cast<Submission>(kind));
           })
      .def("submit_in_vain", &Driver::submit_in_vain)
      .def("want", &Driver::want)
      .def("first_failure", &Driver::first_failure)
      .def("submit_within_turn",
           [](Driver& self, nb::tuple args, nb::dict kwargs, int kind) {
             return Turn::of_this_thread().allows_submit()
                        ? self.submit(args, kwargs, static_cast<Submission>(kind))
                        : nb::int_(0);
           })
      .def("halt", &Driver::halt)
      .def("abandon", &Driver::abandon)
      .def("disconnect", &Driver::disconnect)
      .def("wake", &Driver::wake)
      .def("drain", &Driver::drain)
      .def("wait_for_progress", &Driver::wait_for_progress, "seen"_a, "timeout"_a.none())
      .def("linger_or_arm", &Driver::linger_or_arm)
      .def("await_expected", &Driver::await_expected)
      .def("mark_fetched", &Driver::mark_fetched)
      .def("keep_with", &Driver::keep_with)
      .def("has_decoded_taken_items", &Driver::has_decoded_taken_items)
      .def("report_unread_failures", &Driver::report_unread_failures)
      .def("is_failed_or_over", &Driver::is_failed_or_over)
      .def("is_finished", &Driver::is_finished)
      .def("pause", [](std::shared_ptr<Driver> self) { return new Pause(self); })
      .def("changed_since", &Driver::changed_since)
      .def_prop_ro("changes", &Driver::changes)
      .def_prop_ro("items", &Driver::items)
      .def("latencies", [](Driver& self) { return summary_of(self.latencies()); })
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
      .def("has_item_or_end", &Execution::has_item_or_end)
      .def("next_item", &Execution::next_item, "output"_a, "timeout"_a.none())
      .def("next_item_within_turn", &Execution::next_item_within_turn)
      .def("has_run_out", &Execution::has_run_out)
      .def("close", &Execution::close)
      .def_prop_ro("has_had_items", &Execution::has_had_items)
      .def("give_up_output", &Execution::give_up_output)
      .def("value", &Execution::value)
      .def("failure", &Execution::failure)
      .def_prop_ro("is_cancelled", &Execution::is_cancelled)
      .def_prop_ro("has_failed", &Execution::has_failed)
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

  nb::class_<Call>(module, "Call").def("executions", &Call::executions);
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
      .def("send_item", &Program::send_item, "call"_a, "value"_a.none(), "is_on_loop"_a)
      .def("has_credit", &Program::has_credit)
      .def("next_item", &Program::next_item)
      .def_prop_ro("seconds_until_due",
                   [](Program& self) -> std::optional<double> {
                     if (self.due() == kNever) return std::nullopt;
                     return static_cast<double>(self.due() - now()) / kSecond;
                   })
      .def("running_executions", &Program::running_executions)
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

}  // namespace asyncdag
