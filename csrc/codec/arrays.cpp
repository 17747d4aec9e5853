#include "codec/arrays.h"

#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#include <numpy/arrayobject.h>

namespace asyncdag {

namespace {

PyArrayObject* as_array(nb::handle value) { return reinterpret_cast<PyArrayObject*>(value.ptr()); }
PyArray_Descr* as_dtype(nb::handle value) { return reinterpret_cast<PyArray_Descr*>(value.ptr()); }

// Importing NumPy takes longer than the rest of a compile, so it waits until a value needs it.
void import_numpy() { check(or_rest_at_exit(PyArray_ImportNumPyAPI)); }

bool may_be_numpy(nb::handle value) {
  if (!PyArray_API && std::string_view(Py_TYPE(value.ptr())->tp_name).starts_with("numpy.")) {
    import_numpy();
  }
  return PyArray_API;
}

nb::object dtype_of_scalar(nb::handle scalar) {
  return owned(reinterpret_cast<PyObject*>(PyArray_DescrFromScalar(scalar.ptr())));
}

nb::object array_over(const char* data, int type_number, int dimensions, const npy_intp* shape,
                      int flags) {
  return owned(PyArray_NewFromDescr(&PyArray_Type, PyArray_DescrFromType(type_number), dimensions,
                                    shape, nullptr, const_cast<char*>(data), flags, nullptr));
}

}  // namespace

bool is_plain_array(nb::handle value) {
  if (!may_be_numpy(value) || !PyArray_CheckExact(value.ptr())) return false;
  PyArrayObject* array = as_array(value);
  const PyArray_Descr* dtype = PyArray_DESCR(array);
  return PyArray_ISNUMBER(array) && PyArray_ISNOTSWAPPED(array) && !PyDataType_METADATA(dtype) &&
         !PyDataType_HASFIELDS(dtype);
}

bool is_plain_scalar(nb::handle value) {
  return may_be_numpy(value) && PyArray_IsScalar(value.ptr(), Generic) &&
         PyArray_CheckAnyScalarExact(value.ptr()) &&
         PyTypeNum_ISNUMBER(as_dtype(dtype_of_scalar(value))->type_num);
}

ArrayBytes put_array_header(nb::handle value, Stream& stream) {
  PyArrayObject* array = as_array(value);
  stream.put<std::uint8_t>(PyArray_TYPE(array));
  stream.put<std::uint8_t>(PyArray_NDIM(array));
  stream.put<std::uint8_t>(PyArray_ISFORTRAN(array));
  stream.put<bool>(!PyArray_ISONESEGMENT(array));
  for (int axis = 0; axis < PyArray_NDIM(array); ++axis) stream.put(PyArray_DIM(array, axis));
  return {PyArray_ISONESEGMENT(array) ? PyArray_BYTES(array) : nullptr,
          static_cast<std::size_t>(PyArray_NBYTES(array))};
}

void pack_array(nb::handle value, char* destination) {
  PyArrayObject* array = as_array(value);
  nb::object packed = array_over(destination, PyArray_TYPE(array), PyArray_NDIM(array),
                                 PyArray_DIMS(array), NPY_ARRAY_WRITEABLE);
  check(or_rest_at_exit([&] { return PyArray_CopyInto(as_array(packed), array); }));
}

ArrayHeader::ArrayHeader(Cursor& cursor)
    : type_number(cursor.take<std::uint8_t>()),
      dimensions(cursor.take<std::uint8_t>()),
      is_fortran(cursor.take<std::uint8_t>()),
      is_writable(cursor.take<bool>()),
      shape(cursor.skip(dimensions * sizeof(npy_intp))) {}

nb::object ArrayHeader::view(const char* data, nb::handle owner) const {
  import_numpy();
  npy_intp aligned_shape[UINT8_MAX];
  std::memcpy(aligned_shape, shape, dimensions * sizeof(npy_intp));
  nb::object array = array_over(
      data, type_number, dimensions, aligned_shape,
      (is_fortran ? NPY_ARRAY_F_CONTIGUOUS : 0) | (is_writable ? NPY_ARRAY_WRITEABLE : 0));
  check(PyArray_SetBaseObject(as_array(array), owner.inc_ref().ptr()));
  return array;
}

void put_scalar(nb::handle scalar, Stream& stream) {
  nb::object dtype = dtype_of_scalar(scalar);
  npy_clongdouble widest;
  PyArray_ScalarAsCtype(scalar.ptr(), &widest);
  stream.put<std::uint8_t>(as_dtype(dtype)->type_num);
  stream.append(reinterpret_cast<const char*>(&widest), PyDataType_ELSIZE(as_dtype(dtype)));
}

nb::object take_scalar(Cursor& cursor) {
  import_numpy();
  nb::object dtype =
      owned(reinterpret_cast<PyObject*>(PyArray_DescrFromType(cursor.take<std::uint8_t>())));
  npy_clongdouble widest;
  const std::size_t size = PyDataType_ELSIZE(as_dtype(dtype));
  std::memcpy(&widest, cursor.skip(size), size);
  return owned(PyArray_Scalar(&widest, as_dtype(dtype), nullptr));
}

}  // namespace asyncdag
