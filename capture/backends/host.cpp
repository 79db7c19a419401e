#include <utility>

#include "moegraph/stream_backends.h"

namespace moegraph {
namespace {

class HostSegment final : public Segment {
 public:
  explicit HostSegment(HostStream::Launches launches) : launches_(std::move(launches)) {}

  void launch() override {
    for (const auto& work : launches_) work();
  }

 private:
  HostStream::Launches launches_;
};

}  // namespace

void HostBackend::start_recording() { stream_.begin_recording(); }

std::unique_ptr<Segment> HostBackend::finish_recording() {
  HostStream::Launches launches = stream_.end_recording();
  if (launches.empty()) return nullptr;
  return std::make_unique<HostSegment>(std::move(launches));
}

void HostBackend::discard_recording() { stream_.end_recording(); }

}  // namespace moegraph
