// How plain data is written: numbers, text, buffers, arrays and the built-in containers.
#include "codec/encoder.h"

#include "codec/arrays.h"
#include "codec/hooks.h"

namespace asyncdag {

void Encoded::Buffer::copy_to(char* destination, nb::handle lease) const {
  if (data) {
    copy_bytes(destination, data, size);
  } else if (is_plain_array(owner)) {
    pack_array(owner, destination);
  } else {
    const nb::int_ address(reinterpret_cast<std::uintptr_t>(destination));
    call(CodecHooks::get().gather_tensor, owner, address, lease);
  }
}

void Encoded::Buffer::snapshot() {
  nb::object copy = owned(PyBytes_FromStringAndSize(nullptr, size));
  copy_to(PyBytes_AS_STRING(copy.ptr()), nb::none());
  data = PyBytes_AS_STRING(copy.ptr());
  owner = std::move(copy);
  is_leased = false;
}

void encode(nb::handle value, Memory* memory, nb::handle target_device, Encoded& encoded) {
  if (Encoder(memory, target_device, encoded).whole(value)) return;
  encoded = {};
  Encoder(memory, target_device, encoded).pickled(value);
}

Captured capture(nb::handle value, nb::handle target_device) {
  Encoded encoded;
  encode(value, nullptr, target_device, encoded);
  Captured captured;
  for (Encoded::Buffer& buffer : encoded.buffers) {
    buffer.snapshot();
    captured.buffers.push_back({buffer.owner, 0});
  }
  captured.small_body.assign(encoded.stream.data(), encoded.stream.size());
  captured.definitions = std::move(encoded.definitions);
  captured.refs = std::move(encoded.refs);
  return captured;
}

bool Encoder::whole(nb::handle value) {
  const auto finish_reducing = [&] {
    if (reducing_) keep_refs(call(reducing_.attr("finish")));
  };
  bool is_written;
  try {
    is_written = part(value) && is_apart_from_classes();
  } catch (const std::exception&) {
    finish_reducing();
    throw;
  }
  finish_reducing();
  return is_written;
}

void Encoder::pickled(nb::handle value) {
  const nb::object parts = call(CodecHooks::get().dump_value, value);
  keep_refs(parts[3]);
  tag(Tag::kPickled);
  if (!whole(nb::make_tuple(parts[0], parts[1], parts[2]))) {
    throw std::runtime_error("another thread changed the value while it was being sent");
  }
}

void Encoder::keep_refs(nb::object refs) {
  if (!refs || nb::len(refs) == 0) return;
  if (!encoded_.refs) encoded_.refs = nb::list();
  nb::borrow<nb::list>(encoded_.refs).extend(refs);
  encoded_.flags |= kHasRefs;
}

[[gnu::always_inline]] inline bool Encoder::item(PyObject* value, Tag text_tag) {
  PyTypeObject* type = Py_TYPE(value);
  if (type == &PyLong_Type) return integer(value), true;
  if (type == &PyFloat_Type) return stream_.put(Tag::kFloat, PyFloat_AS_DOUBLE(value)), true;
  if (type == &PyUnicode_Type && Py_REFCNT(value) == 1) {
    if (!PyUnicode_IS_COMPACT_ASCII(value) || PyUnicode_GET_LENGTH(value) >= UINT8_MAX) {
      return text(value, text_tag), true;
    }
    const std::uint8_t size = PyUnicode_GET_LENGTH(value);
    stream_.put(text_tag, kAscii, size);
    return stream_.append(static_cast<const char*>(PyUnicode_DATA(value)), size), true;
  }
  if (value == Py_None) return tag(Tag::kNone);
  if (type == &PyBool_Type) return tag(value == Py_True ? Tag::kTrue : Tag::kFalse);
  return remembered(value, text_tag);
}

bool Encoder::part(nb::handle value, Tag text_tag) { return item(value.ptr(), text_tag); }

bool Encoder::remembered(PyObject* value, Tag text_tag) {
  // An outermost object with no parts cannot turn up again.
  if (depth_ == 0 &&
      (PyUnicode_CheckExact(value) || PyBytes_CheckExact(value) || is_array(value))) {
    return contents(value, text_tag, 0);
  }
  // Only its items can matter.
  if (PyTuple_CheckExact(value) && Py_REFCNT(value) == 1) return unremembered(value);
  const std::uint32_t index = memo_.size();
  if (const std::optional<std::uint32_t> earlier = memo_.meet(value)) {
    return stream_.put(Tag::kSeenBefore, *earlier), memo_.is_built(*earlier);
  }
  const std::size_t start = stream_.size();
  if (++depth_ > kDeepest || !contents(value, text_tag, index)) return false;
  --depth_;
  stream_.data()[start] |= kRemember;
  memo_.mark_built(index);
  return true;
}

// For a list, tuple or dict.
bool Encoder::unremembered(PyObject* container) {
  const nb::object held = nb::borrow(container);
  const bool is_dict = PyDict_CheckExact(container);
  tag(is_dict ? Tag::kDict : PyList_CheckExact(container) ? Tag::kList : Tag::kTuple);
  if (++depth_ > kDeepest) return false;
  return (is_dict ? mapping(container, Tag::kStr) : sequence(container)) && (--depth_, true);
}

bool Encoder::contents(PyObject* value, Tag text_tag, std::uint32_t index) {
  PyTypeObject* type = Py_TYPE(value);
  const auto begin = [&](Tag container) { memo_.mark_built(index), tag(container); };
  if (type == &PyUnicode_Type) return text(value, text_tag), true;
  if (type == &PyList_Type) return begin(Tag::kList), sequence(value);
  if (type == &PyDict_Type) return begin(Tag::kDict), mapping(value, Tag::kStr);
  if (type == &PyTuple_Type) return tag(Tag::kTuple), sequence(value);
  if (type == &PySet_Type) return begin(Tag::kSet), sequence(owned(PySequence_List(value)).ptr());
  if (type == &PyBytes_Type) {
    tag(Tag::kBytes);
    payload(PyBytes_AS_STRING(value), PyBytes_GET_SIZE(value), value);
    return true;
  }
  if (type == &PyByteArray_Type) return raw_buffer(value, Tag::kByteArray);
  if (type == &PyPickleBuffer_Type) return raw_buffer(value, Tag::kBuffer);
  if (!is_array(value)) return object(value, index);
  tag(Tag::kArray);
  const ArrayBytes bytes = put_array_header(value, stream_);
  return payload(bytes.data, bytes.size, value), true;
}

bool Encoder::is_array(PyObject* value) const {
  return is_plain_array(value) && !custom_reducer(Py_TYPE(value));
}

// One byte if it is small.
void Encoder::length(std::uint64_t size) {
  if (size < UINT8_MAX) return stream_.put<std::uint8_t>(size);
  stream_.put(std::uint8_t{UINT8_MAX}, size);
}

[[gnu::always_inline]] inline void Encoder::integer(PyObject* value) {
  const auto* digits = reinterpret_cast<PyLongObject*>(value);
  // A compact number has one digit, of at most 30 bits.
  if (PyUnstable_Long_IsCompact(digits)) [[likely]]
    return stream_.put(Tag::kSmallInt, std::int32_t(PyUnstable_Long_CompactValue(digits)));
  int overflow;
  const std::int64_t number = PyLong_AsLongLongAndOverflow(value, &overflow);
  if (overflow) [[unlikely]] {
    tag(Tag::kHugeInt), text(owned(PyNumber_ToBase(value, 16)).ptr(), Tag::kStr);
  } else if (number == static_cast<std::int32_t>(number)) {
    stream_.put(Tag::kSmallInt, static_cast<std::int32_t>(number));
  } else {
    stream_.put(Tag::kInt, number);
  }
}

void Encoder::payload(const char* data, std::size_t size, nb::handle owner) {
  length(size);
  if (size < kSmallestShared && data) return stream_.append(data, size);
  Lease* view = data && memory_ ? memory_->view_under(data, size) : nullptr;
  Encoded::Buffer buffer{data, size, nb::borrow(view ? &view->ob_base : owner.ptr()),
                         view != nullptr};
  if (size >= kSmallestShared) {
    encoded_.buffers.push_back(std::move(buffer));
  } else {
    buffer.copy_to(stream_.extend(size), nb::none());
  }
}

void Encoder::text(PyObject* value, Tag text_tag) {
  const std::size_t characters = PyUnicode_GetLength(value);
  const std::size_t width = PyUnicode_KIND(value);
  stream_.put(text_tag, static_cast<std::uint8_t>(PyUnicode_IS_ASCII(value) ? kAscii : width));
  payload(static_cast<const char*>(PyUnicode_DATA(value)), characters * width, value);
}

bool Encoder::raw_buffer(nb::handle exporter, Tag buffer_tag) {
  const nb::object view = owned(PyMemoryView_FromObject(exporter.ptr()));
  const Py_buffer* buffer = PyMemoryView_GET_BUFFER(view.ptr());
  if (!PyBuffer_IsContiguous(buffer, 'A')) return false;
  tag(buffer_tag);
  payload(buffer->len ? static_cast<const char*>(buffer->buf) : "", buffer->len, view);
  return true;
}

// Hooks run Python, so another thread may resize a container that is being written.
bool Encoder::sequence(PyObject* value) {
  const Py_ssize_t size = Py_SIZE(value);
  length(size);
  for (Py_ssize_t i = 0; i < size; ++i) {
    if (Py_SIZE(value) != size || !item(PySequence_Fast_GET_ITEM(value, i))) return false;
  }
  return true;
}

bool Encoder::mapping(PyObject* dict, Tag key_tag) {
  Py_ssize_t left = PyDict_GET_SIZE(dict), position = 0;
  length(left);
  for (PyObject *key, *value; PyDict_Next(dict, &position, &key, &value); --left) {
    const nb::object held = key_may_run_python(key) ? nb::borrow(value) : nb::object();
    if (!item(key, key_tag) || !item(value)) return false;
  }
  return left == 0;
}

}  // namespace asyncdag
