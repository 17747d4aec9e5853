// Reads what an Encoder writes. The writer is a process of the same graph, so it is trusted.
#include "codec/arrays.h"
#include "codec/hooks.h"
#include "codec/message.h"

namespace asyncdag {

namespace {

// Whatever is being decoded is alive, yet the garbage collector would search it again and again,
// which takes longer than decoding. No other thread may see that it is off.
class CollectorPause {
 public:
  explicit CollectorPause(bool is_worth_it) : is_paused_(is_worth_it && PyGC_Disable()) {}
  CollectorPause(const CollectorPause&) = delete;
  ~CollectorPause() { end(); }

  // Call before running Python or releasing the GIL.
  void end() {
    if (std::exchange(is_paused_, false)) PyGC_Enable();
  }

 private:
  bool is_paused_;
};

// Long lists of small numbers, such as token ids, have the same ones again and again. Sharing their
// objects saves making and freeing each. This keeps at most 10 MiB.
class SharedNumbers {
 public:
  static constexpr std::uint32_t kCount = 1 << 18;
  static constexpr std::size_t kShortestList = 128;

  static PyObject* get(std::uint32_t number) {
    PyObject*& shared = objects_[number];
    if (!shared) shared = owned(PyLong_FromLong(number)).release().ptr();
    return Py_NewRef(shared);
  }

 private:
  static inline PyObject* objects_[kCount];
};

class Decoder {
 public:
  Decoder(const Received& message, bool is_last_use)
      : message_(message),
        is_last_use_(is_last_use),
        globals_(message.definitions.empty() ? std::vector<nb::object>()
                                             : load_definitions(message.definitions)),
        cursor_(message.body().data()),
        pause_(message.envelope.flags & kSpilled) {}

  [[gnu::always_inline]] nb::object item() {
    const auto tag = cursor_.take<Tag>();
    if (tag == Tag::kSmallInt) return owned(PyLong_FromLong(cursor_.take<std::int32_t>()));
    if (tag == Tag::kFloat) return owned(PyFloat_FromDouble(cursor_.take<double>()));
    if (tag == Tag::kStr) return text();
    if (tag == Tag::kSeenBefore) return seen_[cursor_.take<std::uint32_t>()];
    return rarer_item(static_cast<std::uint8_t>(tag));
  }

 private:
  static constexpr std::size_t kNotRemembered = SIZE_MAX;

  struct Payload {
    const char* start;  // Null if the bytes lie in the lease.
    std::size_t size;
    Lease* lease;
    std::size_t offset;

    const char* data() const { return lease ? lease->data() + offset : start; }
  };
  // Bytes that are the value's own, and the object that keeps them alive.
  struct Held {
    nb::object owner;
    const char* data;
    Py_ssize_t offset;
  };

  nb::object rarer_item(std::uint8_t byte) {
    if (!(byte & kRemember)) return value_of(static_cast<Tag>(byte), kNotRemembered);
    const std::size_t index = seen_.size();
    if (seen_.empty()) seen_.reserve(32);
    seen_.emplace_back();
    return remembered(value_of(static_cast<Tag>(byte & ~kRemember), index), index);
  }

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
      case Tag::kInt: return owned(PyLong_FromLongLong(cursor_.take<std::int64_t>()));
      case Tag::kHugeInt: return owned(PyLong_FromUnicodeObject(item().ptr(), 16));
      case Tag::kScalar: return take_scalar(cursor_);
      case Tag::kBytes: return bytes();
      case Tag::kByteArray: return byte_array();
      case Tag::kStr: return text();
      case Tag::kName: return interned(text());
      case Tag::kArray: return array();
      case Tag::kTensor: return tensor(index);
      case Tag::kBuffer: return buffer();
      case Tag::kList: return list(index);
      case Tag::kTuple: return tuple();
      case Tag::kDict: return filled(remembered(nb::dict(), index), length());
      case Tag::kSet: return set(index);
      case Tag::kDefined: return nb::borrow(defined());
      case Tag::kInstance: return instance(index);
      case Tag::kEnum: return enum_member();
      case Tag::kNamedTuple: return named_tuple();
      case Tag::kReduced: return reduced(index);
      case Tag::kPickled: return pause_.end(), apply(CodecHooks::get().load_value, item());
      case Tag::kCaptured: return captured();
      default: break;
    }
    throw std::runtime_error("a message is corrupt: something wrote into the graph's memory");
  }

  std::size_t length() {
    const auto small = cursor_.take<std::uint8_t>();
    return small < UINT8_MAX ? small : cursor_.take<std::uint64_t>();
  }

