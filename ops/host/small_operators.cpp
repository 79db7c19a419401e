#include "moegraph/detail/small_operators.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <functional>
#include <numeric>
#include <span>
#include <stdexcept>

#include "common/checks.h"
#include "simd/row_kernels.h"

namespace moegraph::detail {
namespace {

constexpr std::int64_t kMostElements = 1 << 16;  // a row of logits, in a small vocabulary
constexpr std::int64_t kMostRuns = 128;          // each costs a few calls
constexpr int kBlock = 256;                      // floats that are computed at once

bool is_activation(DType dtype) {
  return std::ranges::find(kActivationTypes, dtype) != kActivationTypes.end();
}

// The elements of an output and its two inputs, as [planes, rows, columns].
struct Walk {
  struct Operand {
    char* data;
    DType dtype;
    std::array<std::int64_t, 3> strides{};  // in bytes

    char* run(std::int64_t plane, std::int64_t row) const {
      return data + plane * strides[0] + row * strides[1];
    }
    bool is_broadcast() const { return strides[2] == 0; }
  };

  std::array<std::int64_t, 3> shape{1, 1, 1};
  std::array<Operand, 3> operands;  // the output first

  // Merges the axes that follow each other in all three. Columns must be contiguous or broadcast.
  static std::optional<Walk> of(const std::array<TensorView, 3>& views) {
    const TensorView& out = views[0];
    if (out.numel() == 0 || out.numel() > kMostElements) return std::nullopt;
    std::vector<int> axes(out.rank());
    std::iota(axes.begin(), axes.end(), 0);
    std::erase_if(axes, [&](int axis) { return out.shape[axis] == 1; });
    std::ranges::sort(axes, {}, [&](int axis) { return out.strides[axis]; });

    Walk walk;
    for (int i = 0; i < 3; ++i) {
      walk.operands[i] = {static_cast<char*>(views[i].data), views[i].dtype};
    }
    int at = 3;
    for (const int axis : axes) {
      const auto stride = [&](int i) { return views[i].strides[axis] * size_of(views[i].dtype); };
      const auto follows = [&](int i) {
        return stride(i) == walk.operands[i].strides[at] * walk.shape[at];
      };
      if (at == 3 || !(follows(0) && follows(1) && follows(2))) {
        if (--at < 0) return std::nullopt;
        for (int i = 0; i < 3; ++i) walk.operands[i].strides[at] = stride(i);
      }
      walk.shape[at] *= out.shape[axis];
    }
    const bool has_runs = std::ranges::all_of(walk.operands, [](const Operand& each) {
      return each.is_broadcast() || each.strides[2] == size_of(each.dtype);
    });
    if (!has_runs || walk.shape[0] * walk.shape[1] > kMostRuns) return std::nullopt;
    return walk;
  }

  // Calls `visit(out, a, b)` with the start of each run of columns.
  template <class Visit>
  void for_each_run(const Visit& visit) const {
    for (std::int64_t plane = 0; plane < shape[0]; ++plane) {
      for (std::int64_t row = 0; row < shape[1]; ++row) {
        visit(operands[0].run(plane, row), operands[1].run(plane, row),
              operands[2].run(plane, row));
      }
    }
  }

  bool is_plain_copy() const {
    return operands[0].dtype == operands[1].dtype &&
           operands[0].strides[2] == operands[1].strides[2];
  }

