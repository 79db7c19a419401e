#include "moegraph/manager.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <limits>
#include <utility>

#include "call.h"
#include "errors.h"
#include "graph.h"
#include "moegraph/detail/cuda_streams.h"
#include "moegraph/detail/portable.h"
#include "policy.h"
#include "staging/pad.h"

namespace moegraph {
namespace {

// Checks the arguments. Nothing if none of them has rows.
std::optional<std::int64_t> count_rows(std::span<const Value> arguments, Device device) {
  const detail::Checker check = detail::capture_checker(device);
  std::optional<std::int64_t> rows;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const Value& argument = arguments[i];
    const detail::Name name("argument {}", i);
    check.on_device(name.view(), argument.tensor);
    detail::encode_pad(name.view(), argument);
    if (!argument.has_rows()) continue;
    if (rows && argument.tensor.shape[0] != *rows) {
      check.fail(
          "{} has shape {}; expected {} rows like those before it, or a tensor marked as "
          "whole",
          name.view(), to_string(argument.tensor.shape), *rows);
    }
    rows = argument.tensor.shape[0];
  }
  check.in_range("the number of rows", rows.value_or(0), 0,
                 std::numeric_limits<std::int32_t>::max());
  return rows;
}

// Nothing if the call fits no bucket.
std::optional<std::int64_t> choose_bucket(const Buckets& buckets, std::optional<std::int64_t> rows,
                                          std::optional<std::int64_t> forced) {
  if (!forced) return rows ? buckets.fit(*rows) : 0;
  if (buckets.fit(*forced) != forced || *forced < rows.value_or(0)) {
    detail::capture_checker().fail("bucket is {}; expected one of {} that holds {} rows", *forced,
                                   fmt::join(buckets.sizes(), ", "), rows.value_or(0));
  }
  return forced;
}

bool is_being_recorded(Stream stream) {
  if (!stream.device().is_cuda()) return stream.host().is_recording();
  if constexpr (detail::kWithCuda) return detail::is_capturing(stream);
  return false;
}

void check_call(const Step& step, Stream stream) {
  if (!step) detail::capture_checker().fail("the step is empty; expected a function");
  if (detail::Call::is_capturing_on_this_thread()) {
    detail::refuse(
        "a step was called from within another that is being captured, whose replays "
        "would skip it; call it in a break, or call its function with the outer frame");
  }
  if (is_being_recorded(stream)) {
    detail::refuse(
        "a step was called while its stream is being captured into another graph, which cannot "
        "hold the step's own; call the plain function there");
  }
}

}  // namespace

Manager::Manager(std::shared_ptr<Backend> backend, ManagerOptions options)
    : backend_(std::move(backend)) {
  const detail::Checker check = detail::capture_checker();
  if (!backend_) check.fail("the backend is null; expected one");
  if (options.max_graphs < 0)
    check.fail("max_graphs is {}; expected 0 or more", options.max_graphs);
  if (options.memory_budget.value_or(0) < 0) {
    check.fail("memory_budget is {}; expected 0 or more bytes", options.memory_budget.value_or(0));
  }
  policy_ = std::make_unique<detail::Policy>(*backend_, std::move(options));
}

Manager::~Manager() = default;

Results Manager::run(const Step& step, std::span<const Value> arguments,
                     const CallOptions& options) {
  Results results;
  run(step, arguments, options, results);
  return results;
}

void Manager::run(const Step& step, std::span<const Value> arguments, const CallOptions& options,
                  Results& results) {
  const Backend::Turn turn(*backend_);
  check_call(step, backend_->stream());
  backend_->begin_call();
  const auto rows = count_rows(arguments, backend_->stream().device());
  const auto bucket = choose_bucket(policy_->buckets(), rows, options.bucket);
  policy_->serve(
      {step, arguments, options, rows, bucket.value_or(detail::Request::kNoBucket), &results});
}

void Manager::capture(const Step& step, std::span<const Value> examples, std::uint64_t key,
                      const Progress& progress) {
  const Backend::Turn turn(*backend_);
  check_call(step, backend_->stream());
  backend_->begin_call();
  const bool has_rows = count_rows(examples, backend_->stream().device()).has_value();
  std::vector<Value> arguments(examples.begin(), examples.end());
  for (Value& argument : arguments) argument.tensor.shape = detail::padded_shape(argument, 0);

  const std::span<const std::int64_t> sizes = policy_->buckets().sizes();
  const std::int64_t total = has_rows ? std::ssize(sizes) : 1;
  for (std::int64_t done = 0; done < total; ++done) {
    if (progress) progress(done, total);
    const std::int64_t bucket = has_rows ? sizes[total - 1 - done] : 0;
    policy_->serve({step, arguments, {.key = key}, 0, bucket, nullptr});
  }
  if (progress) progress(total, total);
}

Stats Manager::stats() const {
  const std::scoped_lock lock(backend_->mutex());
  return policy_->stats();
}

void Manager::reset() {
  const Backend::Turn turn(*backend_);
  policy_->reset();
}

}  // namespace moegraph
