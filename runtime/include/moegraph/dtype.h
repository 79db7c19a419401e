#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace moegraph {

// The operations compute on a few of these; the capture manager stages any of them.
enum class DType : std::uint8_t {
  kBool,
  kUInt8,
  kInt8,
  kUInt16,
  kInt16,
  kUInt32,
  kInt32,
  kUInt64,
  kInt64,
  kFloat8E4M3,
  kFloat8E5M2,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  kComplex64,
  kComplex128,
};

// Bytes of one element.
int size_of(DType dtype);

// Names are spelled as in torch: "bfloat16", "float8_e4m3fn".
std::string_view name_of(DType dtype);
std::optional<DType> dtype_named(std::string_view name);

}  // namespace moegraph