  Payload payload() {
    const std::size_t size = length();
    if (size < kSmallestShared) return {cursor_.skip(size), size, nullptr, 0};
    if (size >= kLongCopy) pause_.end();
    const auto& [owner, offset] = message_.buffers[next_buffer_++];
    if (PyBytes_CheckExact(owner.ptr())) return {PyBytes_AS_STRING(owner.ptr()), size, nullptr, 0};
    return {nullptr, size, &Lease::of(owner), offset};
  }

  nb::object bytes() {
    const Payload bytes = payload();
    if (bytes.size < kSmallestShared) return nb::bytes(bytes.data(), bytes.size);
    nb::object copy = owned(PyBytes_FromStringAndSize(nullptr, bytes.size));
    copy_bytes(PyBytes_AS_STRING(copy.ptr()), bytes.data(), bytes.size);
    return copy;
  }

  nb::object byte_array() {
    const Payload bytes = payload();
    nb::object array = owned(PyByteArray_FromStringAndSize(nullptr, bytes.size));
    copy_bytes(PyByteArray_AS_STRING(array.ptr()), bytes.data(), bytes.size);
    return array;
  }

  bool is_alone_with(const Payload& bytes) const {
    return is_last_use_ && bytes.lease && bytes.lease->memory->is_sole_holder(*bytes.lease);
  }

  // In a view if possible, and otherwise in an aligned copy.
  Held hold(const Payload& bytes, bool is_writable) const {
    if (Lease* lease = bytes.lease) {
      if (nb::object view = lease->memory->view(*lease, is_alone_with(bytes), is_writable)) {
        return {view, Lease::of(view).data() + bytes.offset, static_cast<Py_ssize_t>(bytes.offset)};
      }
    }
    const auto make = is_writable ? PyByteArray_FromStringAndSize : PyBytes_FromStringAndSize;
    nb::object copy = owned(make(nullptr, bytes.size + kAlignment));
    char* start = is_writable ? PyByteArray_AS_STRING(copy.ptr()) : PyBytes_AS_STRING(copy.ptr());
    const Py_ssize_t offset = -reinterpret_cast<std::uintptr_t>(start) % kAlignment;
    std::memset(start, 0, kAlignment), std::memset(start + bytes.size, 0, kAlignment);
    copy_bytes(start + offset, bytes.data(), bytes.size);
    return {std::move(copy), start + offset, offset};
  }

  nb::object buffer() {
    const Payload bytes = payload();
    const Held held = hold(bytes, /*is_writable=*/false);
    const nb::object whole = owned(PyMemoryView_FromObject(held.owner.ptr()));
    return owned(PySequence_GetSlice(whole.ptr(), held.offset, held.offset + bytes.size));
  }

  nb::object text() {
    static constexpr Py_UCS4 kLargestByWidth[] = {0x7F, 0xFF, 0xFFFF, 0, 0x10FFFF};
    const auto width = cursor_.take<std::uint8_t>();
    const Payload bytes = payload();
    nb::object text = owned(PyUnicode_New(bytes.size >> (width / 2), kLargestByWidth[width]));
    copy_bytes(static_cast<char*>(PyUnicode_DATA(text.ptr())), bytes.data(), bytes.size);
    return text;
  }

  static nb::object interned(nb::object text) {
    PyObject* name = text.release().ptr();
    PyUnicode_InternInPlace(&name);
    return nb::steal(name);
  }

  nb::object array() {
    const ArrayHeader header(cursor_);
    const Held held = hold(payload(), header.is_writable);
    return header.view(held.data, held.owner);
  }

  nb::object tensor(std::size_t index) {
    pause_.end();
    const nb::object form = item();
    const Payload bytes = payload();
    const nb::bool_ is_alone(is_alone_with(bytes));
    const nb::int_ address(reinterpret_cast<std::uintptr_t>(bytes.data()));
    const nb::handle lease = bytes.lease ? &bytes.lease->ob_base : Py_None;
    return with_attributes(
        remembered(call(CodecHooks::get().load_tensor, form, address, lease, is_alone), index));
  }

  nb::object with_attributes(nb::object object) {
    if (const std::size_t size = length()) {
      filled(owned(PyObject_GenericGetDict(object.ptr(), nullptr)), size);
    }
    return object;
  }

