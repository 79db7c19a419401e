#pragma once

#include <boost/context/fiber.hpp>
#include <boost/context/protected_fixedsize_stack.hpp>
#include <cstddef>
#include <utility>
#include <vector>

#include "sanitizers.h"

namespace moegraph::emulator {

// Numbered fibers that all run `body`, which never returns, and hand control straight to each
// other. They are kept for the life of the process, since a stack costs more than a small kernel.
class Fibers {
 public:
  static constexpr int kHost = -1;  // whoever called in from outside

  explicit Fibers(void (*body)()) : body_(body), fibers_(1) {}

  void reserve(int count) {
    for (auto index = fibers_.size() - 1; std::cmp_less(index, count); ++index) {
      const SkewedStack stack(index % 16 * 256);
      const auto start = [this](boost::context::fiber&& from) {
        resumed(std::move(from));
        body_();
        return boost::context::fiber();
      };
      fibers_.push_back({.parked = {std::allocator_arg, stack, start},
                         .stack_bottom = static_cast<char*>(stack.context.sp) - stack.context.size,
                         .stack_size = stack.context.size,
                         .thread = with_thread_sanitizer() ? __tsan_create_fiber(0) : nullptr});
    }
  }

  void switch_to(int index) {
    previous_ = std::exchange(running_, index);
    Fiber& from = fiber(previous_);
    Fiber& to = fiber(index);
    if (with_address_sanitizer()) {
      __sanitizer_start_switch_fiber(&from.fake_stack, to.stack_bottom, to.stack_size);
    }
    if (with_thread_sanitizer()) {
      from.thread = __tsan_get_current_fiber();
      __tsan_switch_to_fiber(to.thread, __tsan_switch_to_fiber_no_sync);
    }
    resumed(std::move(to.parked).resume());
  }

 private:
  struct Fiber {
    boost::context::fiber parked;
    // As the sanitizers know it.
    const void* stack_bottom = nullptr;
    std::size_t stack_size = 0;
    void* fake_stack = nullptr;
    void* thread = nullptr;
  };

  // AddressSanitizer pads every local, and no two share a slot.
  static std::size_t stack_bytes() {
    return std::size_t{1024} * (with_address_sanitizer() ? 1024 : 128);
  }

  // Stacks that all began at a page boundary would compete for the same few cache sets.
  struct SkewedStack {
    explicit SkewedStack(std::size_t skew)
        : context(boost::context::protected_fixedsize_stack(stack_bytes()).allocate()) {
      context.sp = static_cast<char*>(context.sp) - skew;
      context.size -= skew;
    }
    boost::context::stack_context allocate() const { return context; }
    void deallocate(boost::context::stack_context& /*stack*/) const {}  // no fiber ends

    boost::context::stack_context context;
  };

  Fiber& fiber(int index) { return fibers_[index - kHost]; }

  void resumed(boost::context::fiber&& previous) {
    Fiber& from = fiber(previous_);
    from.parked = std::move(previous);
    if (with_address_sanitizer()) {
      __sanitizer_finish_switch_fiber(fiber(running_).fake_stack, &from.stack_bottom,
                                      &from.stack_size);
    }
  }

  void (*body_)();
  std::vector<Fiber> fibers_;
  int running_ = kHost;
  int previous_ = kHost;
};

}  // namespace moegraph::emulator
