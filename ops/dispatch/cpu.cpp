#include <algorithm>
#include <cstring>
#include <vector>

#include "dispatch/params.h"
#include "simd/row_kernels.h"

namespace moegraph::detail {

void run_on_cpu(const DispatchParams& params, const Threads& threads) {
  const Strided<char>& x = params.x.layout;
  const Strided<char>& out = params.out.layout;
  const std::int64_t run = x.column_stride == 1 && out.column_stride == 1 ? params.width : 1;
  const auto run_bytes = static_cast<std::size_t>(run * params.element_bytes);
  const auto gather = [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t slot = begin; slot < end; ++slot) {
      const std::int64_t row = params.source_of(slot);
      for (std::int64_t column = 0; column < params.width; column += run) {
        char* target = out.data + out.offset(slot, column) * params.element_bytes;
        if (row < 0) {
          std::memset(target, 0, run_bytes);
        } else {
          std::memcpy(target, x.data + x.offset(row, column) * params.element_bytes, run_bytes);
        }
      }
    }
  };
  threads.parallel_for(params.slots, rows_per_task(params.width), gather);
}

void run_on_cpu(const CombineParams& params, const Threads& threads) {
  const auto width = static_cast<int>(params.width);
  const auto sum = [&](std::int64_t begin, std::int64_t end) {
    std::vector<float> widened(width);
    std::vector<float> sums(width);
    for (std::int64_t row = begin; row < end; ++row) {
      std::ranges::fill(sums, 0.0F);
      for (int pick = 0; pick < params.k; ++pick) {
        const std::int64_t slot = params.source_of(row, pick);
        if (slot < 0) continue;
        row_kernels().accumulate(float_run(params.y, slot, 0, width, widened.data()), width,
                                 params.weights(row, pick), sums.data());
      }
      write_run(sums.data(), width, params.out, row, 0);
    }
  };
  threads.parallel_for(params.rows, rows_per_task(params.width * params.k), sum);
}

}  // namespace moegraph::detail
