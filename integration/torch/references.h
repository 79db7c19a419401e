#pragma once

#include <nanobind/nanobind.h>

#include <list>
#include <memory>
#include <utility>

namespace moegraph::python {

namespace nb = nanobind;

// To be copied and dropped only with the GIL.
using Reference = std::shared_ptr<PyObject>;

// Every Python object that a manager's C++ side holds, listed for the cycle collector. A model owns
// its step, whose breaks refer back to the model: unseen, that cycle would never be freed.
class References {
 public:
  References() = default;
  References(const References&) = delete;
  References& operator=(const References&) = delete;

  // The result must not outlive this list.
  Reference hold(nb::handle object) {
    const auto entry = objects_.insert(objects_.end(), nb::borrow(object));
    return {object.ptr(), [this, entry](PyObject* /*object*/) {
              // Released last, since that may run any code, the collector included.
              const nb::object released = std::move(*entry);
              objects_.erase(entry);
            }};
  }

  int traverse(visitproc visit, void* arg) const {
    for (const nb::object& object : objects_) Py_VISIT(object.ptr());
    return 0;
  }

 private:
  std::list<nb::object> objects_;
};

// Shows the cycle collector a bound class that has `traverse` and `clear`.
template <class T>
nb::type_slots collectable() {
  const traverseproc traverse = [](PyObject* self, visitproc visit, void* arg) {
    Py_VISIT(Py_TYPE(self));
    return nb::inst_ready(self) ? nb::inst_ptr<T>(self)->traverse(visit, arg) : 0;
  };
  const inquiry clear = [](PyObject* self) {
    if (nb::inst_ready(self)) nb::inst_ptr<T>(self)->clear();
    return 0;
  };
  static const PyType_Slot slots[] = {{Py_tp_traverse, reinterpret_cast<void*>(traverse)},
                                      {Py_tp_clear, reinterpret_cast<void*>(clear)},
                                      {0, nullptr}};
  return nb::type_slots(slots);
}

}  // namespace moegraph::python
