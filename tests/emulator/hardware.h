#pragma once

#include <cstddef>
#include <vector>

namespace moegraph::emulator {

struct DeviceModel {
  int architecture;  // such as 90

  int multiprocessors() const { return has_clusters() ? 132 : 108; }  // an H100's, an A100's
  bool has_clusters() const { return architecture >= 90; }            // and dependent launch
  int most_shared_bytes() const { return (has_clusters() ? 227 : 163) << 10; }

  // As FlashInfer reports them for an H100.
  int multiprocessors_in_clusters_of(int size) const {
    return size <= 2 ? 132 : size <= 4 ? 120 : 64;
  }
};

struct Hardware {
  std::vector<DeviceModel> devices;
  int driver_version;
  std::size_t memory_bytes;    // of each device
  std::size_t poisoned_bytes;  // at the start of a fresh allocation
  std::size_t queue_depth;     // a stream that has this much work runs it unasked
};

// The C++ tests define it in standalone.cpp, and the stand-in for torch in its devices.cpp.
const Hardware& hardware();

}  // namespace moegraph::emulator
