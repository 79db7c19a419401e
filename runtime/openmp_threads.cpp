#include <omp.h>

#include <algorithm>

#include "moegraph/stream.h"

namespace moegraph {

OpenMpThreads::OpenMpThreads(int count) : count_(count > 0 ? count : omp_get_max_threads()) {}

void OpenMpThreads::parallel_for(std::int64_t size, std::int64_t grain, const Task& task) const {
  const auto parts = static_cast<int>(
      std::clamp<std::int64_t>(size / std::max<std::int64_t>(grain, 1), 1, count_));
#pragma omp parallel for num_threads(parts) schedule(static) if (parts > 1)
  for (int part = 0; part < parts; ++part) task(size * part / parts, size * (part + 1) / parts);
}

}  // namespace moegraph
