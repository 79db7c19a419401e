#pragma once

// The argument checks that several operations share.

#include <array>
#include <cstdint>

#include "common/row_mask.h"
#include "moegraph/detail/checker.h"
#include "moegraph/rows.h"

namespace moegraph::detail {

inline constexpr std::array kActivationTypes{DType::kFloat32, DType::kFloat16, DType::kBFloat16};
inline constexpr std::array kRealTypes{DType::kFloat32, DType::kFloat16, DType::kBFloat16,
                                       DType::kFloat64};
inline constexpr std::array kIdTypes{DType::kInt32, DType::kUInt32, DType::kInt64};
inline constexpr std::array kSignedIdTypes{DType::kInt32, DType::kInt64};
inline constexpr std::array kInt32Type{DType::kInt32};
inline constexpr std::array kFloat32Type{DType::kFloat32};
inline constexpr std::array kStatusType{DType::kUInt8};

RowMask check_padding(const Checker& check, const Padding& padding, std::int64_t rows);

}  // namespace moegraph::detail
