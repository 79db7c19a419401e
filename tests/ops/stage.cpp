#include "ops/stage.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cstring>

namespace moegraph::test {
namespace {

bool is_poison(const std::vector<std::byte>& bytes) {
  return std::ranges::count(bytes, kPoison) == std::ssize(bytes);
}

template <class T>
Ints widened(const std::vector<T>& values) {
  return {values.begin(), values.end()};
}

}  // namespace

RowPadding RowPadding::random(Random& random, std::int64_t rows) {
  RowPadding padding{.on_device = random.chance(0.5)};
  const int count = static_cast<int>(rows);
  if (random.chance(0.5)) padding.num_valid = random.integer(count / 2, count + 1);
  if (random.chance(0.5)) {
    for (int t = 0; t < count; ++t) padding.is_padding.push_back(random.chance(0.2) ? 1 : 0);
  }
  return padding;
}

std::vector<bool> RowPadding::mask(std::int64_t rows) const {
  std::vector<bool> padded(rows);
  for (std::int64_t t = 0; t < rows; ++t) {
    padded[t] = t >= num_valid.value_or(rows) || (!is_padding.empty() && is_padding[t] != 0);
  }
  return padded;
}

Stage::Placed Stage::place(DType dtype, const Dims& shape) const {
  const std::int64_t rows = shape[0];
  const std::int64_t columns = shape.rank() == 2 ? shape[1] : 1;
  std::int64_t offset = 0;
  std::int64_t row_stride = columns;
  std::int64_t column_stride = 1;
  if (layout_ == Layout::kMisaligned) {
    offset = 1;
    row_stride = shape.rank() == 2 ? columns + 3 : 1;
  } else if (layout_ == Layout::kColumnMajor) {
    row_stride = 2;
    column_stride = 2 * rows;
  }

  Placed placed;
  for (std::int64_t i = 0; i < rows * columns; ++i) {
    placed.addresses.push_back(offset + i / columns * row_stride + i % columns * column_stride);
  }
  // A contiguous tensor ends where its allocation does, for the sanitizers to watch.
  const std::int64_t tail = layout_ == Layout::kContiguous ? 0 : 8;
  const std::int64_t end = placed.addresses.empty() ? offset : placed.addresses.back() + 1;
  placed.memory = rig_->poisoned(dtype, {end + tail});
  const Dims strides = shape.rank() == 2 ? Dims{row_stride, column_stride} : Dims{row_stride};
  const Tensor view = restrided(placed.memory, shape, strides, offset);
  placed.view = static_cast<const TensorView&>(view);
  return placed;
}

TensorView Stage::input(const std::vector<std::byte>& elements, DType dtype, const Dims& shape) {
  const Placed placed = place(dtype, shape);
  const std::int64_t size = size_of(dtype);
  std::vector<std::byte> memory(placed.memory.numel() * size, std::byte{0xFF});
  for (std::int64_t i = 0; i < shape.product(); ++i) {
    std::memcpy(&memory[placed.addresses[i] * size], &elements[i * size], size);
  }
  rig_->overwrite(placed.memory, memory);
  inputs_.push_back(placed.memory);
  return placed.view;
}

TensorView Stage::floats(const Floats& values, const Dims& shape, DType dtype) {
  Rig host;
  const Tensor converted = dtype == DType::kFloat64
                               ? host.upload(std::vector<double>(values.begin(), values.end()))
                               : host.upload_floats(values, shape, dtype);
  return input(host.download<std::byte>(converted), dtype, shape);
}

TensorView Stage::ints(const Ints& values, const Dims& shape, DType dtype) {
  std::vector<std::byte> elements;
  for (const std::int64_t value : values) {
    for (int byte = 0; byte < size_of(dtype); ++byte) {
      elements.push_back(static_cast<std::byte>(value >> (8 * byte)));
    }
  }
  return input(elements, dtype, shape);
}

TensorView Stage::output(DType dtype, const Dims& shape) {
  return outputs_.emplace_back(place(dtype, shape)).view;
}

Padding Stage::padding(const RowPadding& rows) {
  Padding padding;
  if (rows.num_valid && rows.on_device) padding.num_valid = ints({*rows.num_valid}, {1});
  if (rows.num_valid && !rows.on_device) padding.num_valid = *rows.num_valid;
  if (!rows.is_padding.empty()) {
    padding.is_padding = ints(rows.is_padding, {std::ssize(rows.is_padding)}, DType::kBool);
  }
  return padding;
}

Ints Stage::read_ints(const TensorView& view) const { return test::read_ints(*rig_, view); }

void Stage::expect_gaps_untouched() const {
  for (const Placed& placed : outputs_) {
    auto memory = rig_->download<std::byte>(placed.memory);
    const std::int64_t size = size_of(placed.view.dtype);
    for (const std::int64_t at : placed.addresses) std::fill_n(&memory[at * size], size, kPoison);
    EXPECT_TRUE(is_poison(memory)) << "written beside an output " << to_string(placed.view.shape);
  }
}

void Stage::expect_outputs_untouched() const {
  for (const Placed& placed : outputs_) {
    EXPECT_TRUE(is_poison(rig_->download<std::byte>(placed.memory)));
  }
}

Ints read_ints(Rig& rig, const TensorView& view) {
  if (size_of(view.dtype) == 1) return widened(rig.download<std::uint8_t>(view));
  if (view.dtype == DType::kInt32) return widened(rig.download<std::int32_t>(view));
  if (view.dtype == DType::kUInt32) return widened(rig.download<std::uint32_t>(view));
  return rig.download<std::int64_t>(view);
}

std::vector<std::uint32_t> bits_of(const Floats& values) {
  std::vector<std::uint32_t> bits;
  for (const float value : values) bits.push_back(std::bit_cast<std::uint32_t>(value));
  return bits;
}

Floats hostile_logits(Random& random, std::int64_t rows, std::int64_t columns) {
  constexpr float kLargest = std::numeric_limits<float>::max();
  constexpr float kSignalling = std::numeric_limits<float>::signaling_NaN();
  constexpr float kSignaling = std::numeric_limits<float>::signaling_NaN();
  constexpr std::array kOdd{kNaN,     kSignaling, kSignalling, -kNaN,  kInf,   -kInf,
                            kLargest, -kLargest,  -0.0F,       1e-40F, -200.0F};
  const double few = 3.0 / static_cast<double>(columns + 3);
  const auto draw = [&](std::int64_t kind) {
    const float smooth = random.normal(2);
    switch (kind) {
      case 1:
        return std::round(smooth / 2);  // gives both zeros
      case 2:
        return random.chance(0.5) ? -kInf : smooth;
      case 3:
        return random.chance(few) ? pick(random, kOdd) : smooth;
      case 4:
        return random.chance(few) ? smooth : pick(random, std::array{kNaN, kSignaling, -kInf});
      case 5:
        return pick(random, kOdd);
      case 6:
        return pick(random, std::array{kNaN, -kInf});
      case 7:
        return 1.5F;
      default:
        return smooth;
    }
  };
  Floats logits;
  const int first_kind = random.integer(0, 8);
  for (std::int64_t i = 0; i < rows * columns; ++i) {
    logits.push_back(draw((first_kind + i / columns) % 9));
  }
  return logits;
}

}  // namespace moegraph::test
