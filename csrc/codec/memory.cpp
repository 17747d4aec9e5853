#include "codec/memory.h"

namespace asyncdag {

namespace {

PyTypeObject* lease_type = nullptr;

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
  // Only a view shows its bytes.
  if (!lease.alias) return PyBuffer_FillInfo(view, object, nullptr, 0, true, flags);
  return PyBuffer_FillInfo(view, object, lease.data(), lease.size, !lease.writable, flags);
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

char* Lease::data() const {
  try {
    return alias ? alias->data() : memory->arena().data(block);
  } catch (const std::system_error& error) {
    set_os_error(error);
    throw nb::python_error();
  }
}

std::set<Memory*>& Memory::all() {
  // Never destroyed: a Memory may outlive static destructors.
  static auto* all = new std::set<Memory*>;
  return *all;
}

Memory::Memory(int file, int budget_file, Shape shape, std::uint32_t process)
    : region_(file, budget_file, shape), process_(process) {
  if (const Ledger ledger = region_.ledger_of(process)) {
    arena().keep_ledger(ledger);
    own_status().has_left.store(false);
  }
  all().insert(this);
}

Memory::~Memory() { all().erase(this); }

nb::object Memory::allocate(std::size_t size, Priority priority, std::uint64_t execution) {
  const BlockId block = has_left_ ? kNoBlock : arena().allocate(size, priority, execution);
  return block ? accept(block) : nb::object();
}

nb::object Memory::accept(BlockId block) {
  if (auto known = own_leases_.find(block); known != own_leases_.end()) {
    arena().release(block);
    return nb::borrow(&known->second->ob_base);
  }
  return new_lease(block, false, nullptr);
}

nb::object Memory::new_lease(BlockId block, bool writable, std::unique_ptr<Alias> alias) {
  const std::size_t size = arena().block(block).size;
  Lease* lease = PyObject_New(Lease, lease_type);
  if (!lease) throw nb::python_error();
  (alias ? views_[alias->data()] : own_leases_[block]) = lease;
  std::construct_at(&lease->memory, shared_from_this());
  std::construct_at(&lease->alias, std::move(alias));
  lease->block = block;
  lease->size = size;
  lease->writable = writable;
  lease->stays_unwritten = false;
  return nb::steal(&lease->ob_base);
}

Lease* Memory::view_under(const char* data, std::size_t size) const {
  const auto after = views_.upper_bound(data);
  if (after == views_.begin()) return nullptr;
  const auto& [start, view] = *std::prev(after);
  return data + size <= start + view->size ? view : nullptr;
}

void Memory::release(Lease& lease) {
  if (lease.alias) {
    views_.erase(lease.data());
    keep_spare(lease);
  } else {
    own_leases_.erase(lease.block);
  }
  if (!has_left_) {
    arena().release(lease.block);
  } else if (!is_disowned_ && arena().stop_keeping(lease.block) && region_.everybody_left()) {
    arena().discard(lease.block);
  }
}

std::vector<Lease*> Memory::leases() const {
  std::vector<Lease*> leases;
  for (const auto& [block, lease] : own_leases_) leases.push_back(lease);
  for (const auto& [data, view] : views_) leases.push_back(view);
  return leases;
}

void Memory::stand_alone() {
  make_views_private();
  for (const Lease* lease : leases()) arena().try_to_map(lease->block);
}

void Memory::leave() {
  if (std::exchange(has_left_, true)) return;
  for (const Lease* lease : leases()) arena().keep(lease->block);
  spare_aliases_.clear();
  page_map_.close();
  stand_alone();
  region_.mark_left({process_});
}

nb::list Memory::prepare_for_fork() {
  nb::list held;
  for (Memory* memory : all()) {
    if (!memory->has_left_) memory->stand_alone();
    for (Lease* lease : memory->leases()) held.append(nb::handle(&lease->ob_base));
  }
  return held;
}

void Memory::disown_all() {
  for (Memory* memory : all()) {
    memory->has_left_ = memory->is_disowned_ = true;
    memory->spare_aliases_.clear();
    memory->page_map_.close();
    memory->region_.close_file();
  }
}

}  // namespace asyncdag
