// Reads what encoder.cpp writes. The writer is a process of the same graph, so it is trusted.
#include "codec/arrays.h"
#include "codec/hooks.h"
#include "codec/message.h"

namespace asyncdag {

namespace {

class Decoder {
 public:
  explicit Decoder(const Received& message) : message_(message), cursor_(message.body().data()) {}

  nb::object item() {
    const auto byte = cursor_.take<std::uint8_t>();
    if (!(byte & kRemember)) return value_of(static_cast<Tag>(byte), kNotRemembered);
    const std::size_t index = seen_.size();
    seen_.emplace_back();
    return remembered(value_of(static_cast<Tag>(byte & ~kRemember), index), index);
  }

 private:
  static constexpr std::size_t kNotRemembered = SIZE_MAX;

  struct Payload {
    const char* data;
    std::size_t size;
    nb::handle lease;  // Null if the bytes lie in the stream.
  };

  // A container is remembered before it is filled, since its items may lead back to it.
  nb::object remembered(nb::object value, std::size_t index) {
    if (index != kNotRemembered) seen_[index] = value;
    return value;
  }

  nb::object value_of(Tag tag, std::size_t index) {
    switch (tag) {
      case Tag::kNone: return nb::none();
      case Tag::kTrue: return nb::bool_(true);
      case Tag::kFalse: return nb::bool_(false);
      case Tag::kSmallInt: return owned(PyLong_FromLong(cursor_.take<std::int32_t>()));
      case Tag::kInt: return owned(PyLong_FromLongLong(cursor_.take<std::int64_t>()));
      case Tag::kFloat: return owned(PyFloat_FromDouble(cursor_.take<double>()));
      case Tag::kScalar: return take_scalar(cursor_);
      case Tag::kBytes: return copy_of(payload(kSmallestSharedText));
      case Tag::kStr: return text();
      case Tag::kName: return interned(text());
      case Tag::kArray: return array();
      case Tag::kTensor: return tensor();
      case Tag::kBuffer: return view_of(payload(kSmallestSharedArray));
      case Tag::kList: return list(index);
      case Tag::kTuple: return tuple();
      case Tag::kDict: return filled(remembered(nb::dict(), index), length());
      case Tag::kSet: return set(index);
      case Tag::kClass: return nb::borrow(listed_class());
      case Tag::kInstance: return instance(index);
      case Tag::kEnum: return enum_member();
      case Tag::kNamedTuple: return named_tuple();
      case Tag::kPickled: return pickled();
      case Tag::kSeenBefore: return seen_[cursor_.take<std::uint32_t>()];
    }
    throw std::runtime_error("a message is corrupt: something wrote into the graph's memory");
  }

  std::size_t length() {
    const auto small = cursor_.take<std::uint8_t>();
    return small < UINT8_MAX ? small : cursor_.take<std::uint64_t>();
  }

  Payload payload(std::size_t smallest_shared) {
    const std::size_t size = length();
    if (size < smallest_shared) return {cursor_.skip(size), size, {}};
    const Received::Buffer& buffer = message_.buffers[next_buffer_++];
    return {Lease::of(buffer.lease).data + buffer.offset, size, buffer.lease};
  }

  static nb::object copy_of(const Payload& payload) {
    if (!payload.lease) return nb::bytes(payload.data, payload.size);
    nb::object bytes = owned(PyBytes_FromStringAndSize(nullptr, payload.size));
    copy_bytes(PyBytes_AS_STRING(bytes.ptr()), payload.data, payload.size);
    return bytes;
  }

  static nb::object view_of(const Payload& payload) {
    if (!payload.lease) return copy_of(payload);
    const Lease& lease = Lease::of(payload.lease);
    const Py_ssize_t start = payload.data - lease.data;
    const nb::object whole = owned(PyMemoryView_FromObject(payload.lease.ptr()));
    return owned(PySequence_GetSlice(whole.ptr(), start, start + payload.size));
  }

