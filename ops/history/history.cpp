#include "moegraph/history.h"

#include "common/checks.h"
#include "common/submit.h"
#include "history/params.h"

namespace moegraph {
namespace detail {

HistoryView check_history(const Checker& check, const History& history,
                          const std::optional<TensorView>& requests, std::int64_t rows,
                          std::int64_t least_vocabulary) {
  // Without `requests`, each row needs a request of its own.
  check.output("history.counts", history.counts, kInt32Type,
               {{"S", requests ? Axis::kAny : rows, true}, {"V", least_vocabulary, true}});
  const std::int64_t size = history.counts.shape[0];
  const std::int64_t vocabulary = history.counts.shape[1];
  check.output("history.seen", history.seen, kInt32Type,
               {{"S", size}, {"ceil(V/32)", ceil_div<std::int64_t>(vocabulary, kTokensPerWord)}});
  if (requests) check.input("requests", *requests, kIdTypes, {{"T", rows}});
  return {Strided<std::uint32_t>(history.seen), Strided<std::uint32_t>(history.counts),
          AnyStrided(requests), size, vocabulary};
}

// One token a row is too little work to share among threads.
void run_on_cpu(const RememberParams& params, const Threads& /*threads*/) {
  for (std::int64_t row = 0; row < params.rows; ++row) {
    params.remember(
        row, [](std::uint32_t& word, std::uint32_t bit) { word |= bit; },
        [](std::uint32_t& count) { ++count; });
  }
}

}  // namespace detail

void remember(const History& history, const TensorView& tokens, const RememberOptions& options,
              Stream stream) {
  const detail::Checker check("remember", stream.device());
  check.input("tokens", tokens, detail::kIdTypes, {{"T"}});
  const std::int64_t rows = tokens.shape[0];
  const detail::RememberParams params{
      .history = detail::check_history(check, history, options.requests, rows, 1),
      .tokens = detail::AnyStrided(tokens),
      .mask = detail::check_padding(check, options.padding, rows),
      .rows = rows,
      .prompt = options.prompt};
  if (rows > 0) detail::submit(params, stream);
}

}  // namespace moegraph
