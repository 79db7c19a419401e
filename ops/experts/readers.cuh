#pragma once

// Three ways for a warp to multiply a few inputs by a tile of one expert's rows. Each sums in the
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

template <Format X>
MOEGRAPH_DEVICE const char* row_of_x(const ProductParams& p, int row) {
  return p.x.layout.data + row * p.x.layout.row_stride * (4 / per_word(X));
}

// Adds up the sums of lanes that differ in the bits from `First` to below `End`.
template <int First, int End>
MOEGRAPH_DEVICE float add_lanes(float sum) {
  MOEGRAPH_UNROLL
  for (int bit = First; bit < End; bit *= 2) sum += __shfl_xor_sync(kFullWarp, sum, bit);
  return sum;
}

// For rows of weights and of x that are contiguous and aligned to 16 bytes. Eight lanes read 128
// bytes of a row at a time, and each keeps four of its partial sums. A lane serves two rows.
template <Format W, Format X>
struct RowReader {
  static constexpr int kColumns = 8;
  static constexpr int kLanesPerRow = kPartialSums / 4;
  static constexpr int kRowsPerLane = 2;
  static constexpr int kWordsPerPacketOfX = 4 * per_word(X) / per_word(W);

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
      x[n] = reinterpret_cast<const Packet<4>*>(row_of_x<X>(tile.p, inputs[n]));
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
      if constexpr (is_quantized(W)) scale_rows[row] = matrices.scales.row(expert, output);
    }

    // As many as the registers hold beside the sums.
    constexpr int kStepsInFlight = (is_quantized(W) ? 2 : 4) / (N > 1 ? 2 : 1);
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
          if constexpr (is_quantized(W)) {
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

    // Each lane ends with all sums of its rows, and the first few each store one.
    std::array<float, N * kRowsPerLane> totals;
    MOEGRAPH_UNROLL
    for (int at = 0; at < N * kRowsPerLane; ++at) {
      totals[at] =
          add_lanes<1, kLanesPerRow>(add_pairwise(sums[at / kRowsPerLane][at % kRowsPerLane]));
    }
    if (const int at = lane_id() % kLanesPerRow; at < N * kRowsPerLane) {
      store(at / kRowsPerLane, column(at % kRowsPerLane), select(totals, at));
    }
  }

  template <int N>
  MOEGRAPH_DEVICE static void add(const Step& step,
                                  const std::array<const Scales*, kRowsPerLane>& scales,
                                  const std::array<const Packet<4>*, N>& x, int packet,
                                  bool is_inside, Sums<N>& sums) {
    std::array<float, kRowsPerLane> factors;
    MOEGRAPH_UNROLL
    for (int row = 0; row < kRowsPerLane; ++row) {
      factors[row] = scale_of(step.scale_bits[row], scales[row]->dtype);
    }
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
        for (int at = 0; at < per_word(W); ++at) {
          const int place = word % kWordsPerPacketOfX * per_word(W) + at;
          inputs[at] = decode<X>(loaded[n].words[place / per_word(X)], place % per_word(X));
        }
        MOEGRAPH_UNROLL
        for (int row = 0; row < kRowsPerLane; ++row) {
          float& sum = sums[n][row][word];
          sum = add_word<W>(sum, decode<W>(step.weights[row].words[word]), inputs, factors[row]);
        }
      }
    }
  }
};

// For plain weights that are stored transposed, [in, out], and aligned as above. A lane reads 16
// bytes of neighbouring outputs for each of four neighbouring inputs, and keeps their partial sums.
template <Format W>
struct ColumnReader {
  static constexpr int kColumns = 16;
  static constexpr int kOwnColumns = 4 * per_word(W);
  static constexpr int kLanesPerInput = kColumns / kOwnColumns;
  static constexpr int kOwnInputs = 4;
  static constexpr int kOwnWords = kOwnInputs / per_word(W);
  static constexpr int kInputsPerStep = kPartialSums * per_word(W);

