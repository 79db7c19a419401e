// Threads share out the heads of keys. The queries of a head share its loads, as the pairs of an
// expert do, and their scores come from the same loop.

#include "moegraph/detail/attention.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <span>

#include "common/checks.h"
#include "experts/multiplier.h"
#include "simd/row_kernels.h"

namespace moegraph::detail {
namespace {

constexpr int kQueriesAtOnce = 16;  // bounds the scratch memory
constexpr int kSlotsAtOnce = 32;    // of widened values, which stay in the first cache

// The last two axes of a tensor of four.
AnyStrided matrix(const TensorView& view, std::int64_t request, std::int64_t head) {
  AnyStrided part(view);
  part.layout.data += part.layout.offset(request, head) * size_of(view.dtype);
  part.layout.row_stride = view.strides[2];
  part.layout.column_stride = view.strides[3];
  return part;
}

struct Attention {
  TensorView queries;
  CachedStates cache;
  float scale;
  TensorView out;
};

// One thread's scratch memory, for some queries of one head at a time.
class Worker {
 public:
  Worker(const Attention& call, int slots)
      : call_(call),
        slots_(slots),
        value_size_(static_cast<int>(call.out.shape[3])),
        keys_(keys_of(call.cache.keys)),
        input_size_(arranged_size(keys_)),
        at_once_(std::min(kQueriesAtOnce, static_cast<int>(call.queries.shape[2]))),
        inputs_(at_once_ * input_size_),
        scores_(std::int64_t{at_once_} * slots),
        sums_(std::int64_t{at_once_} * value_size_),
        widened_(std::max<std::int64_t>({input_size_, slots, kSlotsAtOnce * value_size_})) {}

  void run(std::int64_t request, std::int64_t head) {
    const auto queries = static_cast<int>(call_.queries.shape[2]);
    keys_.weights.data = matrix(call_.cache.keys, request, head).layout.data;
    for (int first = 0; first < queries; first += at_once_) {
      const int count = std::min(at_once_, queries - first);
      score(matrix(call_.queries, request, head), first, count);
      for (int n = 0; n < count; ++n) {
        weigh(scores(n), matrix(call_.cache.mask, request, 0),
              (first + n) % call_.cache.mask.shape[2]);
      }
      add_values(matrix(call_.cache.values, request, head), count);
      for (int n = 0; n < count; ++n) {
        write_run(sums(n), value_size_, matrix(call_.out, request, head), first + n, 0);
      }
    }
  }

 private:
  // As the weights of one expert, with an output for each slot.
  static Matrices keys_of(const TensorView& keys) {
    const int bytes = size_of(keys.dtype);
    const auto size = static_cast<int>(keys.shape[3]);
    return {.format = format_of(keys.dtype),
            .inputs = size,
            .row_bytes = size * bytes,
            .has_contiguous_rows = true,
            .weights = {.row_stride = std::int64_t{size} * bytes, .column_stride = bytes}};
  }

  float* scores(int n) const { return scores_.at(std::int64_t{n} * slots_); }
  float* sums(int n) const { return sums_.at(std::int64_t{n} * value_size_); }

  void score(const AnyStrided& queries, int first, int count) const {
    std::array<const float*, kQueriesAtOnce> inputs;
    std::array<float*, kQueriesAtOnce> products;
    for (int n = 0; n < count; ++n) {
      arrange(keys_, queries, first + n, widened_.at(0), inputs_.at(n * input_size_));
      inputs[n] = inputs_.at(n * input_size_);
      products[n] = scores(n);
    }
    Multiplier(keys_).run(
        {0, 0, slots_, std::span(inputs).first(count), std::span(products).first(count)});
  }

  // Turns a query's products into its softmax. As in torch, a NaN or +Inf gives NaN, and a row of
  // -Inf zeros.
  void weigh(float* row, const AnyStrided& mask, std::int64_t token) const {
    const float* const added = float_run(mask, token, 0, slots_, widened_.at(0));
    const float scale = call_.scale;
    for (int i = 0; i < slots_; ++i) row[i] = row[i] * scale + added[i];
    const Summary summary = row_kernels().summarize(row, slots_);
    if (summary.non_finite() || summary.status() == Status::kEmpty) {
      std::fill_n(row, slots_, summary.non_finite() ? kNan : 0.0F);
      return;
    }
    row_kernels().softmax(row, slots_, {summary.peak()}, 1.0F, row);
    const float inverse = 1 / std::reduce(row, row + slots_);
    for (int i = 0; i < slots_; ++i) row[i] *= inverse;
  }

  void add_values(const AnyStrided& values, int count) const {
    std::fill_n(sums(0), count * value_size_, 0.0F);
    for (int first = 0; first < slots_; first += kSlotsAtOnce) {
      const int slots = std::min(kSlotsAtOnce, slots_ - first);
      const float* const rows = float_run(values, first, 0, slots * value_size_, widened_.at(0));
      for (int n = 0; n < count; ++n) {
        row_kernels().add_rows(rows, slots, value_size_, scores(n) + first, sums(n));
      }
    }
  }

  const Attention& call_;
  int slots_;
  int value_size_;
  Matrices keys_;
  std::int64_t input_size_;
  int at_once_;
  Scratch<512> inputs_;
  Scratch<1024> scores_;
  Scratch<512> sums_;
  Scratch<2048> widened_;
};

void run(const Attention& call, const Threads& threads) {
  const TensorView& keys = call.cache.keys;
  const auto slots = static_cast<int>(std::clamp<std::int64_t>(
      *static_cast<const std::int64_t*>(call.cache.length.data), 0, keys.shape[2]));
  const std::int64_t heads = keys.shape[1];
  const auto work = [&](std::int64_t begin, std::int64_t end) {
    Worker worker(call, slots);
    for (std::int64_t at = begin; at < end; ++at) worker.run(at / heads, at % heads);
  };
  threads.parallel_for(keys.shape[0] * heads, rows_per_task(4 * keys.shape[3] * slots), work);
}

void check_states(const Checker& check, const char* name, const TensorView& states) {
  if (states.strides[3] != 1 || states.strides[2] != states.shape[3]) {
    check.fail("{} has strides {}; expected its last two axes to be contiguous", name,
               to_string(states.strides));
  }
}

}  // namespace

void attend(const TensorView& queries, const CachedStates& cache, float scale,
            const TensorView& out, HostStream& stream) {
  const Checker check("attend", Device::cpu());
  check.input("queries", queries, kActivationTypes, {{"R"}, {"H"}, {"Q", 1, true}, {"D", 1, true}});
  const std::array dtype{queries.dtype};
  const Axis requests{"R", queries.shape[0]};
  const Axis heads{"H", queries.shape[1]};
  check.input("keys", cache.keys, dtype, {requests, heads, {"S"}, {"D", queries.shape[3]}});
  const Axis slots{"S", cache.keys.shape[2]};
  check.input("values", cache.values, dtype, {requests, heads, slots, {"Dv"}});
  check_states(check, "keys", cache.keys);
  check_states(check, "values", cache.values);
  check.input("mask", cache.mask, dtype, {requests, {"", 1}, {"T", 1, true}, slots});
  check.input("length", cache.length, std::array{DType::kInt64}, {{"", 1}});
  check.output("out", out, dtype,
               {requests, heads, {"Q", queries.shape[2]}, {"Dv", cache.values.shape[3]}});
  stream.submit([call = Attention{queries, cache, scale, out}, &threads = stream.threads()] {
    run(call, threads);
  });
}

}  // namespace moegraph::detail
