// Writes plain data, arrays, tensors and simple instances directly, many times faster than pickle.
// A value with anything else in it is pickled whole, so objects that it shares stay shared.
#include <tsl/robin_map.h>

#include <optional>

#include "codec/arrays.h"
#include "codec/hooks.h"
#include "codec/message.h"

namespace asyncdag {

void Draft::Buffer::copy_to(char* destination, nb::handle lease) const {
  if (data) {
    copy_bytes(destination, data, size);
  } else if (is_plain_array(owner)) {
    pack_array(owner, destination);
  } else {
    const nb::int_ address(reinterpret_cast<std::uintptr_t>(destination));
    call(CodecHooks::get().gather_tensor, owner, address, lease);
  }
}

namespace {

// Methods that return bool give false for a value that needs pickle.
class Encoder {
 public:
  Encoder(Memory& memory, nb::handle landing, Draft& draft)
      : memory_(memory), landing_(landing), draft_(draft), stream_(draft.stream) {}

  bool item(PyObject* value, Tag text_tag = Tag::kStr) {
    PyTypeObject* type = Py_TYPE(value);
    if (type == &PyLong_Type) return integer(value);
    if (value == Py_None) return tag(Tag::kNone);
    if (type == &PyBool_Type) return tag(value == Py_True ? Tag::kTrue : Tag::kFalse);
    if (type == &PyFloat_Type)
      return tag(Tag::kFloat), put(stream_, PyFloat_AS_DOUBLE(value)), true;
    if (depth_ == kDeepest) return false;

    // An object with one reference cannot turn up again. Nor can an outermost one with no parts.
    const bool is_text = type == &PyUnicode_Type || type == &PyBytes_Type;
    const bool may_recur =
        Py_REFCNT(value) > 1 && (depth_ > 0 || !(is_text || is_plain_array(value)));
    const nb::object held = nb::borrow(value);
    const std::size_t start = stream_.size();
    if (may_recur) {
      if (const std::optional<Seen> seen = meet(held)) {
        return seen->is_usable && (tag(Tag::kSeenBefore), put(stream_, seen->index), true);
      }
    }
    ++depth_;
    if (!(type == &PyUnicode_Type ? text(value, text_tag) : object(value, type))) return false;
    --depth_;
    if (may_recur) {
      stream_[start] |= kRemember;
      if (PyTuple_Check(value)) memo_->seen[value].is_usable = true;
    }
    return true;
  }

  void pickled(nb::handle value) {
    const nb::object parts = call(CodecHooks::get().dump_value, value);
    const nb::object data = parts[0], attachments = parts[1], buffers = parts[2], refs = parts[3];
    if (nb::len(refs) > 0) {
      draft_.refs = refs;
      draft_.flags |= kHasRefs;
    }
    tag(Tag::kPickled);
    raw_buffer(data);
    if (!item(attachments.ptr()) || !item(buffers.ptr())) {
      throw std::runtime_error("another thread changed the value while it was being sent");
    }
  }

 private:
  static constexpr int kDeepest = 100;

  struct Seen {
    std::uint32_t index;
    bool is_usable;  // A tuple does not exist until its items do.
  };
  struct ClassUse {
    std::shared_ptr<KnownClass> known;
    Layout layout;
    std::optional<std::uint32_t> index;
  };
  struct AddressHash {
    std::size_t operator()(const void* address) const {
      return reinterpret_cast<std::uintptr_t>(address) * 0x9E3779B97F4A7C15 >> 32;
    }
  };
  struct Memo {
    tsl::robin_map<PyObject*, Seen, AddressHash> seen{32};
    std::vector<nb::object> held;
    tsl::robin_map<PyTypeObject*, ClassUse, AddressHash> classes;
  };

  Memo& memo() { return memo_ ? *memo_ : memo_.emplace(); }

