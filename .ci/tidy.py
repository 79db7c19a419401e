"""Runs clang-tidy once on each of the project's sources in a configured build folder.

Most of its time goes to the headers, so sources with the same flags are read as one, in batches.
"""

import argparse
import itertools
import json
import shlex
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def host_commands(build: Path) -> dict[Path, dict[str, str]]:
    """One command a source. clang cannot parse CUDA 13, so a .cu file gets the emulator's."""
    commands = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        source = Path(entry["file"]).resolve()
        is_ours = source.is_relative_to(ROOT) and not source.is_relative_to(build)
        if is_ours and "site-packages" not in source.parts and " -x cu " not in entry["command"]:
            commands[source] = entry
    return commands


def gcc_compatibility(command: str) -> list[str]:
    """What clang needs to follow a g++ command: g++'s omp.h, less an attribute that clang lacks."""
    query = [shlex.split(command)[0], "-print-file-name=include"]
    include = subprocess.check_output(query, text=True).strip()
    return [f"-idirafter{include}", "-D__malloc__(deallocator)=", "-Wno-error"]


def flags_of(entry: dict[str, str]) -> tuple[str, ...]:
    words = shlex.split(entry["command"])
    return tuple(words[1 : words.index("-o")])


def batches(
    sources: list[Path], flags: dict[Path, tuple[str, ...]], size: int
) -> Iterator[list[Path]]:
    for _, group in itertools.groupby(sorted(sources, key=flags.__getitem__), flags.__getitem__):
        alike = list(group)
        yield from (alike[start : start + size] for start in range(0, len(alike), size))


def run_tidy(batch: list[Path], flags: list[str]) -> subprocess.CompletedProcess[str]:
    included = [f"--include={source}" for source in batch[:-1]]
    command = ["clang-tidy-19", "--quiet", str(batch[-1]), "--", "-xc++", *flags, *included]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("files", type=Path, nargs="*", help="default: all")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--batch", type=int, default=1, help="the most sources to read as one")
    arguments = parser.parse_args()

    commands = host_commands(arguments.build.resolve())
    sources = [file.resolve() for file in arguments.files] or list(commands)
    if not sources:
        parser.error(f"{arguments.build} compiles none of the project's sources")
    if unknown := [str(source) for source in sources if source not in commands]:
        parser.error(f"{arguments.build} does not compile {', '.join(unknown)}")
    extra = gcc_compatibility(commands[sources[0]]["command"])
    flags = {source: flags_of(commands[source]) for source in sources}

    def count_clean(batch: list[Path]) -> int:
        """Halves a batch that fails: the cause may only be that two sources define one name."""
        result = run_tidy(batch, [*flags[batch[0]], *extra])
        if result.returncode == 0:
            return len(batch)
        if half := len(batch) // 2:
            return count_clean(batch[:half]) + count_clean(batch[half:])
        print(result.stdout, result.stderr, sep="", end="", flush=True)
        return 0

    with ThreadPoolExecutor(arguments.jobs) as pool:
        clean = sum(pool.map(count_clean, batches(sources, flags, arguments.batch)))

    print(f"clang-tidy: {clean} of {len(sources)} sources are clean")
    return 0 if clean == len(sources) else 1


if __name__ == "__main__":
    sys.exit(main())
