#pragma once

// The emulator is not instrumented, so its own state is no race. It tells a sanitizer what a GPU
// would do, through weak symbols, which are null in a program without that sanitizer.

#include <sanitizer/asan_interface.h>
#include <sanitizer/tsan_interface.h>

#include <array>

#pragma weak __asan_poison_memory_region
#pragma weak __asan_unpoison_memory_region
#pragma weak __sanitizer_finish_switch_fiber
#pragma weak __sanitizer_start_switch_fiber
#pragma weak __tsan_acquire
#pragma weak __tsan_create_fiber
#pragma weak __tsan_get_current_fiber
#pragma weak __tsan_release
#pragma weak __tsan_switch_to_fiber

namespace moegraph::emulator {

inline bool with_address_sanitizer() { return __asan_poison_memory_region != nullptr; }
inline bool with_thread_sanitizer() { return __tsan_acquire != nullptr; }

// For ThreadSanitizer, all that came before an arrival here precedes all that follows a later
// departure. Nothing else orders two CUDA threads.
class MeetingPoint {
 public:
  void arrive() {
    if (with_thread_sanitizer()) __tsan_release(this);
  }
  void depart() {
    if (with_thread_sanitizer()) __tsan_acquire(this);
  }
};

// Of a warp, a block or a cluster. It uses two points in turn, or a slow thread would depart after
// a fast one's next arrival, and a race between the two would be hidden.
class Barrier {
 public:
  // `wait` returns once all the members have called this.
  template <class Wait>
  void pass(int members, const Wait& wait) {
    MeetingPoint& point = points_[arrivals_++ / members % 2];
    point.arrive();
    wait();
    point.depart();
  }

 private:
  std::array<MeetingPoint, 2> points_;
  unsigned arrivals_ = 0;
};

}  // namespace moegraph::emulator
