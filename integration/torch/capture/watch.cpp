// `Watch` remembers Python state and tells whether it is still the same. It runs before every
// replay, so it compares flat lists of identities.

#include <algorithm>
#include <bit>
#include <cstdint>
#include <utility>
#include <vector>

#include "bindings.h"
#include "places.h"

namespace moegraph::python {
namespace {

// Whether rebinding a name from one to the other changes nothing. 1, 1.0 and True differ.
bool are_equal_constants(PyObject* first, PyObject* second) {
  if (first == second) return true;
  if (first == nullptr || second == nullptr || Py_TYPE(first) != Py_TYPE(second)) return false;
  if (PyFloat_CheckExact(first)) {
    return std::bit_cast<std::uint64_t>(PyFloat_AS_DOUBLE(first)) ==
           std::bit_cast<std::uint64_t>(PyFloat_AS_DOUBLE(second));
  }
  if (PyLong_CheckExact(first) || PyUnicode_CheckExact(first) || PyBytes_CheckExact(first)) {
    return PyObject_RichCompareBool(first, second, Py_EQ) == 1;
  }
  const auto items = [](PyObject* tuple) {
    return std::span(PySequence_Fast_ITEMS(tuple), PyTuple_GET_SIZE(tuple));
  };
  return PyTuple_Check(first) &&
         std::ranges::equal(items(first), items(second), are_equal_constants);
}

// Null if it has died. Anything but a weak reference stands for itself.
PyObject* target_of(PyObject* reference) {
  if (!PyWeakref_CheckRefExact(reference)) return reference;
  PyObject* target = reinterpret_cast<PyWeakReference*>(reference)->wr_object;
  return target == Py_None ? nullptr : target;
}

// Python 3.11 stamps a dict anew with each change. Later releases give 0, which matches nothing.
std::uint64_t version_of([[maybe_unused]] PyObject* dict) {
#if PY_VERSION_HEX < 0x030C0000
  return reinterpret_cast<PyDictObject*>(dict)->ma_version_tag;
#else
  return 0;
#endif
}

// A value as it was. Null stands for one that was absent.
struct Seen {
  PyObject* object = nullptr;
  PyObject* weak = nullptr;  // if set, `object` may have died, and its address be another's

  bool is(PyObject* now) const {
    if (weak != nullptr) return now == object && target_of(weak) == object;
    return are_equal_constants(object, now);
  }
};

// A dict, or the attributes of an object or a class.
struct Table {
  struct Entry {
    PyObject* key;
    Seen value;
    PyObject* name;
  };

  PyObject* owner;
  PyObject* part;  // None for `owner` as a dict, "" for its attributes, else the one that is a dict
  Seen type;
  std::uint64_t version = 0;
  std::vector<Entry> entries;
  PyObject* ignored;  // None, or the keys to leave out when all others are watched, in order
  std::vector<Seen> all;
  PyObject* name;

  nb::object dict() const {
    PyObject* object = target_of(owner);
    if (object == nullptr || part == Py_None) return nb::borrow(object);
    nb::object attributes = PyType_Check(object)
                                ? nb::borrow(reinterpret_cast<PyTypeObject*>(object)->tp_dict)
                                : nb::steal(PyObject_GenericGetDict(object, nullptr));
    if (!attributes.is_valid()) PyErr_Clear();
    if (!attributes.is_valid() || PyUnicode_GET_LENGTH(part) == 0) return attributes;
    PyObject* inner = PyDict_GetItem(attributes.ptr(), part);
    return inner != nullptr && PyDict_Check(inner) ? nb::borrow(inner) : nb::object();
  }

  template <class Visit>
  bool all_of(PyObject* dict, const Visit& visit) const {
    PyObject *key = nullptr, *value = nullptr;
    for (Py_ssize_t at = 0; PyDict_Next(dict, &at, &key, &value) != 0;) {
      if (PySet_GET_SIZE(ignored) > 0 && PySet_Contains(ignored, key) == 1) continue;
      if (!visit(key) || !visit(value)) return false;
    }
    return true;
  }

