// Gives torch's CUDA operators values. Each runs its real host code, with its checks, allocations
// and waits, but its kernels compute nothing. So if it launched one, its CPU kernel is queued, on
// views of the same addresses.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <c10/core/InferenceMode.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/util/ScopeExit.h>

#include <string>

#include "machine.h"
#include "special_cases.h"
#include "values.h"

namespace moegraph::standin {
namespace {

using c10::DispatchKey;
using c10::OperatorHandle;

// Hides what the stand-in does from the thread's modes, autocast, autograd and profiler.
struct Unseen {
  c10::InferenceMode inference;
  c10::impl::ForceDispatchKeyGuard keys{c10::DispatchKeySet(DispatchKey::BackendSelect),
                                        c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                            c10::default_excluded_set | c10::python_ks};
  at::DisableRecordFunctionGuard profiler;
};

// A CPU generator that is a function of the seed and offset that a CUDA kernel would read.
at::Generator generator_at(const at::PhiloxCudaState& state) {
  const auto read = [&](auto word) { return state.captured_ ? *word.ptr : word.val; };
  const std::uint64_t offset = read(state.offset_) + state.offset_intragraph_;
  const std::string both = std::to_string(read(state.seed_)) + " " + std::to_string(offset);
  return at::detail::createCPUGenerator(std::hash<std::string>()(both));
}

class Wrapper final : public c10::OperatorKernel {
 public:
  explicit Wrapper(const OperatorHandle& op)
      : name_(c10::toString(op.operator_name())),
        original_(op.getComputedKernelForDispatchKey(DispatchKey::CUDA)),
        formula_(kFormulas.contains(name_) ? kFormulas.at(name_) : nullptr),
        in_double_(kInDouble.contains(name_)),
        waits_(kWaiting.contains(name_)),
        generator_at_(op.schema().argumentIndexWithName("generator")) {}

  void operator()(const OperatorHandle& op, c10::DispatchKeySet keys, Values* stack) {
    const Values arguments = torch::jit::last(*stack, op.schema().arguments().size()).vec();
    if (waits_) return run_at_once(op, arguments, stack);
    const auto draw = next_draw(arguments);

    auto& current = emulator::host_thread().op;
    const auto self = std::make_shared<emulator::Operator>(current, name_.c_str());
    if (formula_ != nullptr) {  // its launches may be those of an operator that it calls
      self->superseded = true;
      self->stream = c10::cuda::getCurrentCUDAStream(arguments[0].toTensor().get_device());
    }
    {
      current = self;
      const auto leave = c10::make_scope_exit([&] { current = self->outer; });
      original_.callBoxed(op, keys, stack);
    }
    if (!self->superseded) return;

    const Unseen unseen;
    Freezer freeze;
    const c10::cuda::OptionalCUDAGuard guard(device_of(arguments));
    const auto results = torch::jit::last(*stack, op.schema().returns().size());
    const emulator::Work work =
        emulator::unless_superseded([this, op, draw, in = freeze(arguments),
                                     out = freeze(results)] { compute(op, in, out, draw); });
    const auto submit = [&](emulator::Machine& machine, emulator::StreamState& stream) {
      return machine.submit(stream, work);
    };
    C10_CUDA_CHECK(emulator::Machine::call(self->stream, submit));
  }

 private:
  static std::optional<at::Device> device_of(const Values& arguments) {
    std::optional<at::Device> device;
    for (const IValue& argument : arguments) {
      map_tensors(argument, [&](const Tensor& tensor) {
        if (tensor.is_cuda() && !device) device = tensor.device();
        return tensor;
      });
    }
    return device;
  }

  std::optional<at::PhiloxCudaState> next_draw(const Values& arguments) const {
    if (!generator_at_) return {};
    const c10::cuda::OptionalCUDAGuard guard(device_of(arguments));
    auto* generator = at::get_generator_or_default<at::CUDAGeneratorImpl>(
        arguments[*generator_at_].toOptional<at::Generator>(),
        at::cuda::detail::getDefaultCUDAGenerator());
    const std::scoped_lock lock(generator->mutex_);
    return generator->philox_cuda_state(0);
  }

  void compute(const OperatorHandle& op, Values values, const Values& targets,
               const std::optional<at::PhiloxCudaState>& draw) const try {
    const Unseen unseen;
    if (draw && generator_at_) values[*generator_at_] = generator_at(*draw);
    if (in_double_) {
      for (IValue& each : values) each = converted(each, at::kDouble);
    }
    // The CPU's gather misreads an expanded int32 index, which CUDA's index_select hands it.
    if (name_.starts_with("aten::gather")) values[2] = converted(values[2], at::kLong);
    if (formula_ != nullptr) {
      values = formula_(values);
    } else {
      op.callBoxed(values);
    }
    for (size_t at = 0; at < values.size(); ++at) store(targets[at], values[at]);
  } catch (const c10::Error& error) {
    throw std::runtime_error(name_ + ": " + error.msg().substr(0, 200));
  }

  static void run_at_once(const OperatorHandle& op, const Values& arguments, Values* stack) {
    const at::Device device = device_of(arguments).value_or(at::kCUDA);
    c10::cuda::getCurrentCUDAStream(device.index()).synchronize();
    Values values;
    for (const IValue& each : arguments) {
      values.push_back(map_tensors(each, [&](const Tensor& tensor) {
        TORCH_CHECK(tensor.device() == device, "Expected all tensors to be on the same device");
        return tensor.cpu();
      }));
    }
    op.callBoxed(values);
    torch::jit::drop(*stack, arguments.size());
    for (const IValue& each : values) {
      stack->push_back(map_tensors(each, [&](const Tensor& tensor) { return tensor.to(device); }));
    }
  }

  std::string name_;
  c10::SafeKernelFunction original_;
  Formula formula_;
  bool in_double_;
  bool waits_;
  std::optional<int> generator_at_;
};

struct Silence final : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

}  // namespace

// site/sitecustomize.py calls it, once torch is imported.
extern "C" void wrap_operators() {
  at::globalContext().setUserEnabledCuDNN(false);
  at::globalContext().setSDPUseCuDNN(false);
  Silence silence;  // torch warns of a kernel that is overridden
  const c10::WarningUtils::WarningHandlerGuard guard(&silence);
  auto& dispatcher = c10::Dispatcher::singleton();
  auto* registrations = new std::vector<c10::RegistrationHandleRAII>;
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findSchema(name);
    if (!op || !name.name.starts_with("aten::")) continue;
    if (!op->hasKernelForDispatchKey(DispatchKey::CUDA) && !kAlsoLaunching.contains(name.name)) {
      continue;
    }
    auto kernel = c10::KernelFunction::makeFromBoxedFunctor(std::make_unique<Wrapper>(*op));
    registrations->push_back(
        dispatcher.registerImpl(name, DispatchKey::CUDA, std::move(kernel), {}, {}, "standin"));
  }
}

}  // namespace moegraph::standin
