// The few things that every Python-facing file needs.
//
// GIL-1: all native state outside shared memory is guarded by the GIL. A stretch of code that
// neither calls Python, allocates a container object nor uses without_gil() is atomic, also
// against Ctrl-C, whose handler runs only between bytecodes.
#pragma once

#include <cxxabi.h>
#include <nanobind/nanobind.h>
#include <unistd.h>

#include <system_error>

namespace nb = nanobind;

namespace asyncdag {

// Takes a new reference from the C API, or throws the error that it set.
inline nb::object owned(PyObject* result) {
  if (!result) throw nb::python_error();
  return nb::steal(result);
}

inline void check(int status) {
  if (status < 0) throw nb::python_error();
}

inline void set_os_error(const std::system_error& error) {
  PyErr_SetObject(PyExc_OSError, nb::make_tuple(error.code().value(), error.what()).ptr());
}

// False only where neither hashing nor encoding it can.
inline bool key_may_run_python(nb::handle key) {
  return !PyUnicode_CheckExact(key.ptr()) && !PyLong_CheckExact(key.ptr());
}

// At exit, Python up to 3.13 ends a daemon thread that asks for the GIL by unwinding its stack.
// Our destructors would then touch objects without the GIL, so the thread stays here instead.
template <typename Action>
auto or_rest_at_exit(Action action) {
  try {
    return action();
  } catch (abi::__forced_unwind&) {
    for (;;) pause();
  }
}

// `action` must not throw.
template <typename Action>
void without_gil(Action action) {
  PyThreadState* state = PyEval_SaveThread();
  action();
  or_rest_at_exit([&] { PyEval_RestoreThread(state); });
}

// Returns a new reference, or null with an error set.
inline PyObject* vectorcall(nb::handle function, PyObject* const* arguments, std::size_t count,
                            PyObject* keyword_names = nullptr) {
  return or_rest_at_exit(
      [&] { return PyObject_Vectorcall(function.ptr(), arguments, count, keyword_names); });
}

template <typename... Arguments>
nb::object call(nb::handle function, const Arguments&... arguments) {
  PyObject* pointers[] = {nullptr, arguments.ptr()...};
  constexpr std::size_t kCount = sizeof...(Arguments) | PY_VECTORCALL_ARGUMENTS_OFFSET;
  return owned(vectorcall(function, pointers + 1, kCount));
}

}  // namespace asyncdag