  PyObject* first_change() {
    const nb::object now = dict();
    if (!now.is_valid() || !type.is(reinterpret_cast<PyObject*>(Py_TYPE(target_of(owner))))) {
      return name;
    }
    const std::uint64_t stamp = version_of(now.ptr());
    if (stamp != 0 && stamp == version) return nullptr;
    for (const Entry& entry : entries) {
      if (!entry.value.is(PyDict_GetItem(now.ptr(), entry.key))) return entry.name;
    }
    auto next = all.begin();
    const auto matches = [&](PyObject* item) { return next != all.end() && (next++)->is(item); };
    if (ignored != Py_None && !(all_of(now.ptr(), matches) && next == all.end())) return name;
    version = stamp;
    return nullptr;
  }
};

// The items of a list, a set or a deque.
struct Items {
  PyObject* container;
  std::vector<Seen> items;
  PyObject* name;

  nb::object as_sequence() const {
    PyObject* sequence =
        PyList_Check(container) ? Py_NewRef(container) : PySequence_Tuple(container);
    if (sequence == nullptr) throw nb::python_error();
    return nb::steal(sequence);
  }

  static std::span<PyObject*> items_of(nb::handle sequence) {
    return {PySequence_Fast_ITEMS(sequence.ptr()),
            static_cast<std::size_t>(PySequence_Fast_GET_SIZE(sequence.ptr()))};
  }

  PyObject* first_change() const {
    return std::ranges::equal(items, items_of(as_sequence()), &Seen::is) ? nullptr : name;
  }
};

// The result of a call that has no effects.
struct Probe {
  PyObject* function;
  PyObject* arguments;
  Seen result;
  PyObject* name;

  nb::object call() const {
    PyObject* now = PyObject_Call(function, arguments, nullptr);
    if (now == nullptr && PyErr_ExceptionMatches(PyExc_Exception) == 0) throw nb::python_error();
    if (now == nullptr) PyErr_Clear();  // the value is absent
    return nb::steal(now);
  }

  PyObject* first_change() const { return result.is(call().ptr()) ? nullptr : name; }
};

// The contents of a closure's cell.
struct Cell {
  PyObject* cell;
  Seen contents;
  PyObject* name;

  PyObject* first_change() const { return contents.is(PyCell_GET(cell)) ? nullptr : name; }
};

// The address and layout of a tensor.
struct TensorPlace {
  PyObject* reference;
  std::span<const std::int64_t> words;  // none if it had died
  PyObject* name;

  PyObject* first_change() const {
    PyObject* tensor = target_of(reference);
    return (tensor == nullptr ? words.empty() : is_at(tensor, words)) ? nullptr : name;
  }
};

class Watch {
 public:
  Watch(const nb::list& tables, const nb::list& containers, const nb::list& cells,
        const nb::list& probes, const nb::list& tensors) {
    for (const nb::handle each : tables) add_table(each);
    for (const nb::handle each : containers) {
      Items items{keep(each[0]), {}, keep(each[1])};
      const nb::object sequence = items.as_sequence();
      for (PyObject* item : Items::items_of(sequence)) items.items.push_back(see(item));
      containers_.push_back(std::move(items));
    }
    for (const nb::handle each : probes) {
      Probe probe{keep(each[0]), keep(nb::cast<nb::tuple>(each[1])), {}, keep(each[2])};
      probe.result = see(probe.call().ptr());
      probes_.push_back(probe);
    }
    for (const nb::handle each : cells) {
      PyObject* cell = keep(each[0]);
      if (PyCell_Check(cell) == 0) throw nb::type_error("expected a cell");
      cells_.push_back({cell, see(PyCell_GET(cell)), keep(each[1])});
    }
    add_tensors(tensors);
    list_lines();
  }

  nb::object first_change() {
    for (const void* line : lines_) __builtin_prefetch(line, 0, 2);
    PyObject* name = nullptr;
    const auto find_in = [&](auto& list) {
      return std::ranges::any_of(list, [&](auto& each) { return (name = each.first_change()); });
    };
    const bool found = find_in(tables_) || find_in(containers_) || find_in(cells_) ||
                       find_in(probes_) || find_in(tensors_);
    return found ? nb::borrow(name) : nb::none();
  }

