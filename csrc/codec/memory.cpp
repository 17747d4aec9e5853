#include "codec/memory.h"

#include <set>
#include <vector>

namespace asyncdag {

namespace {

PyTypeObject* lease_type = nullptr;

std::set<Memory*>& memories() {
  // Never destroyed: a Memory may outlive static destructors.
  static auto* all = new std::set<Memory*>;
  return *all;
}

void destroy_lease(PyObject* object) {
  Lease& lease = Lease::of(object);
  lease.memory->release(lease);
  std::destroy_at(&lease.alias);
  std::destroy_at(&lease.memory);
  PyObject_Free(object);
  Py_DECREF(lease_type);
}

int export_lease(PyObject* object, Py_buffer* view, int flags) {
  Lease& lease = Lease::of(object);
  return PyBuffer_FillInfo(view, object, lease.data, lease.size, !lease.writable, flags);
}

}  // namespace

nb::object Lease::create_type() {
  static PyType_Slot slots[] = {{Py_tp_dealloc, reinterpret_cast<void*>(destroy_lease)},
                                {Py_bf_getbuffer, reinterpret_cast<void*>(export_lease)},
                                {0, nullptr}};
  static PyType_Spec spec = {"ray_asyncdag._native.Lease", sizeof(Lease), 0,
                             Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
  lease_type = reinterpret_cast<PyTypeObject*>(owned(PyType_FromSpec(&spec)).release().ptr());
  return nb::borrow(reinterpret_cast<PyObject*>(lease_type));
}

Memory::Memory(int file, int budget_file, Shape shape, std::uint32_t seat)
    : region_(file, budget_file, shape), seat_(seat) {
  memories().insert(this);
}

Memory::~Memory() { memories().erase(this); }

nb::object Memory::allocate(std::size_t size, Claim claim) {
  const BlockId block = has_left_ ? kNoBlock : arena().allocate(size, claim);
  return block ? accept(block, false) : nb::object();
}

nb::object Memory::accept(BlockId block, bool writable) {
  char* data = arena().data(block);
  if (auto known = leases_.find(data); known != leases_.end()) {
    arena().release(block);
    return nb::borrow(reinterpret_cast<PyObject*>(known->second));
  }
  return new_lease(block, writable, nullptr);
}

nb::object Memory::new_lease(BlockId block, bool writable, std::unique_ptr<Alias> alias) {
  // Also for an alias, since the block may have to be discarded after the file is closed.
  char* data = arena().data(block);
  if (alias) data = alias->data(), ++aliases_in_use_;
  Lease* lease = PyObject_New(Lease, lease_type);
  if (!lease) throw nb::python_error();
  std::construct_at(&lease->memory, shared_from_this());
  std::construct_at(&lease->alias, std::move(alias));
  lease->block = block;
  lease->data = data;
  lease->size = arena().block(block).size;
  lease->writable = writable;
  leases_.emplace(data, lease);
  return nb::steal(reinterpret_cast<PyObject*>(lease));
}

Lease* Memory::lease_under(const char* data, std::size_t size) const {
  const auto after = leases_.upper_bound(data);
  if (after == leases_.begin()) return nullptr;
  Lease* lease = std::prev(after)->second;
  return data + size <= lease->data + lease->size ? lease : nullptr;
}

void Memory::release(Lease& lease) {
  leases_.erase(lease.data);
  if (lease.alias) --aliases_in_use_, keep_spare(lease.block, std::move(lease.alias));
  if (!has_left_) {
    arena().release(lease.block);
  } else if (!is_disowned_ && arena().stop_keeping(lease.block) && region_.everybody_left()) {
    arena().discard(lease.block);
  }
}

void Memory::leave() {
  if (std::exchange(has_left_, true)) return;
  for (const auto& [data, lease] : leases_) arena().keep(lease->block);
  end_loans();
  spare_aliases_.clear();
  region_.mark_left({seat_});
}

nb::list Memory::prepare_for_fork() {
  nb::list all;
  for (Memory* memory : memories()) {
    if (!memory->has_left_) memory->end_loans();
    for (const auto& [data, lease] : memory->leases_) {
      all.append(nb::handle(reinterpret_cast<PyObject*>(lease)));
    }
  }
  return all;
}

void Memory::disown_all() {
  for (Memory* memory : memories()) {
    memory->has_left_ = memory->is_disowned_ = true;
    if (memory->region_.file_is_open()) memory->arena().make_private();
    memory->region_.close_file();
  }
}

}  // namespace asyncdag
