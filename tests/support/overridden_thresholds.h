#pragma once

#include "moegraph/detail/sweep.h"

namespace moegraph::test {

// Sets thresholds of the launch plans for a scope.
class OverriddenThresholds {
 public:
  explicit OverriddenThresholds(const std::map<std::string, int>& values) {
    detail::set_thresholds(values);
  }
  ~OverriddenThresholds() { detail::set_thresholds({}); }  // NOLINT(bugprone-exception-escape)
  OverriddenThresholds(const OverriddenThresholds&) = delete;
  OverriddenThresholds& operator=(const OverriddenThresholds&) = delete;
};

}  // namespace moegraph::test