  std::optional<Seen> meet(const nb::object& value) {
    const Seen fresh{static_cast<std::uint32_t>(memo().held.size()), !PyTuple_Check(value.ptr())};
    const auto [entry, is_new] = memo_->seen.try_emplace(value.ptr(), fresh);
    if (!is_new) return entry->second;
    memo_->held.push_back(value);
    return std::nullopt;
  }

  bool tag(Tag tag) { return stream_.push_back(static_cast<char>(tag)), true; }

  // One byte if it is small.
  void length(std::uint64_t size) {
    stream_.push_back(static_cast<char>(std::min<std::uint64_t>(size, UINT8_MAX)));
    if (size >= UINT8_MAX) put(stream_, size);
  }

  bool integer(PyObject* value) {
    int overflow;
    const std::int64_t number = PyLong_AsLongLongAndOverflow(value, &overflow);
    if (number == static_cast<std::int32_t>(number)) {
      tag(Tag::kSmallInt), put<std::int32_t>(stream_, number);
    } else {
      tag(Tag::kInt), put(stream_, number);
    }
    return !overflow;
  }

  void payload(const char* data, std::size_t size, nb::handle owner, std::size_t smallest_shared,
               bool wants_writing = false) {
    length(size);
    if (size < smallest_shared && data) {
      stream_.append(data, size);
      return;
    }
    Lease* lease = data ? memory_.lease_under(data, size) : nullptr;
    Draft::Buffer buffer{data, size, nb::borrow(lease ? &lease->ob_base : owner.ptr()),
                         lease != nullptr, wants_writing};
    if (size >= smallest_shared) {
      draft_.buffers.push_back(std::move(buffer));
    } else {
      stream_.append(size, '\0');
      buffer.copy_to(stream_.data() + stream_.size() - size, nb::none());
    }
  }

  bool text(PyObject* value, Tag text_tag) {
    const std::size_t characters = PyUnicode_GetLength(value);
    const std::size_t width = PyUnicode_KIND(value);
    tag(text_tag);
    stream_.push_back(static_cast<char>(PyUnicode_IS_ASCII(value) ? 0 : width));
    payload(static_cast<const char*>(PyUnicode_DATA(value)), characters * width, value,
            kSmallestSharedText);
    return true;
  }

  void raw_buffer(nb::handle exporter) {
    const nb::object view = owned(PyMemoryView_FromObject(exporter.ptr()));
    const Py_buffer* buffer = PyMemoryView_GET_BUFFER(view.ptr());
    tag(Tag::kBuffer);
    payload(buffer->len ? static_cast<const char*>(buffer->buf) : "", buffer->len, view,
            kSmallestSharedArray);
  }

  bool object(PyObject* value, PyTypeObject* type) {
    if (type == &PyBytes_Type) {
      tag(Tag::kBytes);
      payload(PyBytes_AS_STRING(value), PyBytes_GET_SIZE(value), value, kSmallestSharedText);
      return true;
    }
    if (type == &PyList_Type) return tag(Tag::kList), sequence(value);
    if (type == &PyTuple_Type) return tag(Tag::kTuple), sequence(value);
    if (type == &PyDict_Type) return tag(Tag::kDict), mapping(value, Tag::kStr);
    if (type == &PySet_Type) return tag(Tag::kSet), sequence(owned(PySequence_List(value)).ptr());
    if (type == &PyPickleBuffer_Type) return raw_buffer(value), true;
    if (is_plain_array(value) && !has_custom_reducer(type)) {
      tag(Tag::kArray);
      const ArrayBytes bytes = put_array_header(value, stream_);
      return payload(bytes.data, bytes.size, value, kSmallestSharedArray), true;
    }
    if (PyType_Check(value)) {
      return tag(Tag::kClass), class_index(reinterpret_cast<PyTypeObject*>(value));
    }
    switch (use_of(type).layout) {
      case Layout::kInstance:
        return tag(Tag::kInstance), class_index(type) && attributes(value, type);
      case Layout::kEnum:
        return tag(Tag::kEnum), class_index(type) && item(nb::getattr(value, "_name_").ptr());
      case Layout::kNamedTuple: return tag(Tag::kNamedTuple), class_index(type) && sequence(value);
      case Layout::kTensor: return tensor(value);
      case Layout::kOpaque: break;
    }
    if (!is_plain_scalar(value) || has_custom_reducer(type)) return false;
    return tag(Tag::kScalar), put_scalar(value, stream_), true;
  }

