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
  switch (use_of(type).layout) {
    case Layout::kInstance:
      memo_.mark_built(index);
      return tag(Tag::kInstance), class_index(type) && attributes(value, type);
    case Layout::kEnum:
      return tag(Tag::kEnum), class_index(type) && part(nb::getattr(value, "_name_"));
    case Layout::kNamedTuple: return tag(Tag::kNamedTuple), class_index(type) && sequence(value);
    case Layout::kTensor: {
      const nb::object description =
          call(CodecHooks::get().describe_tensor, nb::handle(value), landing_);
      if (!description.is_none()) return tensor(value, description);
      break;
    }
    case Layout::kOpaque: break;
  }
  if (is_plain_scalar(value) && !custom_reducer(type)) {
    return tag(Tag::kScalar), put_scalar(value, stream_), true;
  }
  if (auto definition = known_global(value)) return global(std::move(definition));
  // Code never changes, so it can travel once.
  return PyCode_Check(value) ? global(define_global(value)) : reduced(value, index);
}

Encoder::ClassUse& Encoder::use_of(PyTypeObject* type) {
  if (auto found = classes_.find(type); found != classes_.end()) return found.value();
  std::shared_ptr<KnownClass> known = know_class(type);
  const Layout layout = custom_reducer(type) ? Layout::kOpaque : known->layout;
  return classes_[type] = ClassUse{std::move(known), layout, std::nullopt};
}

bool Encoder::class_index(PyTypeObject* type) {
  ClassUse& use = use_of(type);
  if (!use.index) {
    std::shared_ptr<Definition> definition = definition_of(*use.known);
    if (!definition) return false;
    use.index = draft_.definitions.size();
    draft_.definitions.push_back(std::move(definition));
  }
  return length(*use.index), true;
}

bool Encoder::global(std::shared_ptr<Definition> definition) {
  if (!definition) return false;
  tag(Tag::kDefined), length(draft_.definitions.size());
  draft_.definitions.push_back(std::move(definition));
  return true;
}

bool Encoder::attributes(PyObject* value, PyTypeObject* type) {
  const auto slot_names = nb::borrow<nb::tuple>(use_of(type).known->slot_names);
  std::vector<std::pair<nb::handle, nb::object>> slots;
  slots.reserve(slot_names.size());
  for (nb::handle name : slot_names) {
    if (nb::object slot = nb::getattr(value, name, nb::handle())) slots.emplace_back(name, slot);
  }
  length(slots.size());
  for (const auto& [name, slot] : slots) {
    if (!part(name, Tag::kName) || !part(slot)) return false;
  }
  if (type->tp_dictoffset == 0) return length(0), true;
  return mapping(owned(PyObject_GenericGetDict(value, nullptr)).ptr(), Tag::kName);
}

bool Encoder::tensor(PyObject* value, nb::handle description) {
  const auto size = nb::cast<std::size_t>(description[2]);
  const auto* data = reinterpret_cast<const char*>(nb::cast<std::uintptr_t>(description[1]));
  tag(Tag::kTensor);
  if (!part(nb::object(description[0]))) return false;
  return payload(size ? data : "", size, value, kSmallestSharedText, true), true;
}

// If a reducer fails, pickle is left to run it again and say why.
bool Encoder::reduced(PyObject* value, std::uint32_t index) {
  nb::object recipe;
  try {
    recipe = recipe_for(value);
    if (PyUnicode_Check(recipe.ptr())) return global(define_global(value));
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
