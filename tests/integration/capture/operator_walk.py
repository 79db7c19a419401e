"""Puts torch's operators into a step on the CPU and on CUDA, and compares the two verdicts.

A script: `operator_walk.py [NAME...]` exits with 1 on a disagreement. The calls are the samples of
torch's OpInfo database, and variants of them that take other paths through CUDA's host code.
"""

import itertools
import re
import sys
import warnings
from collections import Counter
from typing import Any, NamedTuple

import torch
from torch.nn import functional
from torch.testing._internal import common_methods_invocations as opinfo
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import moegraph

CPU, CUDA = torch.device("cpu"), torch.device("cuda:0")
# How many of an operator's samples are tried in each type. Variants are made of the first type's.
DTYPES = {torch.float32: 12, torch.bfloat16: 2, torch.int64: 2, torch.bool: 1, torch.complex64: 1}
LARGE = 4200  # past the sizes at which sorts and searches change their algorithm
POOL = moegraph.Pool()

# "invalid" is a call that torch rejects outside a step too, as it does many of the variants.
SOUND = {"captured", "refused", "refused by the CPU alone", "invalid"}
# The stand-in lacks the libraries that these call: cuFFT, cuSPARSE, and the solvers.
NOT_JUDGED = re.compile(
    r"fft\.i?[hr]?fft[2n]?|i?stft|sparse\..*|cholesky.*|geqrf|(orm)?qr|lu|lu_solve|logdet|.*_lowrank"
    r"|linalg\.(cholesky.*|(slog)?det|eig(vals)?|householder_product|inv.*|ldl_.*|lstsq.*|lu.*"
    r"|matrix_power|qr|solve(_ex)?|tensor(inv|solve))"
)
NOT_JUDGED_IN_COMPLEX = {"dot", "vdot", "inner"}
LIBRARY_ERROR = re.compile("CUBLAS|CUSOLVER|CUFFT|cusparse|cudaErrorNotSupported")
# The CPU's `quantile` tests its argument on the host, and a CPU graph's memory cannot grow.
CPU_IS_STRICTER = {"quantile", "nanquantile", "resize_", "resize_as_"}
UNWRITTEN = re.compile("empty|resize")  # their results hold no values to compare


class HostScalar(NamedTuple):
    """Stands for a 0-d tensor that the step makes on the host."""

    value: Any
    dtype: torch.dtype


class Case(NamedTuple):
    variant: str
    function: Any
    leaves: list
    spec: Any

    def on(self, device):
        """The call, with its tensors on `device` and reached by closure."""

        def place(leaf):
            if isinstance(leaf, torch.Tensor):
                return leaf.to(device, copy=True)
            return device if isinstance(leaf, str | torch.device) and str(leaf) == "cpu" else leaf

        def make(leaf):
            is_scalar = isinstance(leaf, HostScalar)
            return torch.tensor(leaf.value, dtype=leaf.dtype) if is_scalar else leaf

        def call():
            args, kwargs = tree_unflatten(list(map(make, leaves)), self.spec)
            results = tree_leaves(self.function(*args, **kwargs))
            return [returnable(each) for each in results if isinstance(each, torch.Tensor)]

        leaves = list(map(place, self.leaves))
        return call

    def describe(self):
        def show(leaf):
            return f"{leaf.dtype}{list(leaf.shape)}" if isinstance(leaf, torch.Tensor) else leaf

        return str(tree_unflatten(list(map(show, self.leaves)), self.spec))


def returnable(tensor):
    if tensor.dtype == torch.complex32:
        return tensor.to(torch.complex64)
    return tensor.resolve_conj().resolve_neg()


def case_of(function, *args, **kwargs):
    return Case("sample", function, *tree_flatten((args, kwargs)))


def spread(cases, count):
    """Some of the cases, with every form of call before a second of any."""
    forms = {}
    for case in cases:
        form = (
            str(case.spec),
            *(each if isinstance(each, str | bool) else type(each) for each in case.leaves),
        )
        forms.setdefault(form, []).append(case)
    rounds = itertools.zip_longest(
        *(sorted(each, key=size, reverse=True) for each in forms.values())
    )
    return [case for each in rounds for case in each if case is not None][:count]


def size(case):
    return min((each.numel() for each in case.leaves if isinstance(each, torch.Tensor)), default=0)


