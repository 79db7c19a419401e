// `follow` reports the calls, lines and returns of a function.
//
// sys.settrace would do, but for two things. It calls Python for each of the many frames that are
// of no interest. And after each event it writes a frame's variables back, which undoes what
// another thread has meanwhile stored in a closure.

#include <cstdint>
#include <unordered_map>
#include <vector>

#include "bindings.h"

namespace moegraph::python {
namespace {

enum class Interest : std::uint8_t { kLines, kCallees, kNothing };

// This thread's trace function, for as long as it lives.
class Follower {
 public:
  explicit Follower(nb::handle listener)
      : listener_(listener),
        outer_function_(PyThreadState_Get()->c_tracefunc),
        outer_object_(nb::borrow(PyThreadState_Get()->c_traceobj)) {
    PyEval_SetTrace(&trace, nb::capsule(this).ptr());
  }
  ~Follower() {
    const nb::error_scope pending_error;
    if (!is_displaced()) PyEval_SetTrace(outer_function_, outer_object_.ptr());
  }
  Follower(const Follower&) = delete;
  Follower& operator=(const Follower&) = delete;

  // As by `breakpoint()`.
  static bool is_displaced() { return PyThreadState_Get()->c_tracefunc != &trace; }

 private:
  struct Code {
    nb::object object;  // held, or another could take its address
    Interest interest;
  };

  static int trace(PyObject* capsule, PyFrameObject* frame, int event, PyObject* value) try {
    auto& self = *static_cast<Follower*>(nb::borrow<nb::capsule>(capsule).data());
    self.on(event, frame, value);
    if (self.outer_function_ == nullptr) return 0;
    return self.outer_function_(self.outer_object_.ptr(), frame, event, value);
  } catch (nb::python_error& error) {
    error.restore();
    return -1;
  }

  void on(int event, PyFrameObject* frame, PyObject* value) {
    const nb::handle handle(reinterpret_cast<PyObject*>(frame));
    if (event == PyTrace_CALL) {
      const bool is_hidden = !frames_.empty() && frames_.back() == Interest::kNothing;
      frames_.push_back(is_hidden ? Interest::kNothing : interest_in(frame));
      if (frames_.back() == Interest::kLines) listener_.attr("on_call")(handle);
    } else if (event == PyTrace_RETURN && !frames_.empty()) {
      const Interest interest = frames_.back();
      frames_.pop_back();
      if (interest != Interest::kLines) return;
      listener_.attr("on_return")(handle, nb::handle(value != nullptr ? value : Py_None));
    } else if (event == PyTrace_LINE && !frames_.empty() && frames_.back() == Interest::kLines) {
      listener_.attr("on_line")(handle);
    }
  }

  Interest interest_in(PyFrameObject* frame) {
    const nb::object code = nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
    auto found = codes_.find(code.ptr());
    if (found == codes_.end()) {
      const nb::handle handle(reinterpret_cast<PyObject*>(frame));
      const auto interest = nb::cast<Interest>(listener_.attr("interest_in")(handle));
      found = codes_.emplace(code.ptr(), Code{code, interest}).first;
    }
    return found->second.interest;
  }

  nb::handle listener_;
  Py_tracefunc outer_function_;  // a debugger's or a coverage tool's
  nb::object outer_object_;
  std::vector<Interest> frames_;
  std::unordered_map<PyObject*, Code> codes_;
};

// Any trace function halves the speed of Python, also of the code in which it takes no interest.
class Pause {
 public:
  Pause() { PyThreadState_EnterTracing(PyThreadState_Get()); }
  ~Pause() { PyThreadState_LeaveTracing(PyThreadState_Get()); }
  Pause(const Pause&) = delete;
  Pause& operator=(const Pause&) = delete;
};

}  // namespace

void bind_follow(nb::module_& module) {
  nb::enum_<Interest>(module, "Interest")
      .value("LINES", Interest::kLines)
      .value("CALLEES", Interest::kCallees)
      .value("NOTHING", Interest::kNothing);
  module.def("follow", [](nb::handle listener, const nb::callable& function) {
    const Follower follower(listener);
    nb::object result = function();
    listener.attr("was_displaced") = Follower::is_displaced();
    return result;
  });
  module.def("unfollowed", [](const nb::callable& function, const nb::args& arguments) {
    const Pause pause;
    return function(*arguments);
  });
}

}  // namespace moegraph::python
