#pragma once

// Two ways for a warp to multiply a few inputs by a tile of one expert's rows. Each sums in the
// order of math/weights.h, and calls `store(input, column, sum)` once for each result.

#include <array>
#include <cstdint>

#include "common/packed.cuh"
#include "experts/params.h"

namespace moegraph::detail {

// A block's outputs, as `Columns` rows of weights. Under a gate, the second half are those of up.
template <int Columns>
struct Tile {
  const ProductParams& p;
  int index;

  MOEGRAPH_HD static int outputs(bool is_gated) { return is_gated ? Columns / 2 : Columns; }
  MOEGRAPH_DEVICE int outputs() const { return outputs(p.is_gated); }
  MOEGRAPH_DEVICE int first_output() const { return index * outputs(); }

  MOEGRAPH_DEVICE const Matrices& matrices(int column) const {
    return p.matrices[column < outputs() ? 0 : 1];
  }
  // Columns past the last output repeat it.
  MOEGRAPH_DEVICE int output(int column) const {
    return std::min(first_output() + (column & (outputs() - 1)), p.first().outputs - 1);
  }
};

// For rows of weights and of x that are contiguous and aligned to 16 bytes. Eight lanes read 128
// bytes of a row at a time, and each keeps four of its partial sums. A lane serves two rows.
template <Format W, Format X>
struct PacketReader {
  static constexpr int kColumns = 8;
  static constexpr int kLanesPerRow = kPartialSums / 4;
  static constexpr int kRowsPerLane = 2;
  static constexpr int kWordsPerPacketOfX = 4 * kPerWord<X> / kPerWord<W>;

  template <int N>
  using Sums = std::array<std::array<std::array<float, 4>, kRowsPerLane>, N>;

  // What a lane has of its rows at one step. Past their end it is zeros, and so is x.
  struct Step {
    std::array<Packet<4>, kRowsPerLane> weights;
    std::array<std::uint32_t, kRowsPerLane> scale_bits;
  };

  MOEGRAPH_DEVICE static int column(int row) {
    return row * (kColumns / kRowsPerLane) + lane_id() / kLanesPerRow;
  }

  template <int N, class Store>
  MOEGRAPH_DEVICE static void multiply(const Tile<kColumns>& tile, int expert,
                                       const std::array<int, N>& inputs, const Store& store) {
    std::array<const Packet<4>*, N> x;
    MOEGRAPH_UNROLL
    for (int n = 0; n < N; ++n) {
      using Element = std::conditional_t<X == Format::kFloat32, float, std::uint16_t>;
      x[n] = reinterpret_cast<const Packet<4>*>(tile.p.x.template address<Element>(inputs[n]));
    }
    std::array<const Packet<4>*, kRowsPerLane> weights;
    std::array<const char*, kRowsPerLane> scale_rows{};
    std::array<const Scales*, kRowsPerLane> scales;
    MOEGRAPH_UNROLL
    for (int row = 0; row < kRowsPerLane; ++row) {
      const Matrices& matrices = tile.p.matrices[row > 0 && tile.p.is_gated ? 1 : 0];
      const int output = tile.output(column(row));
      weights[row] = reinterpret_cast<const Packet<4>*>(matrices.weights.row(expert, output));
      scales[row] = &matrices.scales;
      if constexpr (kIsQuantized<W>) scale_rows[row] = matrices.scales.row(expert, output);
    }

    // As many as the registers hold beside the sums.
    constexpr int kStepsInFlight = kIsQuantized<W> || N > 1 ? 2 : 4;
    const int packets = tile.p.first().row_bytes / 16;
    Sums<N> sums{};
    MOEGRAPH_NO_UNROLL
    for (int base = 0; base < packets; base += kStepsInFlight * kLanesPerRow) {
      const auto packet_at = [&](int step) {
        return base + step * kLanesPerRow + lane_id() % kLanesPerRow;
      };
      std::array<Step, kStepsInFlight> steps{};
      MOEGRAPH_UNROLL
      for (int step = 0; step < kStepsInFlight; ++step) {
        const int packet = packet_at(step);
        MOEGRAPH_UNROLL
        for (int row = 0; row < kRowsPerLane; ++row) {
          if (packet >= packets) continue;
          steps[step].weights[row] = read_input(weights[row] + packet);
          if constexpr (kIsQuantized<W>) {
            const int block = scales[row]->by_words.divide(4 * packet);
            steps[step].scale_bits[row] = scales[row]->bits(scale_rows[row], block);
          }
        }
      }
      MOEGRAPH_UNROLL
      for (int step = 0; step < kStepsInFlight; ++step) {
        add<N>(steps[step], scales, x, packet_at(step), packet_at(step) < packets, sums);
      }
    }

    MOEGRAPH_UNROLL
    for (int at = 0; at < N * kRowsPerLane; ++at) {
      const std::array<float, 4>& own = sums[at / kRowsPerLane][at % kRowsPerLane];
      float sum = (own[0] + own[1]) + (own[2] + own[3]);
      MOEGRAPH_UNROLL
      for (int step = 1; step < kLanesPerRow; step *= 2)
        sum += __shfl_xor_sync(kFullWarp, sum, step);
      if (lane_id() % kLanesPerRow == 0) store(at / kRowsPerLane, column(at % kRowsPerLane), sum);
    }
  }

