// The operations without torch's dispatcher, whose boxing costs more than a decode step's kernel.
// Each takes the arguments of its Python function in order, and gives its result. For a call that
// is unusual or wrong it gives None, having changed nothing, and the operator takes over.

#include "ops/direct.h"

#include <stdexcept>

#include "moegraph/detail/portable.h"
#include "moegraph/dispatch.h"
#include "moegraph/route.h"
#include "ops/direct_call.h"
#include "ops/options.h"
#include "tensors.h"

namespace moegraph::python {
namespace {

using Result = DirectCall::Result;

Gating fill_gating(Result& out, std::int64_t rows, std::int64_t k, nb::handle index_dtype) {
  DirectCall::require(k >= 1 && k <= kMaxPicks);
  DType dtype = index_dtype.is(to_python(DType::kInt64)) ? DType::kInt64 : DType::kUInt32;
  if (index_dtype.is(to_python(DType::kInt32))) dtype = DType::kInt32;
  DirectCall::require(index_dtype.is(to_python(dtype)));
  const TensorView ids = out.next(dtype, {rows, k});
  DirectCall::require(dtype == DType::kInt32 || ids.dtype == dtype);
  return {ids, out.next(DType::kFloat32, {rows, k}), out.next(DType::kUInt8, {rows})};
}

Alignment fill_alignment(Result& out, const Dims& picks, std::int64_t experts, std::int64_t block,
                         bool keep_dropped) {
  const auto ints = [&](const Dims& shape) { return out.next(DType::kInt32, shape); };
  const TensorView sorted_ids =
      ints({align_capacity(picks.product(), experts, block, keep_dropped)});
  return {sorted_ids,
          ints({detail::ceil_div(sorted_ids.numel(), block)}),
          ints({1}),
          ints({experts}),
          ints({experts + 1}),
          ints(picks),
          ints({1})};
}

Alignment read_places(DirectCall& call) {
  constexpr int kSlotsField = 5;
  const nb::handle tuple = call.object();
  const Alignment places{
      .sorted_ids = call.field(tuple, Kind::kAlignment, 0, Operands::Use::kRead),
      .slots = call.field(tuple, Kind::kAlignment, kSlotsField, Operands::Use::kRead)};
  DirectCall::require(places.sorted_ids.rank() == 1 && places.slots.rank() == 2);
  return places;
}

nb::object call_gate(DirectCall& call) {
  const TensorView logits = call.matrix();
  const auto k = call.next<std::int64_t>();
  const GateOptions options = read_gate_options(call);
  const nb::handle index_dtype = call.object();
  Result result(call, Kind::kGating, call.object());
  const Gating out = fill_gating(result, logits.shape[0], k, index_dtype);
  call.run([&](Stream stream) { gate(logits, k, options, out, stream); });
  return result.finish();
}

nb::object call_align(DirectCall& call) {
  const TensorView ids = call.matrix();
  const auto experts = call.next<std::int64_t>();
  const auto block = call.next<std::int64_t>();
  const AlignOptions options = read_align_options(call);
  Result result(call, Kind::kAlignment, call.object());
  const Alignment out = fill_alignment(result, ids.shape, experts, block, options.keep_dropped);
  const auto workspace = call.allocate(DType::kInt32, {align_workspace_size(experts)});
  call.run(
      [&](Stream stream) { align(ids, experts, block, options, out, workspace.second, stream); });
  return result.finish();
}

nb::object call_route(DirectCall& call) {
  const TensorView logits = call.matrix();
  const auto k = call.next<std::int64_t>();
  const auto block = call.next<std::int64_t>();
  const RouteOptions options = read_route_options(call);
  const nb::handle index_dtype = call.object();
  const nb::handle out = call.object();
  DirectCall::require(out.is_none() || (PyTuple_CheckExact(out.ptr()) && nb::len(out) == 2));
  Result first(call, Kind::kGating, out.is_none() ? out : PyTuple_GET_ITEM(out.ptr(), 0));
  Result second(call, Kind::kAlignment, out.is_none() ? out : PyTuple_GET_ITEM(out.ptr(), 1));
  const std::int64_t rows = logits.shape[0];
  const std::int64_t experts = logits.shape[1];
  const Gating gating = fill_gating(first, rows, k, index_dtype);
  const Alignment alignment =
      fill_alignment(second, {rows, k}, experts, block, options.keep_dropped);
  const auto workspace = call.allocate(DType::kInt32, {align_workspace_size(experts)});
  call.run([&](Stream stream) {
    route(logits, k, block, options, gating, alignment, workspace.second, stream);
  });
  return nb::make_tuple(first.finish(), second.finish());
}

nb::object call_dispatch(DirectCall& call) {
  const TensorView x = call.matrix();
  const Alignment places = read_places(call);
  const auto out = call.allocate(x.dtype, {places.sorted_ids.shape[0], x.shape[1]});
  call.run([&](Stream stream) { dispatch(x, places, out.second, stream); });
  return out.first;
}

nb::object call_combine(DirectCall& call) {
  const TensorView y = call.matrix();
  const Alignment places = read_places(call);
  const TensorView weights = call.input();
  const auto out = call.allocate(y.dtype, {places.slots.shape[0], y.shape[1]});
  call.run([&](Stream stream) { combine(y, places, weights, out.second, stream); });
  return out.first;
}

nb::object call_sample(DirectCall& call) {
  const TensorView logits = call.matrix();
  SampleOptions options{call.seeds(), call.integer_or_tensor(), read_filters(call)};
  const bool scored = !call.skip_none();
  if (scored) options.logprobs_of = read_logprobs_of(call);
  options.padding = read_padding(call);
  Result result(call, scored ? Kind::kScoredSamples : Kind::kSamples, call.object());
  const Dims rows{logits.shape[0]};
  Samples out{result.next(DType::kInt64, rows), result.next(DType::kUInt8, rows)};
  if (scored) out.logprobs = result.next(DType::kFloat32, rows);
  call.run([&](Stream stream) { sample(logits, options, out, stream); });
  return result.finish();
}

nb::object call_filter_logits(DirectCall& call) {
  const TensorView logits = call.matrix();
  const Filters filters = read_filters(call);
  const auto out = call.allocate(logits.dtype, logits.shape);
  call.run([&](Stream stream) { filter_logits(logits, filters, out.second, stream); });
  return out.first;
}

nb::object call_remember(DirectCall& call) {
  const std::optional<History> history = call.history(Operands::Use::kWritten);
  if (!history) return nb::none();
  const TensorView tokens = call.input();
  const RememberOptions options = read_remember_options(call);
  call.run([&](Stream stream) { remember(*history, tokens, options, stream); });
  return nb::bool_(true);
}

template <nb::object (*kBody)(DirectCall&)>
nb::object attempt(const nb::args& arguments) {
  DirectCall call(arguments);
  nb::object result;
  try {
    result = kBody(call);
  } catch (const DirectCall::Declined&) {
    return nb::none();
  } catch (const std::invalid_argument&) {  // a check, and all of them come before the launch
    return nb::none();
  } catch (const nb::builtin_exception&) {  // a tensor that has no view
    return nb::none();
  } catch (const nb::python_error&) {  // one that has no memory, or no strides
    return nb::none();
  }
  call.note_writes();
  return result;
}

}  // namespace

void bind_direct_calls(nb::module_& module) {
  import_direct_types();
  module.def("gate", &attempt<call_gate>)
      .def("align", &attempt<call_align>)
      .def("route", &attempt<call_route>)
      .def("dispatch", &attempt<call_dispatch>)
      .def("combine", &attempt<call_combine>)
      .def("sample", &attempt<call_sample>)
      .def("filter_logits", &attempt<call_filter_logits>)
      .def("remember", &attempt<call_remember>);
}

}  // namespace moegraph::python
