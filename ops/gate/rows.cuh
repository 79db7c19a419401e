#pragma once

// The gate as a device function, for its own kernel and for route's.

#include <type_traits>

#include "gate/plan.h"
#include "gate/register_rows.cuh"
#include "gate/shared_row.cuh"

namespace moegraph::detail {

template <int N, class Visit>
void with_register_rows(int rows, const Visit& visit) {
  if (rows == 1) return visit(std::type_identity<RegisterRows<N, 1>>());
  if (rows == 2) return visit(std::type_identity<RegisterRows<N, 2>>());
  if constexpr (N < 16) visit(std::type_identity<RegisterRows<N, 4>>());
}

// Calls `visit` with the type that the plan names.
template <class Visit>
void with_rows(const GatePlan& plan, const Visit& visit) {
  if (plan.experts_per_lane == 4) return with_register_rows<4>(plan.rows_per_warp, visit);
  if (plan.experts_per_lane == 8) return with_register_rows<8>(plan.rows_per_warp, visit);
  if (plan.experts_per_lane == 16) return with_register_rows<16>(plan.rows_per_warp, visit);
  visit(std::type_identity<SharedRow>());
}

}  // namespace moegraph::detail