  template <int N>
  MOEGRAPH_DEVICE static void add(const Step& step,
                                  const std::array<const Scales*, kRowsPerLane>& scales,
                                  const std::array<const Packet<4>*, N>& x, int packet,
                                  bool is_inside, Sums<N>& sums) {
    std::array<Packet<4>, N> loaded;
    MOEGRAPH_UNROLL
    for (int word = 0; word < 4; ++word) {
      MOEGRAPH_UNROLL
      for (int n = 0; n < N; ++n) {
        if (word % kWordsPerPacketOfX == 0) {
          const int index = packet * (4 / kWordsPerPacketOfX) + word / kWordsPerPacketOfX;
          loaded[n] = is_inside ? x[n][index] : Packet<4>{};
        }
        WordValues<W> inputs;
        MOEGRAPH_UNROLL
        for (int at = 0; at < kPerWord<W>; ++at) {
          const int place = word % kWordsPerPacketOfX * kPerWord<W> + at;
          inputs[at] = decode<X>(loaded[n].words[place / kPerWord<X>], place % kPerWord<X>);
        }
        MOEGRAPH_UNROLL
        for (int row = 0; row < kRowsPerLane; ++row) {
          float& sum = sums[n][row][word];
          sum = add_word<W>(sum, decode<W>(step.weights[row].words[word]), inputs,
                            scale_of(step.scale_bits[row], scales[row]->dtype));
        }
      }
    }
  }
};

// For any strides. Neighbouring lanes take neighbouring outputs, so that transposed weights are
// read in whole sectors. Each half of the warp makes half of the partial sums, one after another.
template <Format W>
struct ElementReader {
  static constexpr int kColumns = kWarpSize / 2;
  static constexpr int kOwnSums = kPartialSums / 2;
  static constexpr int kStepsInFlight = kIsQuantized<W> ? 1 : kColumns;

  template <int N, class Store>
  MOEGRAPH_DEVICE static void multiply(const Tile<kColumns>& tile, int expert,
                                       const std::array<int, N>& inputs, const Store& store) {
    const int column = lane_id() % kColumns;
    const Matrices& matrices = tile.matrices(column);
    const char* const row = matrices.weights.row(expert, tile.output(column));
    const int words = ceil_div(tile.p.first().row_bytes, 4);
    std::array<PairwiseSum<kSumLevels - 1>, N> halves;
    MOEGRAPH_NO_UNROLL
    for (int own = 0; own < kOwnSums; ++own) {
      std::array<float, N> sums{};
      MOEGRAPH_NO_UNROLL
      for (int base = 0; base < words; base += kStepsInFlight * kPartialSums) {
        const int first = base + lane_id() / kColumns * kOwnSums + own;
        std::array<std::uint32_t, kStepsInFlight> loaded;
        MOEGRAPH_UNROLL
        for (int step = 0; step < kStepsInFlight; ++step) {
          const int word = first + step * kPartialSums;
          loaded[step] = word < words ? matrices.template word<W>(row, word) : 0;
        }
        float scale = 0;
        if (kIsQuantized<W> && first < words) {
          scale = matrices.scales.of_word(matrices.scales.row(expert, tile.output(column)), first);
        }
        MOEGRAPH_UNROLL
        for (int n = 0; n < N; ++n) {
          // Each lane fetches the inputs of one step, for its whole half.
          const int own_step = column % kStepsInFlight;
          const WordValues<W> fetched =
              inputs_at(tile.p, inputs[n], first + own_step * kPartialSums);
          MOEGRAPH_UNROLL
          for (int step = 0; step < kStepsInFlight; ++step) {
            WordValues<W> x = fetched;
            if constexpr (kStepsInFlight > 1) {
              for (float& value : x) value = __shfl_sync(kFullWarp, value, step, kColumns);
            }
            sums[n] = add_word<W>(sums[n], decode<W>(loaded[step]), x, scale);
          }
        }
      }
      MOEGRAPH_UNROLL
      for (int n = 0; n < N; ++n) halves[n].add(own, sums[n]);
    }
    MOEGRAPH_UNROLL
    for (int n = 0; n < N; ++n) {
      const float half = halves[n].total();
      const float sum = half + __shfl_xor_sync(kFullWarp, half, kColumns);
      if (lane_id() < kColumns) store(n, column, sum);
    }
  }

  // The elements of a row of x that meet a word, with zeros past its end.
  MOEGRAPH_DEVICE static WordValues<W> inputs_at(const ProductParams& p, int row, int word) {
    AnyStrided x = p.x;
    // Plain weights have the dtype of x, so the compiler can drop the branch on it.
    if constexpr (W == Format::kFloat32) x.dtype = DType::kFloat32;
    if constexpr (W == Format::kFloat16) x.dtype = DType::kFloat16;
    if constexpr (W == Format::kBFloat16) x.dtype = DType::kBFloat16;
    WordValues<W> values;
    MOEGRAPH_UNROLL
    for (int at = 0; at < kPerWord<W>; ++at) {
      const int input = word * kPerWord<W> + at;
      values[at] = input < p.first().inputs ? x.real(row, input) : 0.0F;
    }
    return values;
  }
};

}  // namespace moegraph::detail
