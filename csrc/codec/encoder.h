// Writes a value into an Encoded, several times faster than pickle and with pickle's meaning.
//
// For an object that it does not know, it calls the reducer and writes the recipe itself, so one
// date does not slow down the list beside it. What is nested too deeply, or leads back to itself
// through a tuple or a reducer's arguments, is pickled whole.
#pragma once

#include "codec/classes.h"
#include "codec/memo.h"
#include "codec/message.h"

namespace asyncdag {

// Methods that return bool give false for a value that only pickle itself can write.
class Encoder {
 public:
  Encoder(Memory* memory, nb::handle target_device, Encoded& encoded)
      : memory_(memory),
        target_device_(target_device),
        encoded_(encoded),
        stream_(encoded.stream) {}

  bool whole(nb::handle value);
  void pickled(nb::handle value);

 private:
  static constexpr int kDeepest = 150;

  struct ClassUse {
    KnownClass known;
    bool is_listed = false;
    std::uint32_t index = 0;
  };

  // Plain data: encoder.cpp.
  bool item(PyObject* value, Tag text_tag = Tag::kStr);  // Inline, for the loops over items.
  bool part(nb::handle value, Tag text_tag = Tag::kStr);
  bool remembered(PyObject* value, Tag text_tag);
  bool unremembered(PyObject* container);
  bool contents(PyObject* value, Tag text_tag, std::uint32_t index);
  bool tag(Tag tag) { return stream_.put(tag), true; }
  void length(std::uint64_t size);
  void integer(PyObject* value);
  void payload(const char* data, std::size_t size, nb::handle owner);
  void text(PyObject* value, Tag text_tag);
  bool raw_buffer(nb::handle exporter, Tag buffer_tag);
  bool is_array(PyObject* value) const;
  bool sequence(PyObject* value);
  bool mapping(PyObject* dict, Tag key_tag);
  void keep_refs(nb::object refs);

  // Everything else: objects.cpp.
  bool object(PyObject* value, std::uint32_t index);
  ClassUse& use_of(PyTypeObject* type);
  bool class_index(PyTypeObject* type);
  bool list_class(PyTypeObject* type);
  bool global(std::shared_ptr<const Global> global);
  bool is_apart_from_classes();
  bool slots(PyObject* value, PyTypeObject* type);
  bool attributes(PyObject* value);
  bool tensor(PyObject* value, nb::handle description);
  bool captured(const Captured& value);
  bool reduced(PyObject* value, std::uint32_t index);
  nb::object recipe_for(PyObject* value);

  Memory* memory_;
  nb::handle target_device_;
  Encoded& encoded_;
  Stream& stream_;
  Memo memo_;
  tsl::robin_map<PyTypeObject*, ClassUse, AddressHash> classes_;
  std::vector<std::shared_ptr<const Global>> classes_by_value_;
  nb::object reducing_;  // A Reducing (ray_asyncdag/codec/reducing.py), once a reducer has run.
  int depth_ = 0;
};

}  // namespace asyncdag