  nb::object text() {
    static constexpr Py_UCS4 kLargestByWidth[] = {0x7F, 0xFF, 0xFFFF, 0, 0x10FFFF};
    const auto width = cursor_.take<std::uint8_t>();
    const Payload bytes = payload(kSmallestSharedText);
    nb::object text = owned(PyUnicode_New(bytes.size >> (width / 2), kLargestByWidth[width]));
    copy_bytes(static_cast<char*>(PyUnicode_DATA(text.ptr())), bytes.data, bytes.size);
    return text;
  }

  static nb::object interned(nb::object text) {
    PyObject* name = text.release().ptr();
    PyUnicode_InternInPlace(&name);
    return nb::steal(name);
  }

  nb::object array() {
    const ArrayHeader header(cursor_);
    const Payload bytes = payload(kSmallestSharedArray);
    if (bytes.lease) return header.view(bytes.data, bytes.lease);
    const nb::object copy = copy_of(bytes);
    return header.view(PyBytes_AS_STRING(copy.ptr()), copy);
  }

  nb::object tensor() {
    const nb::object form = item();
    const Payload bytes = payload(kSmallestSharedText);
    const nb::int_ address(reinterpret_cast<std::uintptr_t>(bytes.data));
    const nb::object view = bytes.lease ? view_of(bytes) : nb::none();
    return call(CodecHooks::get().load_tensor, form, address, view);
  }

  nb::object list(std::size_t index) {
    nb::object list = remembered(nb::list(), index);
    for (std::size_t left = length(); left > 0; --left)
      check(PyList_Append(list.ptr(), item().ptr()));
    return list;
  }

  nb::object tuple() {
    const std::size_t size = length();
    nb::object tuple = owned(PyTuple_New(size));
    for (std::size_t i = 0; i < size; ++i) PyTuple_SET_ITEM(tuple.ptr(), i, item().release().ptr());
    return tuple;
  }

  nb::object set(std::size_t index) {
    nb::object set = remembered(nb::set(), index);
    for (std::size_t left = length(); left > 0; --left) check(PySet_Add(set.ptr(), item().ptr()));
    return set;
  }

  nb::object filled(nb::object dict, std::size_t size) {
    for (; size > 0; --size) {
      const nb::object key = item();
      check(PyDict_SetItem(dict.ptr(), key.ptr(), item().ptr()));
    }
    return dict;
  }

  nb::handle listed_class() { return load_definition(message_.classes[length()]); }

  // Like pickle, this calls neither __init__ nor __setattr__.
  nb::object instance(std::size_t index) {
    auto* type = reinterpret_cast<PyTypeObject*>(listed_class().ptr());
    nb::object instance = remembered(owned(type->tp_new(type, nb::tuple().ptr(), nullptr)), index);
    for (std::size_t slots = length(); slots > 0; --slots) {
      const nb::object name = item();
      check(PyObject_GenericSetAttr(instance.ptr(), name.ptr(), item().ptr()));
    }
    if (const std::size_t size = length()) {
      filled(owned(PyObject_GenericGetDict(instance.ptr(), nullptr)), size);
    }
    return instance;
  }

  nb::object enum_member() {
    const nb::object members = listed_class().attr("_member_map_");
    return members[item()];
  }

  nb::object named_tuple() {
    auto* type = reinterpret_cast<PyTypeObject*>(listed_class().ptr());
    return owned(PyTuple_Type.tp_new(type, nb::make_tuple(tuple()).ptr(), nullptr));
  }

  nb::object pickled() {
    const nb::object data = item();
    const nb::object attachments = item();
    const nb::object buffers = item();
    return call(CodecHooks::get().load_value, data, attachments, buffers);
  }

  const Received& message_;
  Cursor cursor_;
  std::size_t next_buffer_ = 0;
  std::vector<nb::object> seen_;
};

}  // namespace

nb::object decode(const Received& message) {
  if (message.envelope.flags & kDropped) call(CodecHooks::get().refuse_dropped);
  return Decoder(message).item();
}

}  // namespace asyncdag
