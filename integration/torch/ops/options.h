#pragma once

// The runs of options that operations share, read from an OpArguments or a DirectCall. Each run's
// part of the schema stands beside the function that reads it, since the two must keep the same
// order, which is also that of the Python functions' keywords.

#include "moegraph/route.h"
#include "moegraph/sample.h"

namespace moegraph::python {

inline constexpr auto kPadding =
    "SymInt num_valid=9223372036854775807, Tensor? num_valid_tensor=None, Tensor? is_padding=None";
template <class Arguments>
Padding read_padding(Arguments& args) {
  return {args.num_valid(), args.optional_input("is_padding")};
}

inline constexpr auto kPad = "str pad='first'";
template <class Arguments>
Pad read_pad(Arguments& args) {
  return args.template choice<Pad>("pad", {"first", "mirror", "skip"});
}

// Followed by kPadding and kPad.
inline constexpr auto kGateOptions =
    "str scoring='softmax', Tensor? bias=None, bool renormalize=True, float scale=1.0, "
    "int groups=1, int? top_groups=None, str group_score='top2', Tensor? forced_ids=None";
template <class Arguments>
GateOptions read_gate_options(Arguments& args) {
  return {
      .scoring = args.template choice<Scoring>("scoring", {"softmax", "sigmoid", "sqrtsoftplus"}),
      .bias = args.optional_input("bias"),
      .renormalize = args.template next<bool>(),
      .scale = static_cast<float>(args.template next<double>()),
      .groups = args.template next<std::int64_t>(),
      .top_groups = args.template next<std::optional<std::int64_t>>(),
      .group_score = args.template choice<GroupScore>("group_score", {"max", "top2"}),
      .forced_ids = args.optional_input("forced_ids"),
      .padding = read_padding(args),
      .pad = read_pad(args)};
}

inline constexpr auto kPenalties =
    "Tensor? seen=None, Tensor? counts=None, Tensor? requests=None, "
    "float repetition_penalty=1.0, Tensor? repetition_penalty_tensor=None, "
    "float frequency_penalty=0.0, Tensor? frequency_penalty_tensor=None, "
    "float presence_penalty=0.0, Tensor? presence_penalty_tensor=None";
template <class Arguments>
Penalties read_penalties(Arguments& args) {
  return {args.history(), args.optional_input("requests"),
          args.real_or_tensor("repetition_penalty"), args.real_or_tensor("frequency_penalty"),
          args.real_or_tensor("presence_penalty")};
}

// Followed by kPenalties.
inline constexpr auto kFilters =
    "float temperature=1.0, Tensor? temperature_tensor=None, "
    "SymInt top_k=0, Tensor? top_k_tensor=None, float top_p=1.0, Tensor? top_p_tensor=None, "
    "float min_p=0.0, Tensor? min_p_tensor=None, str top_p_over='top_k', int? vocab_size=None, "
    "Tensor? allowed=None";
template <class Arguments>
Filters read_filters(Arguments& args) {
  return {
      .temperature = args.real_or_tensor("temperature"),
      .top_k = args.integer_or_tensor("top_k"),
      .top_p = args.real_or_tensor("top_p"),
      .min_p = args.real_or_tensor("min_p"),
      .top_p_over = args.template choice<TopPOver>("top_p_over", {"top_k", "top_k_min_p", "all"}),
      .vocab_size = args.template next<std::optional<std::int64_t>>(),
      .allowed = args.optional_input("allowed"),
      .penalties = read_penalties(args)};
}

inline constexpr auto kMapping = "Tensor? expert_map=None, bool keep_dropped=False";
template <class Arguments>
AlignOptions read_align_options(Arguments& args) {
  return {args.optional_input("expert_map"), args.template next<bool>(), read_padding(args),
          read_pad(args)};
}

template <class Arguments>
RouteOptions read_route_options(Arguments& args) {
  return {read_gate_options(args), args.optional_input("expert_map"), args.template next<bool>()};
}

inline constexpr auto kLogprobsOf = "str logprobs_of='raw'";
template <class Arguments>
LogprobsOf read_logprobs_of(Arguments& args) {
  return args.template choice<LogprobsOf>("logprobs", {"raw", "processed"});
}

// Followed by kPadding.
inline constexpr auto kRememberOptions = "Tensor? requests=None, bool prompt=False";
template <class Arguments>
RememberOptions read_remember_options(Arguments& args) {
  return {args.optional_input("requests"), args.template next<bool>(), read_padding(args)};
}

}  // namespace moegraph::python