def with_scalars(case):
    """Each tensor and number in turn as a 0-d tensor, of the host and of the device."""
    is_raw = isinstance(case.function, torch._ops.OpOverload | torch._ops.OpOverloadPacket)
    for at, leaf in enumerate(case.leaves[:6]):
        if isinstance(leaf, torch.Tensor) and leaf.numel():
            scalar = leaf.flatten()[0].clone()
        # torch.ops hides a refusal that arises while it converts a tensor to a number.
        elif type(leaf) in (int, float) and not is_raw:
            scalar = torch.tensor(leaf)
        else:
            continue
        for variant, new in ("device", scalar), ("host", HostScalar(scalar.item(), scalar.dtype)):
            leaves = [*case.leaves[:at], new, *case.leaves[at + 1 :]]
            yield case._replace(variant=f"{variant} scalar", leaves=leaves)


def enlarged(case):
    def grow(leaf):
        if not isinstance(leaf, torch.Tensor) or leaf.dim() == 0 or leaf.numel() == 0:
            return leaf
        return leaf.flatten().repeat(-(-LARGE // leaf.numel()))[:LARGE]

    return case._replace(variant="large", leaves=list(map(grow, case.leaves)))


def in_place(case, method):
    def function(first, *args, **kwargs):
        return method(first.clone(), *args, **kwargs)

    return case._replace(variant=f"{case.variant}, in place", function=function)


def cases_of(info):
    dtypes = [each for each in DTYPES if all(info.supports_dtype(each, d) for d in ("cpu", "cuda"))]
    for dtype in dtypes:
        if dtype.is_complex and info.full_name in NOT_JUDGED_IN_COMPLEX:
            continue
        samples = itertools.islice(info.sample_inputs("cpu", dtype), 200)
        cases = [case_of(info.op, each.input, *each.args, **each.kwargs) for each in samples]
        cases = spread(cases, DTYPES[dtype])
        yield from cases
        if dtype == dtypes[0]:
            variants = [
                each for case in cases[:3] for each in (enlarged(case), *with_scalars(case))
            ]
            yield from variants
            if info.inplace_variant:
                yield from (in_place(each, info.inplace_variant) for each in cases[:3] + variants)


def assign(x, index, value):
    x = x.clone()
    x[index] = value
    return x


def further_cases():
    """Operators and forms of call that OpInfo lacks."""
    x, ids, one = torch.rand(6, 6), torch.tensor([4, 0, 2]), torch.tensor(1)
    many = torch.rand(3, LARGE)
    calls = {
        "assignment": [(assign, x, index, x[0, 0]) for index in (ids, x > 0.5, (ids, one), 2)],
        "indexing": [(torch.ops.aten.index, x, [ids, one])],
        "copy_": [(lambda x, value: x.clone().copy_(value), x, x[0])],
        "select_scatter of a scalar": [(torch.select_scatter, x[0], x[1, 1], 0, 2)],
        "isin of a number": [(torch.isin, 4, torch.arange(count)) for count in (9, 10)],
        "histc in a range": [(torch.histc, x, 4, 0, 1)],
        "arange on a device": [(lambda x: torch.arange(1, 9, 2, device=x.device), x)],
        "randperm": [(lambda n, x: torch.randperm(n, device=x.device), n, x) for n in (9, 40_000)],
        "distributions": [
            *(
                (draw, x)
                for draw in (torch.poisson, torch._standard_gamma, torch._sample_dirichlet)
            ),
            (torch.binomial, x * 9, x),
            (torch.normal, 1.0, x),
            (functional.gumbel_softmax, x),
        ],
        "long rows": [
            *((along, many) for along in (torch.sort, torch.mode, torch.median, torch.nanmedian)),
            *((torch.topk, many, k) for k in (8, LARGE)),
            *((torch.multinomial, many, 3, replacement) for replacement in (False, True)),
            (torch.kthvalue, many, 9),
            (torch.cumsum, many, 1),
        ],
        "one_hot of known width": [(functional.one_hot, ids, 5)],
        "repeat_interleave to a known size": [
            (lambda ids: torch.repeat_interleave(ids, ids, output_size=6), ids)
        ],
    }
    cases = {name: [case_of(*call) for call in each] for name, each in calls.items()}
    return {
        name: [variant for case in each for variant in (case, *with_scalars(case))]
        for name, each in cases.items()
    }


def waits(call):
    torch.cuda.set_sync_debug_mode("error")
    try:
        call()
    except RuntimeError:
        return True
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return False


def seeded(call):
    torch.cuda.synchronize()
    torch.default_generator.manual_seed(0)
    torch.cuda.manual_seed(0)
    return [each.cpu() for each in call()]


def verdict(call, device, compare):
    """Gives "captured", "refused" or what went wrong, and the details."""
    runs = []

    def fn(x):
        runs.append(None)
        return list(map(moegraph.whole, call()))

    step, x = moegraph.graphed(fn, buckets=(1,), pool=POOL), torch.zeros(1, device=device)
    try:
        step(x)
        replayed = seeded(lambda: step(x))
        if compare:
            torch.testing.assert_close(replayed, seeded(call), rtol=0, atol=0, equal_nan=True)
    except moegraph.CaptureError as error:
        outcome = "refused" if len(runs) == 1 else "lost in the recording"
        return outcome, str(error).partition(": ")[2]
    except Exception as error:
        return "failed", repr(error)
    return "captured", ""


def computes_on(call, device):
    """Whether the plain call gives results of a modest size on `device`. It may raise."""
    results = call()
    torch.cuda.synchronize()
    return all(t.device == device and t.numel() < 1 << 20 for t in results)


def judge(name, case):
    """Gives one of SOUND or a fault, and the details of a fault."""
    on_cpu, on_cuda = case.on(CPU), case.on(CUDA)
    try:
        if not computes_on(on_cpu, CPU):
            return "invalid", ""
    except Exception:
        return "invalid", ""
    compare = not UNWRITTEN.search(name)
    cpu, why_cpu = verdict(on_cpu, CPU, compare)
    try:
        if not computes_on(on_cuda, CUDA):
            return "invalid", ""
    except Exception as error:
        if not LIBRARY_ERROR.search(str(error)):
            is_misleading = cpu == "captured" and case.variant == "sample"
            return ("raises on CUDA alone" if is_misleading else "invalid"), str(error)
        is_refused = cpu == verdict(on_cuda, CUDA, compare)[0] == "refused"
        return ("refused" if is_refused else "cannot be judged"), str(error)
    cuda, why_cuda = verdict(on_cuda, CUDA, compare)

    if cpu == cuda == "refused" and size(case) and not waits(on_cuda):
        return "refused, but does not wait", why_cuda
    if cpu == cuda and cpu in SOUND:
        return cpu, ""
    # On the CPU a host scalar looks like any other tensor, so reading it is refused there.
    reads_host_scalar = case.variant.startswith("host scalar") and "on the host" in why_cpu
    if cuda == "captured" and cpu != "failed" and (reads_host_scalar or name in CPU_IS_STRICTER):
        return "refused by the CPU alone", ""
    return f"CPU {cpu}, CUDA {cuda}", why_cuda or why_cpu


def main(names):
    warnings.simplefilter("ignore")
    # OpInfo seeds the generator ahead of a random operator, which a step may not do.
    opinfo.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
    # One live graph keeps the pool, which spares every case the making of a new one.
    anchor = moegraph.graphed(torch.neg, pool=POOL)
    anchor(torch.zeros(1, device=CUDA))

    operators = {info.full_name: cases_of(info) for info in opinfo.op_db} | further_cases()
    counts, not_judged = Counter(), []
    for name in names or operators:
        outcomes, faults = Counter(), {}
        for case in () if NOT_JUDGED.fullmatch(name) else operators[name]:
            outcome, detail = judge(name, case)
            outcomes[outcome] += 1
            if outcome not in SOUND:
                faults.setdefault(outcome, f"{case.variant} {case.describe()}: {detail[:100]!r}")
        for outcome, example in faults.items():
            print(f"{name}: {outcome}: {example}", flush=True)
        counts += outcomes
        if outcomes.keys() <= {"invalid"}:
            not_judged.append(name)
    print(f"Not judged, for want of a library or of a call that both devices take: {not_judged}")
    print(f"{len(names or operators) - len(not_judged)} operators judged. The calls:")
    for outcome, count in counts.most_common():
        print(f"{count:7} {outcome}")
    return 0 if counts.keys() <= SOUND else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