  // Hooks run Python, so another thread may resize a container that is being written.
  bool sequence(PyObject* value) {
    const Py_ssize_t size = Py_SIZE(value);
    length(size);
    for (Py_ssize_t i = 0; i < size; ++i) {
      if (Py_SIZE(value) != size || !item(PySequence_Fast_GET_ITEM(value, i))) return false;
    }
    return true;
  }

  bool mapping(PyObject* dict, Tag key_tag) {
    Py_ssize_t left = PyDict_GET_SIZE(dict), position = 0;
    length(left);
    for (PyObject *key, *value; PyDict_Next(dict, &position, &key, &value); --left) {
      const bool key_may_run_python = !PyUnicode_CheckExact(key) && !PyLong_CheckExact(key);
      const nb::object held = key_may_run_python ? nb::borrow(value) : nb::object();
      if (!item(key, key_tag) || !item(value)) return false;
    }
    return left == 0;
  }

  ClassUse& use_of(PyTypeObject* type) {
    if (auto found = memo().classes.find(type); found != memo_->classes.end()) return found.value();
    std::shared_ptr<KnownClass> known = know_class(type);
    const Layout layout = has_custom_reducer(type) ? Layout::kOpaque : known->layout;
    return memo_->classes[type] = ClassUse{std::move(known), layout, std::nullopt};
  }

  bool class_index(PyTypeObject* type) {
    ClassUse& use = use_of(type);
    if (!use.index) {
      std::shared_ptr<Definition> definition = definition_of(*use.known);
      if (!definition) return false;
      use.index = draft_.classes.size();
      draft_.classes.push_back(std::move(definition));
    }
    return length(*use.index), true;
  }

  bool attributes(PyObject* value, PyTypeObject* type) {
    const auto slot_names = nb::borrow<nb::tuple>(use_of(type).known->slot_names);
    length(slot_names.size());
    for (nb::handle name : slot_names) {
      const nb::object slot = nb::getattr(value, name, nb::handle());
      if (!slot || !item(name.ptr(), Tag::kName) || !item(slot.ptr())) return false;
    }
    if (type->tp_dictoffset == 0) return length(0), true;
    return mapping(owned(PyObject_GenericGetDict(value, nullptr)).ptr(), Tag::kName);
  }

  bool tensor(PyObject* value) {
    const nb::object parts = call(CodecHooks::get().describe_tensor, nb::handle(value), landing_);
    if (parts.is_none()) return false;
    const nb::object form = parts[0];
    const auto size = nb::cast<std::size_t>(parts[2]);
    const auto* data = reinterpret_cast<const char*>(nb::cast<std::uintptr_t>(parts[1]));
    tag(Tag::kTensor);
    if (!item(form.ptr())) return false;
    return payload(size ? data : "", size, value, kSmallestSharedText, true), true;
  }

  Memory& memory_;
  nb::handle landing_;
  Draft& draft_;
  std::string& stream_;
  std::optional<Memo> memo_;
  int depth_ = 0;
};

}  // namespace

void encode(nb::handle value, Memory& memory, nb::handle landing, Draft& draft) {
  if (Encoder(memory, landing, draft).item(value.ptr())) return;
  draft.stream.clear();
  draft.buffers.clear();
  draft.classes.clear();
  Encoder(memory, landing, draft).pickled(value);
}

}  // namespace asyncdag
