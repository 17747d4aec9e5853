// NumPy arrays and scalars of plain numbers. The only code that uses NumPy's C API.
#pragma once

#include "codec/message.h"

namespace asyncdag {

bool is_plain_array(nb::handle value);
bool is_plain_scalar(nb::handle value);

struct ArrayBytes {
  const char* data;  // Null if the array has gaps.
  std::size_t size;
};
ArrayBytes put_array_header(nb::handle array, Stream& stream);
void pack_array(nb::handle array, char* destination);

struct ArrayHeader {
  explicit ArrayHeader(Cursor& cursor);
  // An array over bytes that `owner` keeps alive.
  nb::object view(const char* data, nb::handle owner) const;

  std::uint8_t type_number, dimensions, is_fortran;
  // Ray delivers an array that had gaps as a writable copy, and any other read-only.
  bool is_writable;
  const char* shape;
};

void put_scalar(nb::handle scalar, Stream& stream);
nb::object take_scalar(Cursor& cursor);

}  // namespace asyncdag
