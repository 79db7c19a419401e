"""The versions, GPUs and engines of this installation."""

import platform
from importlib import metadata
from typing import NamedTuple

import torch

from moegraph import _native

_ENGINES = ("transformers", "vllm", "sglang")


class Gpu(NamedTuple):
    device: torch.device
    name: str
    obstacle: str | None  # why the kernels cannot run on it, with the remedy


def gpus() -> list[Gpu]:
    """Those that torch sees."""
    found = []
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        major, minor = torch.cuda.get_device_capability(index)
        name = f"{torch.cuda.get_device_name(index)}, sm_{major}{minor}"
        found.append(Gpu(torch.device("cuda", index), name, _obstacle(index)))
    return found


def describe(gpus: list[Gpu]) -> list[tuple[str, str]]:
    """Labelled lines."""
    support = _native.gpu_support()
    torch_build = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "for the CPU only"
    built_for = ", ".join(f"sm_{architecture}" for architecture in support.architectures)
    kernels = f"{built_for}, by CUDA {_cuda(support.toolkit_version)}" if built_for else "none"
    driver = f"for CUDA {_cuda(support.driver_version)}" if support.driver_version else "none found"
    return [
        ("moegraph", _version("moegraph")),
        ("Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"),
        ("torch", f"{torch.__version__}, {torch_build}"),
        ("CPU kernels", f"{_native.simd_target()}, threads: {torch.get_num_threads()}"),
        ("GPU kernels", kernels),
        ("driver", driver if _native.WITH_CUDA else "not looked for"),
        *((str(gpu.device), ". ".join(filter(None, (gpu.name, gpu.obstacle)))) for gpu in gpus),
        *([] if gpus else [("GPU", f"none usable. {_why_no_gpu()}")]),
        *((engine, _version(engine)) for engine in _ENGINES),
    ]


def _obstacle(index: int) -> str | None:
    try:
        _native.require_gpu(index)
    except (RuntimeError, ValueError) as error:
        return str(error)
    return None


def _why_no_gpu() -> str:
    if obstacle := _obstacle(0):
        return obstacle
    if torch.version.cuda is None:
        return "moegraph finds one, but this torch cannot use it: install a CUDA build of torch."
    return "moegraph finds one, but torch does not: install a torch that suits the driver."


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _cuda(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"
