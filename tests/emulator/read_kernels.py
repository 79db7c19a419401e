"""Prints what nvcc makes of the kernels, as Markdown. These are readings, not timings.

Needs nvcc and cuobjdump (with its nvdisasm) on the path, and no GPU.
"""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
OPERATIONS = ["gate", "route", "align", "experts", "sample", "verify"]
# Those of runtime/cmake/layer.cmake that shape the code.
FLAGS = ["-std=c++20", "-O3", "--fmad=false", "--expt-relaxed-constexpr", "-DMOEGRAPH_WITH_CUDA=1"]
INCLUDES = [f"-I{ROOT / folder}" for folder in ("ops", "ops/include", "runtime/include")]
INSTRUCTION_BYTES = 16


class Loop(NamedTuple):
    """A hot loop, known by an instruction that it runs `marks` times for `elements` elements."""

    name: str
    kernel: str
    mark: str
    marks: int
    elements: int
    avoids: str = "CALL"  # the paths for strided, masked or non-finite rows


WIDE_LOAD = r"\bLDG?\.E\.128"
LOOPS = [
    Loop("first pass", "sample", r"REDUX\.MAX", 5, 40, r"CALL|MUFU\.EX2|LDG?\.E\.U8"),
    Loop("first pass with quick masses", "sample", r"MUFU\.EX2", 40, 40, r"CALL|LDG?\.E\.U8"),
    Loop("test of one candidate", "sample", r"MUFU\.EX2", 24, 24),
    Loop("exact masses", "sample", r"F2I\.U64\.TRUNC", 24, 24),
]


def run(*command: str | Path) -> str:
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode != 0:
        sys.exit(done.stdout)
    return done.stdout


def short_name(symbol: str) -> str:
    declaration = run("c++filt", symbol).replace("moegraph::detail::", "")
    found = re.search(r"(\w+)_kernel(?:<(.*?) ?>)?\(", declaration)
    return " ".join(filter(None, found.groups())) if found else symbol


def instructions_by_kernel(cubin: Path) -> dict[str, list[str]]:
    _, *parts = re.split(r"Function : (\S+)", run("cuobjdump", "-sass", cubin))
    return {
        symbol: re.findall(r"/\*[0-9a-f]{4,}\*/\s+(.*?)\s*;", text)
        for symbol, text in zip(parts[::2], parts[1::2], strict=True)
    }


def branch_target(instruction: str) -> int | None:
    found = re.search(r"\bBRA\b.*0x([0-9a-f]+)$", instruction)
    return int(found[1], 16) // INSTRUCTION_BYTES if found else None


def iteration_lengths(code: list[str], loop: Loop) -> Iterator[int]:
    """For each innermost loop with the marks, the shortest way round that passes them all."""
    last_end = -1
    for end, back in enumerate(code):
        start = branch_target(back)
        if start is None or not last_end < start <= end:
            continue
        best = {start: (0, 0)}  # marks passed, negated, and instructions run
        for at in range(start, end + 1):
            if at not in best or re.search(loop.avoids, code[at]):
                continue
            cost = (best[at][0] - bool(re.search(loop.mark, code[at])), best[at][1] + 1)
            target = branch_target(code[at])
            falls = at == end or not re.match(r"BRA 0x|EXIT|RET", code[at])
            for following in (at + 1 if falls else None, target):
                if following is not None and following > at:
                    best[following] = min(best.get(following, cost), cost)
        marks, length = best.get(end + 1, (0, 0))
        if -marks == loop.marks:
            last_end = end
            yield length


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("operations", nargs="*", default=OPERATIONS, help="folders of ops/")
    parser.add_argument("--architecture", default="sm_90")
    arguments = parser.parse_args()
    for tool in ("nvcc", "cuobjdump", "nvdisasm", "c++filt"):
        if not shutil.which(tool):
            sys.exit(f"{tool} is not on the path")

    print("| Kernel | Registers | Spilled bytes | Code, KiB | 16-byte loads |\n" + "|---" * 5 + "|")
    kernels = {}
    for operation in arguments.operations:
        with tempfile.TemporaryDirectory() as folder:
            cubin = Path(folder) / "kernels.cubin"
            (source,) = (ROOT / "ops" / operation).rglob("*.cu")
            target = f"-arch={arguments.architecture}"
            log = run(
                "nvcc", *FLAGS, *INCLUDES, target, "-cubin", "-Xptxas=-v", source, "-o", cubin
            )
            for symbol, code in instructions_by_kernel(cubin).items():
                report = log.split(f"entry function '{symbol}'")[1].split("entry function")[0]
                registers = re.findall(r"Used (\d+) registers", report)[0]
                spilled = sum(map(int, re.findall(r"(\d+) bytes spill stores", report)))
                size = len(code) * INSTRUCTION_BYTES // 1024
                wide = sum(bool(re.search(WIDE_LOAD, line)) for line in code)
                kernels[name := short_name(symbol)] = code
                print(f"| `{name}` | {registers} | {spilled} | {size} | {wide} |", flush=True)

    print("\n| Kernel | Loop | Instructions an element |\n|---|---|---|")
    for loop in LOOPS:
        if loop.kernel in kernels:
            lengths = iteration_lengths(kernels[loop.kernel], loop)
            shown = ", ".join(f"{length / loop.elements:.1f}" for length in lengths)
            print(f"| `{loop.kernel}` | {loop.name} | {shown or 'not found'} |")


if __name__ == "__main__":
    main()
