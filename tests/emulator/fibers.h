#pragma once

#include <boost/context/fiber.hpp>
#include <boost/context/protected_fixedsize_stack.hpp>
#include <cstddef>
#include <utility>
#include <vector>

namespace moegraph::emulator {

// Numbered fibers that all run `body`, which never returns, and hand control straight to each
// other. They are kept for the life of the process, since a stack costs more than a small kernel.
class Fibers {
 public:
  static constexpr int kHost = -1;  // whoever called in from outside

  explicit Fibers(void (*body)()) : body_(body), parked_(1) {}

  void reserve(int count) {
    for (auto index = parked_.size() - 1; std::cmp_less(index, count); ++index) {
      parked_.emplace_back(std::allocator_arg, SkewedStack{index % 16 * 256},
                           [this](boost::context::fiber&& from) {
                             parked(previous_) = std::move(from);
                             body_();
                             return boost::context::fiber();
                           });
    }
  }

  void switch_to(int index) {
    previous_ = std::exchange(running_, index);
    boost::context::fiber from = std::move(parked(index)).resume();
    parked(previous_) = std::move(from);
  }

 private:
  // Stacks that all began at a page boundary would compete for the same few cache sets.
  struct SkewedStack {
    std::size_t skew;
    boost::context::protected_fixedsize_stack pages{std::size_t{128} * 1024};

    boost::context::stack_context allocate() {
      boost::context::stack_context stack = pages.allocate();
      stack.sp = static_cast<char*>(stack.sp) - skew;
      stack.size -= skew;
      return stack;
    }
    void deallocate(boost::context::stack_context& stack) { pages.deallocate(stack); }
  };

  boost::context::fiber& parked(int index) { return parked_[index - kHost]; }

  void (*body_)();
  std::vector<boost::context::fiber> parked_;
  int running_ = kHost;
  int previous_ = kHost;
};

}  // namespace moegraph::emulator
