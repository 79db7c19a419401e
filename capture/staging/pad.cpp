#include "staging/pad.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <optional>

#include "errors.h"

namespace moegraph::detail {
namespace {

using Bits = std::optional<std::uint64_t>;

struct FloatFormat {
  int exponent_bits;
  int mantissa_bits;
  bool has_infinity = true;
};

double as_double(const PadValue& value) {
  return std::visit([](auto number) { return static_cast<double>(number); }, value);
}

// Rounds to nearest, ties to even.
Bits encode_float(double value, FloatFormat format) {
  const int mantissa = format.mantissa_bits;
  const std::uint64_t sign_bit = std::uint64_t{1} << (format.exponent_bits + mantissa);
  const std::uint64_t nan = sign_bit - 1;
  const std::uint64_t infinity = nan >> mantissa << mantissa;
  const std::uint64_t sign = std::signbit(value) ? sign_bit : 0;
  if (std::isnan(value)) return nan;
  if (std::isinf(value)) return format.has_infinity ? Bits(sign | infinity) : std::nullopt;
  if (value == 0) return sign;

  // The significand's leading 1 carries into the exponent field, which is one short for that.
  const int lowest = 2 - (1 << (format.exponent_bits - 1));
  const int exponent = std::max(std::ilogb(value), lowest);
  const auto significand = std::llrint(std::scalbn(std::abs(value), mantissa - exponent));
  const std::uint64_t size =
      (static_cast<std::uint64_t>(exponent - lowest) << mantissa) + significand;
  if (size >= (format.has_infinity ? infinity : nan)) return std::nullopt;
  return sign | size;
}

// Accepts [0, 2^value_bits), and as many negative values if `is_signed`.
Bits encode_integer(const PadValue& value, int value_bits, bool is_signed) {
  if (const auto* integer = std::get_if<std::int64_t>(&value)) {
    const std::int64_t excess = *integer >> std::min(value_bits, 63);
    if (excess != 0 && !(is_signed && excess == -1)) return std::nullopt;
    return static_cast<std::uint64_t>(*integer);
  }
  const double real = as_double(value);
  const double limit = std::scalbn(1.0, value_bits);
  if (real != std::trunc(real) || real >= limit || real < (is_signed ? -limit : 0)) {
    return std::nullopt;
  }
  return real < 0 ? static_cast<std::uint64_t>(static_cast<std::int64_t>(real))
                  : static_cast<std::uint64_t>(real);
}

// A complex number's real part is its low half.
Bits encode_element(const PadValue& value, DType dtype) {
  const int width = 8 * size_of(dtype);
  switch (dtype) {
    case DType::kBool:
      return encode_integer(value, 1, false);
    case DType::kUInt8:
    case DType::kUInt16:
    case DType::kUInt32:
    case DType::kUInt64:
      return encode_integer(value, width, false);
    case DType::kInt8:
    case DType::kInt16:
    case DType::kInt32:
    case DType::kInt64:
      return encode_integer(value, width - 1, true);
    case DType::kFloat8E4M3:
      return encode_float(as_double(value), {4, 3, false});
    case DType::kFloat8E5M2:
      return encode_float(as_double(value), {5, 2});
    case DType::kFloat16:
      return encode_float(as_double(value), {5, 10});
    case DType::kBFloat16:
      return encode_float(as_double(value), {8, 7});
    case DType::kFloat32:
    case DType::kComplex64:
      return encode_float(as_double(value), {8, 23});
    case DType::kFloat64:
    case DType::kComplex128:
      return std::bit_cast<std::uint64_t>(as_double(value));
  }
  return std::nullopt;
}

}  // namespace

Word encode_pad(std::string_view owner, const PadValue& value, DType dtype) {
  const Bits element = encode_element(value, dtype);
  if (!element) {
    capture_checker().fail("the pad value of {} is {}; expected one that {} can hold", owner,
                           std::visit([](auto number) { return formatted("{}", number); }, value),
                           name_of(dtype));
  }
  const int width = 8 * size_of(dtype);
  std::uint64_t bits = width < 64 ? *element & ((std::uint64_t{1} << width) - 1) : *element;
  for (int filled = width; filled < 64; filled *= 2) bits |= bits << filled;
  return {bits, width > 64 ? 0 : bits};
}

}  // namespace moegraph::detail
