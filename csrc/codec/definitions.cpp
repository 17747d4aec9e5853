#include "codec/definitions.h"

#include <nanobind/stl/vector.h>

#include <unordered_map>

#include "codec/hooks.h"

namespace asyncdag {

namespace {

// All is forgotten once this much has been added, so a program that keeps making classes cannot
// make us keep them.
constexpr std::size_t kMostCachedBytes = 8 << 20;
constexpr std::size_t kBytesPerEntry = 256, kBytesPerWatchedPart = 32;

// Making a guard costs more than it saves if it never holds, so tries become rare in that case.
class Backoff {
 public:
  void note_use() {
    if (++uses_ == kPatience) misses_ = skips_ = 0;
  }
  bool should_try() {
    if (skips_ > 0) return --skips_, false;
    uses_ = 0;
    misses_ = std::min(misses_ + 1, 2 * kPatience);
    skips_ = misses_ > kPatience ? 1 << (misses_ - kPatience) : 0;
    return true;
  }

 private:
  static constexpr unsigned kPatience = 8;
  unsigned uses_ = 0, misses_ = 0, skips_ = 0;
};

struct Entry {
  std::shared_ptr<const Global> global;
  Backoff backoff;
};

struct Cache {
  std::unordered_map<PyObject*, Entry> by_value;
  std::unordered_map<std::uint64_t, Entry> by_token;
  std::size_t bytes = 0;
};

Cache& cache() {
  static auto* only = new Cache;
  return *only;
}

// Freeing an object may run Python, which may use the cache. So what is displaced dies only after
// the cache is whole again, and no reference into it is kept across a call.
void make_room(std::size_t bytes) {
  if (cache().bytes + bytes > kMostCachedBytes) std::exchange(cache(), {});
  cache().bytes += bytes;
}

template <typename Table>
std::shared_ptr<const Global> find_unchanged(Table& table, typename Table::key_type key) {
  const auto found = table.find(key);
  if (found == table.end() || !found->second.global) return nullptr;
  found->second.backoff.note_use();
  std::shared_ptr<const Global> global = found->second.global;
  if (global->guard.holds()) return global;
  table[key].global = nullptr;
  return nullptr;
}

template <typename Table>
bool should_try(Table& table, typename Table::key_type key) {
  if (!table.contains(key)) make_room(kBytesPerEntry);
  return table[key].backoff.should_try();
}

// `reach` is a Reach.
std::shared_ptr<const Global> remember(nb::handle value, nb::handle reach,
                                       std::shared_ptr<const Definition> definition) {
  const auto list = [&](const char* name) {
    return nb::cast<std::vector<nb::object>>(reach.attr(name));
  };
  const auto global = std::make_shared<const Global>(Global{
      nb::borrow(value), std::move(definition), std::move(nb::cast<Guard&>(reach.attr("guard"))),
      nb::cast<bool>(reach.attr("is_by_value")), list("classes"), list("mutables"),
      list("constants")});
  make_room(global->definition->pickled.size() + global->guard.size() * kBytesPerWatchedPart);
  std::exchange(cache().by_token[global->definition->token].global, global);
  return global;
}

}  // namespace

std::shared_ptr<const Global> known_global(nb::handle value) {
  return find_unchanged(cache().by_value, value.ptr());
}

std::shared_ptr<const Global> define(nb::handle value) {
  if (auto global = known_global(value)) return global;
  if (!should_try(cache().by_value, value.ptr())) return nullptr;
  const nb::object made = call(CodecHooks::get().dump_definition, value);
  if (made.is_none()) return nullptr;
  const nb::bytes pickled = nb::borrow<nb::bytes>(made[1]);
  const auto definition = std::make_shared<const Definition>(
      Definition{nb::cast<std::uint64_t>(made[0]), {pickled.c_str(), pickled.size()}});
  const std::shared_ptr<const Global> global = remember(value, nb::object(made[2]), definition);
  std::exchange(cache().by_value[value.ptr()].global, global);
  return global;
}

std::vector<nb::object> load_definitions(const Definitions& definitions) {
  std::vector<nb::object> values;
  std::vector<std::pair<std::size_t, nb::object>> to_guard;
  for (const auto& definition : definitions) {
    if (const auto global = find_unchanged(cache().by_token, definition->token)) {
      values.push_back(global->value);
      continue;
    }
    const nb::bytes pickled(definition->pickled.data(), definition->pickled.size());
    const nb::object loaded = call(CodecHooks::get().load_definition, pickled);
    if (should_try(cache().by_token, definition->token))
      to_guard.emplace_back(values.size(), loaded);
    values.push_back(loaded[0]);
  }
  // Only now, since loading one class may change another, through `__init_subclass__`.
  for (const auto& [index, loaded] : to_guard) {
    const nb::object checked = call(CodecHooks::get().guard_definition, loaded);
    if (checked.is_none()) continue;
    const auto global = remember(values[index], nb::object(checked[0]), definitions[index]);
    // Sending the same bytes back spares their author a load, which would replace its methods.
    if (nb::cast<bool>(checked[1]))
      std::exchange(cache().by_value[values[index].ptr()], {global, {}});
  }
  return values;
}

}  // namespace asyncdag
