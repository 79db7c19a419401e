#pragma once

#include <cstdint>
#include <functional>

namespace moegraph::test {

// The most bytes that `work` held from operator new at one time, on all threads.
std::int64_t peak_heap_of(const std::function<void()>& work);

}  // namespace moegraph::test
