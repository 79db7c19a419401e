#include "fault.h"

#include <fmt/format.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>

#include "emulator/thread.h"
#include "moegraph/detail/format.h"
#include "scheduler.h"

namespace moegraph::emulator {
namespace {

volatile std::sig_atomic_t device_is_working = 0;

// Not async-signal-safe, but the signal is the faulting thread's own and the process is ending.
void on_signal(int signal, siginfo_t* info, void* /*context*/) {
  if (signal != SIGSEGV) fault("a trap: a misaligned access, or an index past an array's bounds");
  const void* address = info->si_addr;
  if (device_is_working == 0 && !whereabouts().empty()) {
    fault(detail::formatted("an access to {} before the wait for earlier grids", address));
  }
  if (device_is_working == 0) {
    fault(detail::formatted("illegal address {} on the host: is it device memory?", address));
  }
  fault(detail::formatted(
      "illegal address {}: out of bounds, freed, on another device, or in the shared memory of a "
      "block that has exited or not yet started",
      address));
}

}  // namespace

void fault(std::string_view what) {
  fmt::print(stderr, "CUDA emulator: {}\n", what);
  if (const std::string where = whereabouts(); !where.empty()) {
    fmt::print(stderr, "  in {}, with MOEGRAPH_EMULATOR_SEED={}\n", where, schedule_seed());
  }
  std::abort();
}

void note_device_working(bool working) { device_is_working = working ? 1 : 0; }

void explain_signals() {
  struct sigaction action{};
  action.sa_sigaction = on_signal;
  action.sa_flags = SA_SIGINFO;
  for (const int signal : {SIGSEGV, SIGILL, SIGTRAP}) sigaction(signal, &action, nullptr);
}

}  // namespace moegraph::emulator
