#pragma once

// The experts' activations. A NaN stays one.

#include "math/scores.h"
#include "moegraph/experts.h"

namespace moegraph::detail {

// It comes in two halves round a sigmoid, which a CPU takes for many values at once.
struct Activator {
  Activation kind;
  float alpha, gate_limit, up_limit, up_offset;

  MOEGRAPH_HD float sigmoid_input(float gate) const {
    const float g = limited(gate);
    // (1 + tanh(z)) / 2 is sigmoid(2 z).
    return kind == Activation::kGeluTanh ? g * (1.5957691F + 0.071354816F * (g * g)) : alpha * g;
  }

  MOEGRAPH_HD float activated(float gate, float sigmoid) const {
    const float g = limited(gate);
    const float positive = g < 0.0F ? 0.0F : g;
    return kind == Activation::kRelu2 ? positive * positive : g * sigmoid;
  }

  // What the activated gate is multiplied by.
  MOEGRAPH_HD float factor(float up) const {
    const float below = up > up_limit ? up_limit : up;
    return (below < -up_limit ? -up_limit : below) + up_offset;
  }

  MOEGRAPH_HD float limited(float gate) const { return gate > gate_limit ? gate_limit : gate; }
};

}  // namespace moegraph::detail
