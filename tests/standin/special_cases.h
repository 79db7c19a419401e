#pragma once

// The operators for which the CPU's kernel, on the same arguments, does not do. A message that ends
// with an operator's name usually calls for an entry here.

#include <ATen/ops/conv2d.h>
#include <ATen/ops/scaled_dot_product_attention.h>

#include <cmath>
#include <map>
#include <set>
#include <string>

#include "values.h"

namespace moegraph::standin {

// They have no CUDA kernel of their own, but launch without calling an operator.
inline const std::set<std::string> kAlsoLaunching{"aten::copy_"};

// They read on the host what their kernels wrote, so they wait, and run on the CPU at once.
inline const std::set<std::string> kWaiting{
    "aten::equal",       "aten::nonzero",      "aten::_unique",
    "aten::_unique2",    "aten::unique_dim",   "aten::unique_consecutive",
    "aten::_linalg_svd", "aten::_linalg_eigh", "aten::unique_dim_consecutive"};

// Their CPU kernels take fewer types.
inline const std::set<std::string> kInDouble{"aten::histc", "aten::native_layer_norm_backward"};

inline Tensor attention(const IValue& query, const IValue& key, const IValue& value,
                        const IValue& mask, const IValue& causal, const IValue& scale) {
  const Tensor &q = query.toTensor(), &k = key.toTensor();
  return at::scaled_dot_product_attention(q, k, value.toTensor(), mask.toOptional<Tensor>(), 0,
                                          causal.toBool(), scale.toOptional<double>(),
                                          q.size(1) != k.size(1));
}

inline Values attention_gradients(const Values& in) {
  const Tensor &dy = in[0].toTensor(), &q = in[1].toTensor(), &k = in[2].toTensor();
  const Tensor identity = k.new_ones({k.size(0), k.size(1), k.size(2)}).diag_embed();
  const Tensor p = attention(q, k, identity, in[4], in[11], in[12]);
  const Tensor dp = dy.matmul(in[3].toTensor().mT());
  const double scale = in[12].toOptional<double>().value_or(1 / std::sqrt(q.size(3)));
  const Tensor ds = dp.sub(dp.mul(p).sum(-1, true)).mul(p).mul(scale);
  return {ds.matmul(k), ds.mT().matmul(q), p.mT().matmul(dy)};
}

// With one query a sequence. Of dense batches, the operator that calls this one has a formula.
inline Values ragged_attention(const Values& in) {
  if (in[3].isNone()) return {};
  const Tensor &starts = in[4].toTensor(), &lengths = in[13].toTensor();
  const Tensor output = in[0].toTensor().clone();
  for (std::int64_t i = 0; i < output.size(0); ++i) {
    const auto run = [&](const IValue& all) {
      return all.toTensor()
          .narrow(0, starts[i].item<int>(), lengths[i].item<int>())
          .transpose(0, 1)
          .unsqueeze(0);
    };
    const Tensor query = output[i].unsqueeze(1).unsqueeze(0);
    query.copy_(attention(query, run(in[1]), run(in[2]), {}, false, in[10]));
  }
  return {output};
}

inline Tensor softmax_input(const Values& in) {
  return in[2].toBool() ? in[0].toTensor().to(at::kFloat) : in[0].toTensor();
}

// The leading results of operators that the CPU lacks, or lacks an option of.
using Formula = Values (*)(const Values&);
inline const std::map<std::string, Formula> kFormulas{
    {"aten::_scaled_dot_product_flash_attention",
     [](const Values& in) { return Values{attention(in[0], in[1], in[2], {}, in[4], in[6])}; }},
    {"aten::_scaled_dot_product_efficient_attention",
     [](const Values& in) { return Values{attention(in[0], in[1], in[2], in[3], in[6], in[7])}; }},
    {"aten::_scaled_dot_product_efficient_attention_backward", attention_gradients},
    {"aten::_flash_attention_forward", ragged_attention},
    {"aten::mm.dtype",
     [](const Values& in) {
       return Values{in[0].toTensor().to(at::kFloat).mm(in[1].toTensor().to(at::kFloat))};
     }},
    {"aten::_softmax",
     [](const Values& in) { return Values{softmax_input(in).softmax(in[1].toInt())}; }},
    {"aten::_log_softmax",
     [](const Values& in) { return Values{softmax_input(in).log_softmax(in[1].toInt())}; }},
    {"aten::_conv_depthwise2d", [](const Values& in) {
       const Tensor& x = in[0].toTensor();
       return Values{at::conv2d(x, in[1].toTensor(), in[3].toOptional<Tensor>(),
                                in[4].toIntVector(), in[5].toIntVector(), in[6].toIntVector(),
                                x.size(1))};
     }}};

}  // namespace moegraph::standin