  int traverse(visitproc visit, void* arg) const {
    for (const nb::object& object : kept_) Py_VISIT(object.ptr());
    return 0;
  }

  void clear() {
    tables_.clear();
    containers_.clear();
    cells_.clear();
    probes_.clear();
    tensors_.clear();
    std::exchange(kept_, {});
  }

 private:
  PyObject* keep(nb::handle object) { return kept_.emplace_back(nb::borrow(object)).ptr(); }

  // Weakly if it can be, so that weights which were replaced do not stay in memory.
  Seen see(PyObject* object) {
    if (object == nullptr) return {};
    if (PyType_SUPPORTS_WEAKREFS(Py_TYPE(object)) == 0) return {keep(object)};
    return {object, keep(nb::weakref(nb::handle(object)))};
  }

  void add_tensors(const nb::list& tensors) {
    std::vector<std::size_t> ends{0};
    for (const nb::handle each : tensors) {
      tensors_.push_back({keep(each[0]), {}, keep(each[1])});
      if (PyObject* tensor = target_of(tensors_.back().reference)) append_place(tensor, words_);
      ends.push_back(words_.size());
    }
    for (std::size_t i = 0; i < tensors_.size(); ++i) {
      tensors_[i].words = std::span(words_).subspan(ends[i], ends[i + 1] - ends[i]);
    }
  }

  // A model's step on a CPU empties the caches, and a check would then wait for each object in
  // turn. These addresses are only prefetched, so they may outlive their objects.
  void list_lines() {
    const auto add = [&](std::initializer_list<const void*> addresses) {
      for (const void* each : addresses) {
        if (each == nullptr) continue;
        lines_.push_back(static_cast<const char*>(each) - std::bit_cast<std::uintptr_t>(each) % 64);
      }
    };
    for (const Table& table : tables_)
      add({table.owner, target_of(table.owner), table.dict().ptr()});
    for (const Probe& probe : probes_) {
      add({probe.arguments, probe.result.object, probe.result.weak});
      for (PyObject* argument : Items::items_of(probe.arguments)) add({argument});
    }
    for (const TensorPlace& each : tensors_) {
      PyObject* tensor = target_of(each.reference);
      const std::optional<Place> place = tensor != nullptr ? find_place(tensor) : std::nullopt;
      add({each.reference, tensor});
      // The shape lies within torch's own object, whose other fields come before and after it.
      if (place) add({place->shape.data() - 8, place->shape.data(), place->shape.data() + 8});
    }
    std::ranges::sort(lines_);
    lines_.erase(std::ranges::unique(lines_).begin(), lines_.end());
  }

  void add_table(nb::handle spec) {
    Table table{.owner = keep(spec[0]),
                .part = keep(spec[1]),
                .ignored = keep(spec[3]),
                .name = keep(spec[4])};
    const nb::object dict = table.dict();
    if (!dict.is_valid()) return;  // what led to it has changed, and is watched too
    table.type = see(reinterpret_cast<PyObject*>(Py_TYPE(target_of(table.owner))));
    for (const auto [key, name] : nb::cast<nb::dict>(spec[2])) {
      table.entries.push_back({keep(key), see(PyDict_GetItem(dict.ptr(), key.ptr())), keep(name)});
    }
    if (table.ignored != Py_None) {
      table.all_of(dict.ptr(), [&](PyObject* item) {
        table.all.push_back(see(item));
        return true;
      });
    }
    tables_.push_back(std::move(table));
  }

  std::vector<nb::object> kept_;  // owns all that the lists below point to
  std::vector<Table> tables_;
  std::vector<Items> containers_;
  std::vector<Cell> cells_;
  std::vector<Probe> probes_;
  std::vector<TensorPlace> tensors_;
  std::vector<std::int64_t> words_;  // of all of them, in one run
  std::vector<const void*> lines_;   // the cache lines that a check reads
};

}  // namespace

void bind_watch(nb::module_& module) {
  using List = const nb::list&;
  nb::class_<Watch>(module, "Watch", collectable<Watch>())
      .def(nb::init<List, List, List, List, List>())
      .def("first_change", &Watch::first_change);
}

}  // namespace moegraph::python
