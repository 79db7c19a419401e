#include "ops/operations.h"

#include "bindings.h"
#include "moegraph/experts.h"
#include "moegraph/route.h"
#include "moegraph/sample.h"

namespace moegraph::python {
namespace {

// A call's arguments by name, or None if it does not fit the signature. `defaults` holds each
// parameter in order, with Ellipsis for a required one. In Python, this would be a fifth of a
// small call's time.
nb::object by_name(const nb::dict& defaults, std::size_t positional, const nb::tuple& args,
                   const nb::dict& kwargs) {
  const auto named = nb::steal<nb::dict>(PyDict_Copy(defaults.ptr()));
  if (args.size() > positional) return nb::none();
  for (const auto [name, value] : kwargs) named[name] = value;  // `update` would resize it first
  auto parameter = defaults.begin();
  for (std::size_t at = 0; at < positional; ++at, ++parameter) {
    const auto [name, default_value] = *parameter;
    const bool is_named = kwargs.size() > 0 && kwargs.contains(name);
    if (at < args.size() ? is_named : !is_named && default_value.is(Py_Ellipsis)) return nb::none();
    if (at < args.size()) named[name] = args[at];
  }
  return named.size() == defaults.size() ? nb::object(named) : nb::none();
}

}  // namespace

void bind_operation(nb::module_& module, const char* name, nb::object (*call)(Arguments&)) {
  module.def(name, [=](const nb::dict& named, Mode mode) {
    Arguments args(name, named, mode);
    const nb::object result = call(args);
    if (mode == Mode::kRecord) return args.recording();
    return args.will_run() ? result : nb::not_implemented();
  });
}

void bind_operations(nb::module_& module) {
  import_argument_types();
  const nb::module_ results = nb::module_::import_("moegraph.results");
  const auto kind = [&](const char* name) {
    const nb::handle type = nb::object(results.attr(name)).release();
    return Kind{type, static_cast<Py_ssize_t>(nb::len(nb::getattr(type, "_fields")))};
  };
  kinds = {kind("Gating"),   kind("Alignment"),       kind("History"),
           kind("Tally"),    kind("Projection"),      kind("Mixture"),
           kind("Samples"),  kind("ScoredSamples"),   kind("DetailedSamples"),
           kind("Verified"), kind("DetailedVerified")};

  module.attr("MAX_EXPERTS") = kMaxExperts;
  module.attr("MAX_PICKS") = kMaxPicks;
  module.attr("MAX_EXPERT_PAIRS") = kMaxExpertPairs;
  module.attr("MAX_FEATURES") = kMaxFeatures;
  module.attr("MAX_BLOCK_SIZE") = kMaxBlockSize;
  module.attr("MAX_VOCABULARY") = kMaxVocabulary;
  module.attr("MAX_BIASES") = kMaxBiases;
  module.attr("MAX_TOP_LOGPROBS") = kMaxTopLogprobs;
  nb::enum_<Mode>(module, "Mode")
      .value("EAGER", Mode::kEager)
      .value("CHECK", Mode::kCheck)
      .value("OPERATOR", Mode::kOperator)
      .value("RECORD", Mode::kRecord);

  module.def("by_name", &by_name);
  for (const auto bind : {bind_routing, bind_products, bind_sampling}) bind(module);
}

}  // namespace moegraph::python
