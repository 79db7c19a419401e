"""What the machine is, and what it can do at best."""

import ctypes
import importlib.metadata
import os
import platform
import re
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd import profiler_legacy
from torch.utils._pytree import tree_leaves

from moegraph.tools.bench.c_loops import compiled
from moegraph.tools.bench.cases import Missing, Run, Setup
from moegraph.tools.bench.timing import Stopwatch

_PACKAGES = (
    "moegraph",
    "torch",
    "triton",
    "transformers",
    "flashinfer-python",
    "sglang",
    "vllm",
    "breakable-cuda-graphs",
    "llama-cpp-python",
)
# Some cores read several runs of memory at once faster than one, and torch's reductions read one.
_READER = """
#include <stdint.h>
// As wide as the processor's own. The compiler would keep a wider one in memory.
typedef uint64_t Vector __attribute__((vector_size(__BIGGEST_ALIGNMENT__)));
enum { kVectorsPerLine = 64 / sizeof(Vector), kLanes = sizeof(Vector) / 8 };

uint64_t read_all(const Vector (*data)[kVectorsPerLine], int64_t lines, int threads) {
  const int64_t run = lines / 8 / threads;
  uint64_t result = 0;
#pragma omp parallel for num_threads(threads) reduction(^ : result)
  for (int thread = 0; thread < threads; ++thread) {
    Vector seen = {0};
    for (int64_t line = 0; line < run; ++line) {
      for (int at = 8 * thread; at < 8 * thread + 8; ++at) {
        for (int part = 0; part < kVectorsPerLine; ++part) seen ^= data[at * run + line][part];
      }
    }
    for (int lane = 0; lane < kLanes; ++lane) result ^= seen[lane];
  }
  return result;
}
"""


class Floor(NamedTuple):
    bytes_per_second: float
    launch_seconds: float
    reading: tuple[Run, Tensor] | None = None  # on a CPU: the fastest reader, and what it read

    def seconds(self, bytes_moved: int) -> float:
        return max(bytes_moved / self.bytes_per_second, self.launch_seconds)


def measure_floor(device: torch.device, stopwatch: Stopwatch, size: int = 512 << 20) -> Floor:
    """From the fastest way to copy or to read `size` bytes, and from zeroing one element."""
    source = torch.ones(size // 4, device=device)
    copy = stopwatch.median(torch.empty_like(source).copy_, [source])
    ways = readers(device)  # They take turns, since a shared host's bandwidth drifts.
    works = [stopwatch.work(way, [source], replayed=True) for way in ways]
    reads = dict(zip(ways, stopwatch.medians(works), strict=True))
    fastest = min(reads, key=reads.__getitem__)
    launch = stopwatch.median(Tensor.zero_, [source.new_empty(1)])
    reading = (fastest, source) if source.is_cpu else None
    return Floor(max(2 * size / copy, size / reads[fastest]), launch, reading)


def readers(device: torch.device) -> list[Run]:
    """Each reads all of a tensor once, with torch's count of threads."""
    found: list[Run] = [torch.sum, torch.amax]
    if device.type == "cpu":
        with suppress(Missing):
            read = compiled(_READER, "-fopenmp").read_all
            read.restype = ctypes.c_uint64
            read.argtypes = ctypes.c_void_p, ctypes.c_int64, ctypes.c_int
            found.append(lambda x: read(x.data_ptr(), x.nbytes // 64, torch.get_num_threads()))
    return found


def workspace_bytes(run: Run, argument: Tensor) -> int:
    """What one call asks of torch's allocator, less its results."""
    if argument.is_cuda:
        total = "requested_bytes.all.allocated"
        before = torch.cuda.memory_stats(argument.device)[total]
        result = run(argument)
        allocated = torch.cuda.memory_stats(argument.device)[total] - before
    else:
        # The profiler that lists each allocation, and needs no Kineto, which starts slowly.
        config = profiler_legacy.profile(profile_memory=True).config()  # type: ignore[no-untyped-call]
        torch._C._autograd._enable_profiler_legacy(config)
        try:
            result = run(argument)
        finally:
            threads = torch._C._autograd._disable_profiler_legacy()
        allocated = sum(max(event.cpu_memory_usage(), 0) for events in threads for event in events)
    storages = [leaf.untyped_storage() for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
    return int(allocated) - sum({one.data_ptr(): one.nbytes() for one in storages}.values())


def describe(setup: Setup) -> dict[str, str]:
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = found[1] if found else platform.machine()
    cores, vectors = len(os.sched_getaffinity(0)), torch.backends.cpu.get_cpu_capability()
    facts = {"processor": f"{processor}, {cores} cores, {vectors}"}
    if setup.on_gpu:
        facts["GPU"] = f"{torch.cuda.get_device_name(setup.device)}, CUDA {torch.version.cuda}"
    versions = [f"Python {platform.python_version()}"]
    for package in _PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{package} {importlib.metadata.version(package)}")
    return facts | {
        "device": setup.device.type,
        "threads": str(torch.get_num_threads()),
        "dtype": str(setup.dtype).removeprefix("torch."),
        "versions": ", ".join(versions),
        "commit": os.environ.get("MOEGRAPH_COMMIT") or _commit(),
        "load average at the start": f"{os.getloadavg()[0]:.1f}",
        "real logits": setup.model,
    }


def _commit() -> str:
    def git(*words: str) -> str:
        return subprocess.check_output(
            ["git", *words], cwd=Path(__file__).parent, stderr=subprocess.DEVNULL, text=True
        ).strip()

    try:
        git("ls-files", "--error-unmatch", "../__init__.py")  # not installed within another's tree
        return git("describe", "--always", "--dirty")
    except (OSError, subprocess.CalledProcessError):
        return "unknown"