  // `shift` moves the output, in bytes.
  void copy(std::int64_t shift = 0) const {
    const std::size_t bytes = shape[2] * size_of(operands[0].dtype);
    for_each_run(
        [&](char* out, const char* a, const char* /*b*/) { std::memmove(out + shift, a, bytes); });
  }
};

const float* read(const Walk::Operand& operand, const char* run, int first, int size,
                  float* scratch) {
  const char* const start = run + first * operand.strides[2];
  const bool is_wide = operand.dtype == DType::kFloat32;
  if (!is_wide) {
    row_kernels().widen(operand.dtype, start, operand.is_broadcast() ? 1 : size, scratch);
  }
  const float* const values = is_wide ? reinterpret_cast<const float*>(start) : scratch;
  if (!operand.is_broadcast()) return values;
  std::fill_n(scratch, size, float{*values});
  return scratch;
}

template <class Function>
void submit_arithmetic(const Walk& walk, bool is_binary, Function function, HostStream& stream) {
  stream.submit([=] {
    std::array<std::array<float, kBlock>, 3> scratch;
    walk.for_each_run([&](char* out, const char* a, const char* b) {
      const Walk::Operand& target = walk.operands[0];
      for (int first = 0; first < walk.shape[2]; first += kBlock) {
        const int size = std::min(kBlock, static_cast<int>(walk.shape[2]) - first);
        const float* const x = read(walk.operands[1], a, first, size, scratch[1].data());
        const float* const y =
            is_binary ? read(walk.operands[2], b, first, size, scratch[2].data()) : x;
        std::transform(x, x + size, y, scratch[0].begin(), function);
        row_kernels().narrow(scratch[0].data(), size, target.dtype,
                             out + first * target.strides[2]);
      }
    });
  });
}

constexpr int kSums = 32;  // four vectors of eight
constexpr int kLanes = 8;
constexpr int kSumsRun = 16 * kSums;  // torch starts its partial sums anew after so many values
constexpr int kLongestMean = 16 * kSumsRun;  // and past so many, the sums of those too

float torch_sum(std::span<const float> values) {
  std::array<float, kSums> sums{};
  for (std::size_t first = 0; first < values.size(); first += kSumsRun) {
    std::array<float, kSums> run{};
    for (std::size_t at = first; at < std::min(first + kSumsRun, values.size()); at += kSums) {
      for (int i = 0; i < kSums; ++i) run[i] += values[at + i];
    }
    for (int i = 0; i < kSums; ++i) sums[i] += run[i];
  }
  for (int i = kLanes; i < kSums; ++i) sums[i % kLanes] += sums[i];
  return std::accumulate(sums.begin(), sums.begin() + kLanes, 0.0F);
}

}  // namespace

bool pointwise(Pointwise function, const TensorView& a, const std::optional<TensorView>& b,
               const TensorView& out, HostStream& stream) {
  const std::optional<Walk> walk = Walk::of({out, a, b.value_or(a)});
  if (!walk) return false;
  if (function == Pointwise::kCopy && walk->is_plain_copy()) {
    stream.submit([walk = *walk] { walk.copy(); });
    return true;
  }
  if (!std::ranges::all_of(walk->operands, is_activation, &Walk::Operand::dtype)) return false;
  const auto submit = [&](auto each) { submit_arithmetic(*walk, b.has_value(), each, stream); };
  switch (function) {
    case Pointwise::kCopy:
      submit([](float x, float /*x*/) { return x; });
      break;
    case Pointwise::kNeg:
      submit([](float x, float /*x*/) { return -x; });
      break;
    case Pointwise::kRsqrt:
      submit([](float x, float /*x*/) { return 1 / std::sqrt(x); });
      break;
    case Pointwise::kAdd:
      submit(std::plus());
      break;
    case Pointwise::kSub:
      submit(std::minus());
      break;
    case Pointwise::kMul:
      submit(std::multiplies());
      break;
    case Pointwise::kDiv:
      submit(std::divides());
      break;
  }
  return true;
}

bool copy_to_slice(const TensorView& source, const TensorView& index, const TensorView& target,
                   HostStream& stream) {
  const TensorView first = target.first_rows(1);
  const std::optional<Walk> walk = Walk::of({first, source, source});
  if (!walk || !walk->is_plain_copy() || index.dtype != DType::kInt64) return false;
  stream.submit([walk = *walk, at = static_cast<const std::int64_t*>(index.data),
                 size = target.shape[0], stride = target.strides[0] * size_of(target.dtype)] {
    if (*at < 0 || *at >= size) {
      throw std::out_of_range(
          formatted("index_copy_(): index {} is out of bounds for size {}", *at, size));
    }
    walk.copy(*at * stride);
  });
  return true;
}

bool row_means(const TensorView& x, const TensorView& out, HostStream& stream) {
  const std::int64_t size = x.shape[1];
  const auto is_plain = [](const TensorView& each) {
    return each.dtype == DType::kFloat32 && each.is_contiguous();
  };
  if (!is_plain(x) || !is_plain(out) || x.numel() == 0 || x.numel() > kMostElements ||
      x.shape[0] > kMostRuns || size % kSums != 0 || size > kLongestMean) {
    return false;
  }
  stream.submit([size, values = std::span(static_cast<const float*>(x.data), x.numel()),
                 means = static_cast<float*>(out.data)] {
    for (std::int64_t row = 0; row * size < std::ssize(values); ++row) {
      means[row] = torch_sum(values.subspan(row * size, size)) / static_cast<float>(size);
    }
  });
  return true;
}

}  // namespace moegraph::detail
