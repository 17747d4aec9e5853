// A spec is a struct that Python fills in, from a dict that has exactly its fields as keys.
#pragma once

#include <tuple>

#define SPEC_FIELDS(...)                                   \
  static constexpr const char* kFieldNames = #__VA_ARGS__; \
  auto fields() { return std::tie(__VA_ARGS__); }