  nb::object list(std::size_t index) {
    const std::size_t size = length();
    nb::object list = remembered(owned(PyList_New(size)), index);
    // Python that runs meanwhile may look at the list, or even change it.
    auto* items = reinterpret_cast<PyListObject*>(list.ptr());
    Py_SET_SIZE(items, 0);
    if (size >= SharedNumbers::kShortestList) fill_with_shared_numbers(items, size);
    for (std::size_t left = size - Py_SIZE(items); left > 0; --left) {
      nb::object next = item();
      if (const Py_ssize_t end = Py_SIZE(items); end < items->allocated) [[likely]] {
        items->ob_item[end] = next.release().ptr();
        Py_SET_SIZE(items, end + 1);
      } else {
        check(PyList_Append(list.ptr(), next.ptr()));
      }
    }
    return list;
  }

  // Stops before the first item that is no such number.
  void fill_with_shared_numbers(PyListObject* list, Py_ssize_t size) {
    for (Py_ssize_t end = 0; end < size; ++end) {
      Cursor ahead = cursor_;
      if (ahead.take<Tag>() != Tag::kSmallInt) return;
      const auto number = ahead.take<std::uint32_t>();
      if (number >= SharedNumbers::kCount) return;
      list->ob_item[end] = SharedNumbers::get(number);
      Py_SET_SIZE(list, end + 1);
      cursor_ = ahead;
    }
  }

  nb::object tuple() {
    const std::size_t size = length();
    nb::object tuple = owned(PyTuple_New(size));
    for (std::size_t i = 0; i < size; ++i) PyTuple_SET_ITEM(tuple.ptr(), i, item().release().ptr());
    return tuple;
  }

  nb::object key() {
    nb::object key = item();
    if (key_may_run_python(key)) pause_.end();
    return key;
  }

  nb::object set(std::size_t index) {
    nb::object set = remembered(nb::set(), index);
    for (std::size_t left = length(); left > 0; --left) check(PySet_Add(set.ptr(), key().ptr()));
    return set;
  }

  nb::object filled(nb::object dict, std::size_t size) {
    for (; size > 0; --size) {
      const nb::object name = key();
      check(PyDict_SetItem(dict.ptr(), name.ptr(), item().ptr()));
    }
    return dict;
  }

  nb::handle defined() { return globals_[first_global_ + length()]; }

  // Like pickle, this calls neither __init__ nor __setattr__.
  nb::object instance(std::size_t index) {
    auto* type = reinterpret_cast<PyTypeObject*>(defined().ptr());
    nb::object instance = remembered(owned(type->tp_new(type, nb::tuple().ptr(), nullptr)), index);
    const auto set_slots = [&] {
      for (std::size_t left = length(); left > 0; --left) {
        const nb::object name = item();
        check(PyObject_GenericSetAttr(instance.ptr(), name.ptr(), item().ptr()));
      }
    };
    set_slots();
    // The copy of a class that travels by value has a __dict__ where the original has slots.
    if (type->tp_dictoffset == 0) return set_slots(), instance;
    return with_attributes(std::move(instance));
  }

  nb::object enum_member() {
    const nb::object members = defined().attr("_member_map_");
    return members[item()];
  }

  nb::object named_tuple() {
    auto* type = reinterpret_cast<PyTypeObject*>(defined().ptr());
    return owned(PyTuple_Type.tp_new(type, nb::make_tuple(tuple()).ptr(), nullptr));
  }

  nb::object reduced(std::size_t index) {
    pause_.end();
    const nb::object make = item();
    nb::object made = remembered(apply(make, tuple()), index);
    if (const std::size_t count = length()) {
      nb::list arguments;
      arguments.append(made);
      for (std::size_t i = 0; i < count; ++i) arguments.append(item());
      apply(CodecHooks::get().fill_reduced, arguments);
    }
    return made;
  }

  // It was encoded alone, so it numbers its objects and globals from zero.
  nb::object captured() {
    const std::size_t outer_first = std::exchange(first_global_, first_global_ + length());
    std::vector<nb::object> outer_seen = std::exchange(seen_, {});
    nb::object value = item();
    first_global_ = outer_first;
    seen_.swap(outer_seen);
    return value;
  }

  static nb::object apply(nb::handle function, nb::handle list_or_tuple) {
    PyObject* arguments = list_or_tuple.ptr();
    return owned(vectorcall(function, PySequence_Fast_ITEMS(arguments), Py_SIZE(arguments)));
  }

  const Received& message_;
  const bool is_last_use_;
  const std::vector<nb::object> globals_;
  Cursor cursor_;
  CollectorPause pause_;
  std::size_t next_buffer_ = 0, first_global_ = 0;
  std::vector<nb::object> seen_;
};

}  // namespace

nb::object decode(const Received& message, bool is_last_use) {
  if (message.envelope.flags & kDropped) call(CodecHooks::get().refuse_dropped);
  return Decoder(message, is_last_use).item();
}

}  // namespace asyncdag
