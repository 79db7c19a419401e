#pragma once

#include "support/backend_test.h"

namespace moegraph::test {

// One way to spoil a valid call, and the parts that the error must then hold.
template <class Call>
struct Refusal {
  std::function<void(Call&)> spoil;
  std::vector<std::string> parts;
};

// Each error names the operation too, and comes before anything is written.
template <class Call, class Problem>
void expect_refusals(Rig& rig, const std::string& operation, const Problem& valid,
                     const std::vector<Refusal<Call>>& refusals) {
  const Call unspoilt(rig, valid);
  unspoilt.launch();
  rig.synchronize();
  for (const Refusal<Call>& refusal : refusals) {
    Call call(rig, valid);
    refusal.spoil(call);
    for (const std::string& part : refusal.parts) {
      EXPECT_THAT([&] { call.launch(); }, refused_with("moegraph." + operation + ":", part))
          << testing::PrintToString(refusal.parts);
    }
    call.stage.expect_outputs_untouched();
  }
}

inline void move_elsewhere(TensorView& tensor) {
  tensor.device = tensor.device.is_cuda() ? Device::cpu() : Device::cuda();
}

}  // namespace moegraph::test
