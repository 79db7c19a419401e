#include "moegraph/dtype.h"

#include <array>
#include <cstddef>

namespace moegraph {
namespace {

struct Entry {
  std::string_view name;
  int size;
};

// In the order of the enumerators.
constexpr auto kEntries = std::to_array<Entry>({
    {"bool", 1},
    {"uint8", 1},
    {"int8", 1},
    {"uint16", 2},
    {"int16", 2},
    {"uint32", 4},
    {"int32", 4},
    {"uint64", 8},
    {"int64", 8},
    {"float8_e4m3fn", 1},
    {"float8_e5m2", 1},
    {"float16", 2},
    {"bfloat16", 2},
    {"float32", 4},
    {"float64", 8},
    {"complex64", 8},
    {"complex128", 16},
});
static_assert(kEntries.size() == static_cast<std::size_t>(DType::kComplex128) + 1);

}  // namespace

int size_of(DType dtype) { return kEntries.at(static_cast<std::size_t>(dtype)).size; }

std::string_view name_of(DType dtype) { return kEntries.at(static_cast<std::size_t>(dtype)).name; }

std::optional<DType> dtype_named(std::string_view name) {
  for (std::size_t i = 0; i < kEntries.size(); ++i) {
    if (kEntries[i].name == name) return static_cast<DType>(i);
  }
  return std::nullopt;
}

}  // namespace moegraph
