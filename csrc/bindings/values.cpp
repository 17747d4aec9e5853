// Binds the codec and the shared memory.
#include <linux/memfd.h>

#include "bindings/bindings.h"
#include "codec/arrays.h"
#include "codec/classes.h"
#include "codec/hooks.h"
#include "codec/message.h"

namespace asyncdag {

static long descriptor_or_error(long result, const char* action) {
  if (result < 0) throw_errno(action);
  return result;
}

void bind_codec(nb::module_& module) {
  module.attr("Lease") = Lease::create_type();
  module.def("set_codec_hooks", [](nb::handle hooks) {
    const auto hook = [&](const char* name) -> nb::object { return hooks.attr(name); };
    CodecHooks::set({hook("custom_reducers"), hook("describe_class"), hook("dump_definition"),
                     hook("load_definition"), hook("guard_definition"), hook("begin_reducing"),
                     hook("fill_reduced"), hook("dump_value"), hook("load_value"),
                     hook("describe_tensor"), hook("gather_tensor"), hook("load_tensor"),
                     hook("refuse_dropped")});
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
  nb::enum_<MessageFlag>(module, "Reason")
      .value("EXCEPTION", kFailure)
      .value("SKIPPED", kSkipped)
      .value("REPLICA_DIED", kReplicaDied)
      .value("NO_REPLICA", kNoReplica);
  nb::class_<Received>(module, "Received")
      .def("decode", [](Received& self) { return decode(self); })
      .def_prop_ro("failure", [](Received& self) -> std::optional<MessageFlag> {
        if (!self.is_failure()) return std::nullopt;
        const int reason = self.envelope.flags & kWithoutBody;
        return reason ? static_cast<MessageFlag>(reason) : kFailure;
      });
  nb::class_<Captured, Received>(module, "Captured").def_prop_ro("size", [](Captured& self) {
    std::size_t bytes = self.small_body.size();
    for (const Received::Buffer& buffer : self.buffers) bytes += nb::len(buffer.owner);
    return bytes;
  });
  module.def(
      "capture", [](nb::handle value) { return capture(value, nb::none()); }, "value"_a.none());
}

void bind_memory(nb::module_& module) {
  module.attr("FILE_BYTES") = Arena::kFileBytes;
  module.attr("CREDIT") = kCredit;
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

}  // namespace asyncdag
