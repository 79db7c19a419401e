#include "ops/refusals.h"
#include "ops/sampling_calls.h"

namespace moegraph::test {
namespace {

Filters& filters_of(SampleCall& call) { return call.options.filters; }
Filters& filters_of(FilterCall& call) { return call.filters; }

template <class Call>
std::vector<Refusal<Call>> filter_refusals() {
  return {
      {[](Call& c) { c.logits.dtype = DType::kInt32; }, {"logits", "int32", "bfloat16"}},
      {[](Call& c) { c.logits = c.stage.floats(Floats(8), {8}); }, {"logits", "[8]"}},
      {[](Call& c) { c.logits.shape[1] = 0; }, {"logits", "0"}},
      {[](Call& c) { c.logits.shape[1] = kMaxVocabulary + 1; }, {"1048577", "1048576"}},
      {[](Call& c) { move_elsewhere(c.logits); }, {"logits", "cpu", "cuda"}},
      {[](Call& c) { filters_of(c).vocab_size = 0; }, {"vocab_size", "0"}},
      {[](Call& c) { filters_of(c).vocab_size = 9; }, {"vocab_size", "9", "8"}},
      {[](Call& c) { filters_of(c).temperature = -0.5F; }, {"temperature", "-0.5"}},
      {[](Call& c) { filters_of(c).temperature = kNaN; }, {"temperature", "nan"}},
      {[](Call& c) { filters_of(c).top_p = -0.5F; }, {"top_p", "-0.5"}},
      {[](Call& c) { filters_of(c).top_p = 1.5F; }, {"top_p", "1.5"}},
      {[](Call& c) { filters_of(c).top_p = kNaN; }, {"top_p", "nan"}},
      {[](Call& c) { filters_of(c).min_p = -0.5F; }, {"min_p", "-0.5"}},
      {[](Call& c) { filters_of(c).min_p = 1.5F; }, {"min_p", "1.5"}},
      {[](Call& c) { filters_of(c).min_p = kNaN; }, {"min_p", "nan"}},
      {[](Call& c) { filters_of(c).temperature = c.stage.floats(Floats(2), {2}); },
       {"temperature", "[2]", "3"}},
      {[](Call& c) { filters_of(c).top_k = c.stage.floats(Floats(3), {3}); }, {"top_k", "float32"}},
      {[](Call& c) { filters_of(c).top_p = c.stage.ints(Ints(3), {3}); }, {"top_p", "int32"}},
      {[](Call& c) { filters_of(c).min_p = c.logits; }, {"min_p", "[3, 8]"}},
  };
}

class SamplingRefusals : public BackendTest {
 protected:
  const SampleProblem valid{8, Floats(24)};
};
MOEGRAPH_TEST_ON_ALL_BACKENDS(SamplingRefusals);

TEST_P(SamplingRefusals, Sample) {
  using Call = SampleCall;
  expect_refusals(*this, "sample", valid, filter_refusals<Call>());
  expect_refusals<Call>(
      *this, "sample", valid,
      {{[](Call& c) { c.options.seeds = c.stage.floats(Floats(3), {3}); }, {"seeds", "float32"}},
       {[](Call& c) { c.options.positions = c.stage.ints(Ints(4), {4}); }, {"positions", "[4]"}},
       {[](Call& c) { c.options.padding.num_valid = c.out.tokens; }, {"num_valid"}},
       {[](Call& c) { c.options.padding.is_padding = c.out.status; }, {"is_padding", "bool"}},
       {[](Call& c) { c.out.tokens.dtype = DType::kInt32; }, {"tokens", "int32", "int64"}},
       {[](Call& c) { c.out.tokens.strides[0] = 0; }, {"tokens", "overlap"}},
       {[](Call& c) { c.out.status.shape[0] = 2; }, {"status", "[2]"}}});
}

TEST_P(SamplingRefusals, FilterLogits) {
  using Call = FilterCall;
  expect_refusals(*this, "filter_logits", valid, filter_refusals<Call>());
  expect_refusals<Call>(
      *this, "filter_logits", valid,
      {{[](Call& c) { c.out.dtype = DType::kFloat16; }, {"out", "float16", "float32"}},
       {[](Call& c) { c.out.shape[1] = 7; }, {"out", "[3, 7]"}},
       {[](Call& c) { move_elsewhere(c.out); }, {"out", "cpu", "cuda"}}});
}

}  // namespace
}  // namespace moegraph::test
