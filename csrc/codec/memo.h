// The objects that a message has met, so that one that turns up twice arrives as one.
#pragma once

#include <tsl/robin_map.h>

#include <optional>
#include <vector>

#include "codec/python.h"

namespace asyncdag {

struct AddressHash {
  std::size_t operator()(const void* address) const {
    return reinterpret_cast<std::uintptr_t>(address) * 0x9E3779B97F4A7C15 >> 32;
  }
};

class Memo {
 public:
  // Returns its index if it was met before. Otherwise it gets the index that size() gave.
  std::optional<std::uint32_t> meet(PyObject* value) {
    // In plain data, an object with one reference cannot turn up again.
    if (Py_REFCNT(value) > 1 || is_exhaustive_) {
      if (indexes_.empty()) indexes_.rehash(kUsualSize);
      const auto [known, is_new] = indexes_.try_emplace(value, size());
      if (!is_new) return known->second;
    }
    if (entries_.empty()) entries_.reserve(kUsualSize);
    entries_.push_back({nb::borrow(value), false});
    return std::nullopt;
  }
  // For an object that something outside the message refers to as well.
  bool has_met(PyObject* value) const { return indexes_.contains(value); }
  std::uint32_t size() const { return entries_.size(); }

  // Call before following a way that reference counts do not show, such as a reducer's.
  void make_exhaustive() {
    if (std::exchange(is_exhaustive_, true)) return;
    for (std::uint32_t i = 0; i < size(); ++i) indexes_.try_emplace(entries_[i].value.ptr(), i);
  }

  // The reader has a list before its items, but a tuple only after them.
  void mark_built(std::uint32_t index) { entries_[index].is_built = true; }
  bool is_built(std::uint32_t index) const { return entries_[index].is_built; }

 private:
  static constexpr std::size_t kUsualSize = 32;

  struct Entry {
    nb::object value;
    bool is_built;
  };

  std::vector<Entry> entries_;
  tsl::robin_map<PyObject*, std::uint32_t, AddressHash> indexes_;
  bool is_exhaustive_ = false;
};

}  // namespace asyncdag
