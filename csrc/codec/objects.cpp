// How objects are written: by their attributes where that says all, and otherwise by the recipe
// that their reducer gives, as https://docs.python.org/3/library/pickle.html describes it.
#include "codec/arrays.h"
#include "codec/encoder.h"
#include "codec/hooks.h"

namespace asyncdag {

bool Encoder::object(PyObject* value, std::uint32_t index) {
  if (PyType_Check(value)) {
    return tag(Tag::kDefined), class_index(reinterpret_cast<PyTypeObject*>(value));
  }
  PyTypeObject* type = Py_TYPE(value);
  static const nb::handle captured_type = nb::type<Captured>();
  if (nb::handle(type).is(captured_type)) return captured(*nb::inst_ptr<Captured>(value));
  switch (use_of(type).known.layout) {
    case Layout::kInstance:
      memo_.mark_built(index);
      return tag(Tag::kInstance), class_index(type) && slots(value, type) && attributes(value);
    case Layout::kEnum:
      return tag(Tag::kEnum), class_index(type) && part(nb::getattr(value, "_name_"));
    case Layout::kNamedTuple: return tag(Tag::kNamedTuple), class_index(type) && sequence(value);
    case Layout::kTensor: {
      const nb::object description =
          call(CodecHooks::get().describe_tensor, nb::handle(value), target_device_);
      if (!description.is_none()) return memo_.mark_built(index), tensor(value, description);
      break;
    }
    case Layout::kOpaque: break;
  }
  if (is_plain_scalar(value) && !custom_reducer(type)) {
    return tag(Tag::kScalar), put_scalar(value, stream_), true;
  }
  if (auto known = known_global(value)) return global(std::move(known));
  // Code never changes, so it can travel once.
  return PyCode_Check(value) ? global(define(value)) : reduced(value, index);
}

Encoder::ClassUse& Encoder::use_of(PyTypeObject* type) {
  if (auto found = classes_.find(type); found != classes_.end()) return found.value();
  KnownClass known = know_class(type);
  if (custom_reducer(type)) known.layout = Layout::kOpaque;
  return classes_[type] = ClassUse{std::move(known)};
}

bool Encoder::class_index(PyTypeObject* type) {
  if (const ClassUse& use = use_of(type); use.is_listed) return length(use.index), true;
  return list_class(type) && (length(use_of(type).index), true);
}

// A class comes after the classes that it refers to, so that they are whole when it is loaded.
bool Encoder::list_class(PyTypeObject* type) {
  if (std::exchange(use_of(type).is_listed, true)) return true;
  const std::shared_ptr<const Global> global = define(nb::handle(type));
  if (!global) return false;
  for (nb::handle other : global->classes) {
    if (!list_class(reinterpret_cast<PyTypeObject*>(other.ptr()))) return false;
  }
  if (global->is_by_value) classes_by_value_.push_back(global);
  use_of(type).index = encoded_.definitions.size();
  encoded_.definitions.push_back(global->definition);
  return true;
}

bool Encoder::global(std::shared_ptr<const Global> global) {
  if (!global) return false;
  tag(Tag::kDefined), length(encoded_.definitions.size());
  encoded_.definitions.push_back(global->definition);
  return true;
}

// An object that the value and a class both refer to, or two classes, would arrive as two.
bool Encoder::is_apart_from_classes() {
  if (classes_by_value_.empty()) return true;
  if (reducing_ && nb::cast<bool>(call(reducing_.attr("sets_globals")))) return false;
  for (const auto& each : classes_by_value_) {
    for (nb::handle object : each->mutables) {
      if (memo_.meet(object.ptr())) return false;
    }
  }
  for (const auto& each : classes_by_value_) {
    for (nb::handle constant : each->constants) {
      if (memo_.has_met(constant.ptr())) return false;
    }
  }
  return true;
}

bool Encoder::slots(PyObject* value, PyTypeObject* type) {
  const auto slot_names = nb::borrow<nb::tuple>(use_of(type).known.slot_names);
  std::vector<std::pair<nb::handle, nb::object>> slots;
  slots.reserve(slot_names.size());
  for (nb::handle name : slot_names) {
    if (nb::object slot = nb::getattr(value, name, nb::handle())) slots.emplace_back(name, slot);
  }
  length(slots.size());
  for (const auto& [name, slot] : slots) {
    if (!part(name, Tag::kName) || !part(slot)) return false;
  }
  return true;
}

bool Encoder::attributes(PyObject* value) {
  if (Py_TYPE(value)->tp_dictoffset == 0) return length(0), true;
  const nb::object dict = owned(PyObject_GenericGetDict(value, nullptr));
  // Whatever else has this dict leads to the same values.
  if (Py_REFCNT(dict.ptr()) > 2) memo_.make_exhaustive();
  return mapping(dict.ptr(), Tag::kName);
}

// `description` is an Encoding (ray_asyncdag/codec/tensors.py).
bool Encoder::tensor(PyObject* value, nb::handle description) {
  const auto size = nb::cast<std::size_t>(description[2]);
  const auto* data = reinterpret_cast<const char*>(nb::cast<std::uintptr_t>(description[1]));
  tag(Tag::kTensor);
  if (!part(nb::object(description[0]))) return false;
  payload(size ? data : "", size, nb::object(description[3]));
  return attributes(value);
}

bool Encoder::captured(const Captured& value) {
  // The edge decides where tensors land, and that was not known when it was captured.
  const Captured landed =
      target_device_.is_none() ? Captured() : capture(decode(value), target_device_);
  const Captured& sent = target_device_.is_none() ? value : landed;
  tag(Tag::kCaptured), length(encoded_.definitions.size());
  stream_.append(sent.small_body.data(), sent.small_body.size());
  for (const auto& [bytes, offset] : sent.buffers) {
    const auto size = static_cast<std::size_t>(PyBytes_GET_SIZE(bytes.ptr()));
    encoded_.buffers.push_back({PyBytes_AS_STRING(bytes.ptr()), size, bytes, false});
  }
  std::ranges::copy(sent.definitions, std::back_inserter(encoded_.definitions));
  return keep_refs(sent.refs), true;
}

// If a reducer fails, pickle is left to run it again and say why.
bool Encoder::reduced(PyObject* value, std::uint32_t index) {
  nb::object recipe;
  try {
    recipe = recipe_for(value);
    if (PyUnicode_Check(recipe.ptr())) return global(define(value));
  } catch (nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    return false;
  }
  if (!PyTuple_Check(recipe.ptr()) || Py_SIZE(recipe.ptr()) < 2) return false;
  const nb::object make = recipe[0], arguments = recipe[1];
  if (!PyCallable_Check(make.ptr()) || !PyTuple_Check(arguments.ptr())) return false;
  tag(Tag::kReduced);
  if (!part(make) || !sequence(arguments.ptr())) return false;
  memo_.mark_built(index);

  // State, list items, dict items and the setter of the state, up to the last that is given.
  Py_ssize_t end = Py_SIZE(recipe.ptr());
  while (end > 2 && PyTuple_GET_ITEM(recipe.ptr(), end - 1) == Py_None) --end;
  length(end - 2);
  for (Py_ssize_t i = 2; i < end; ++i) {
    PyObject* given = PyTuple_GET_ITEM(recipe.ptr(), i);
    const bool is_iterator = (i == 3 || i == 4) && given != Py_None;
    // Keeping what the reducer has just made would only bring on the garbage collector.
    const bool is_fresh =
        PyDict_CheckExact(given) && Py_REFCNT(given) == 1 && Py_REFCNT(recipe.ptr()) == 1;
    const bool is_written = is_iterator ? unremembered(owned(PySequence_List(given)).ptr())
                            : is_fresh  ? unremembered(given)
                                        : part(given);
    if (!is_written) return false;
  }
  return end <= 6;
}

nb::object Encoder::recipe_for(PyObject* value) {
  static const nb::handle reduce_ex = PyUnicode_InternFromString("__reduce_ex__");
  const nb::handle object = value;
  if (!reducing_) {
    memo_.make_exhaustive();
    reducing_ = call(CodecHooks::get().begin_reducing);
  }
  if (PyFunction_Check(value)) return call(reducing_.attr("reduce_function"), object);
  if (const nb::object reducer = custom_reducer(Py_TYPE(value))) return call(reducer, object);
  return call(nb::getattr(object, reduce_ex), nb::int_(5));
}

}  // namespace asyncdag
