#include "moegraph/backend.h"

#include "errors.h"

namespace moegraph {

Backend::Turn::Turn(Backend& backend) : backend_(backend), lock_(backend.mutex_) {
  if (backend_.busy_) {
    detail::refuse("a step was called or reset from within itself, or from one sharing its pool");
  }
  backend_.busy_ = true;
}

}  // namespace moegraph