  template <int N, class Store>
  MOEGRAPH_DEVICE static void multiply(const Tile<kColumns>& tile, int expert,
                                       const std::array<int, N>& inputs, const Store& store) {
    // Interleaved gate and up are one run in memory, in which the tile's two halves take turns.
    const bool takes_turns = tile.p.is_interleaved;
    const int first_place = lane_id() % kLanesPerInput * kOwnColumns;
    const auto column_at = [&](int place) {
      return takes_turns ? place % 2 * (kColumns / 2) + place / 2 : place;
    };
    const Cube& cube = tile.matrices(column_at(first_place)).weights;
    const char* const weights = cube.row(expert, tile.output(column_at(first_place)));

    constexpr int kStepsInFlight = N > 1 ? 1 : 2 * per_word(W);
    const int size = tile.p.first().inputs;
    std::array<std::array<std::array<float, kOwnWords>, kOwnColumns>, N> sums{};
    MOEGRAPH_NO_UNROLL
    for (int base = lane_id() / kLanesPerInput * kOwnInputs; base < size;
         base += kStepsInFlight * kInputsPerStep) {
      std::array<Packet<4>, kStepsInFlight * kOwnInputs> loaded{};
      std::array<Packet<kOwnWords>, kStepsInFlight * N> x{};
      MOEGRAPH_UNROLL
      for (int step = 0; step < kStepsInFlight; ++step) {
        const int input = base + step * kInputsPerStep;
        if (input >= size) continue;
        MOEGRAPH_UNROLL
        for (int i = 0; i < kOwnInputs; ++i) {
          loaded[step * kOwnInputs + i] = read_input(
              reinterpret_cast<const Packet<4>*>(weights + (input + i) * cube.column_stride));
        }
        MOEGRAPH_UNROLL
        for (int n = 0; n < N; ++n) {
          x[step * N + n] = reinterpret_cast<const Packet<kOwnWords>*>(
              row_of_x<W>(tile.p, inputs[n]))[input / kOwnInputs];
        }
      }
      MOEGRAPH_UNROLL
      for (int at = 0; at < kStepsInFlight * kOwnWords * kOwnColumns; ++at) {
        const int place = at % kOwnColumns;
        const int word = at / kOwnColumns;  // of all steps
        WordValues<W> values;
        MOEGRAPH_UNROLL
        for (int i = 0; i < per_word(W); ++i) {
          const Packet<4>& packet = loaded[word * per_word(W) + i];
          values[i] = decode<W>(packet.words[place / per_word(W)], place % per_word(W));
        }
        MOEGRAPH_UNROLL
        for (int n = 0; n < N; ++n) {
          const std::uint32_t input = x[word / kOwnWords * N + n].words[word % kOwnWords];
          float& sum = sums[n][place][word % kOwnWords];
          sum = add_word<W>(sum, values, decode<W>(input), 1);
        }
      }
    }

    // Each lane ends with all sums of its columns, and the first few each store one.
    const int own_place = lane_id() / kLanesPerInput;
    MOEGRAPH_UNROLL
    for (int n = 0; n < N; ++n) {
      std::array<float, kOwnColumns> totals;
      MOEGRAPH_UNROLL
      for (int place = 0; place < kOwnColumns; ++place) {
        totals[place] = add_lanes<kLanesPerInput, kWarpSize>(add_pairwise(sums[n][place]));
      }
      if (own_place < kOwnColumns) {
        store(n, column_at(first_place + own_place), select(totals, own_place));
      }
    }
  }
};

// For any strides and alignment. A lane makes one partial sum of each row, word by word.
template <Format W>
struct WordReader {
  static constexpr int kColumns = 2;

  template <int N, class Store>
  MOEGRAPH_DEVICE static void multiply(const Tile<kColumns>& tile, int expert,
                                       const std::array<int, N>& inputs, const Store& store) {
    MOEGRAPH_NO_UNROLL
    for (int column = 0; column < kColumns; ++column) {
      const Matrices& matrices = tile.matrices(column);
      const char* const row = matrices.weights.row(expert, tile.output(column));
      std::array<float, N> sums{};
      MOEGRAPH_NO_UNROLL
      for (int word = lane_id(); 4 * word < matrices.row_bytes; word += kWarpSize) {
        const WordValues<W> values = decode<W>(matrices.template word<W>(row, word));
        float scale = 1;
        if constexpr (is_quantized(W)) {
          scale = matrices.scales.of_word(matrices.scales.row(expert, tile.output(column)), word);
        }
        MOEGRAPH_UNROLL
        for (int n = 0; n < N; ++n) {
          WordValues<W> x;
          MOEGRAPH_UNROLL
          for (int at = 0; at < per_word(W); ++at) {
            const int input = word * per_word(W) + at;
            x[at] = input < matrices.inputs ? tile.p.x.real(inputs[n], input) : 0.0F;
          }
          sums[n] = add_word<W>(sums[n], values, x, scale);
        }
      }
      MOEGRAPH_UNROLL
      for (int n = 0; n < N; ++n) {
        const float sum = add_lanes<1, kWarpSize>(sums[n]);
        if (lane_id() == 0) store(n, column, sum);
      }
    }
  }
};

}  // namespace moegraph::detail
