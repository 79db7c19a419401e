"""Runs clang-tidy once on each of the project's sources in a configured build folder."""

import argparse
import json
import shlex
import subprocess
import sys
import tempfile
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


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("files", type=Path, nargs="*", help="default: all")
    parser.add_argument("--jobs", type=int, default=1)
    arguments = parser.parse_args()

    commands = host_commands(arguments.build.resolve())
    sources = [file.resolve() for file in arguments.files] or list(commands)
    if not sources:
        parser.error(f"{arguments.build} compiles none of the project's sources")
    if unknown := [str(source) for source in sources if source not in commands]:
        parser.error(f"{arguments.build} does not compile {', '.join(unknown)}")
    extra = [f"--extra-arg={flag}" for flag in gcc_compatibility(commands[sources[0]]["command"])]

    with tempfile.TemporaryDirectory() as database:
        Path(database, "compile_commands.json").write_text(json.dumps(list(commands.values())))

        def passes(source: Path) -> bool:
            command = ["clang-tidy-19", "--quiet", "-p", database, *extra, str(source)]
            result = subprocess.run(command, capture_output=True, text=True, check=False)
            if result.returncode != 0:
                print(result.stdout, result.stderr, sep="", end="", flush=True)
            return result.returncode == 0

        with ThreadPoolExecutor(arguments.jobs) as pool:
            clean = sum(pool.map(passes, sources))

    print(f"clang-tidy: {clean} of {len(sources)} sources are clean")
    return 0 if clean == len(sources) else 1


if __name__ == "__main__":
    sys.exit(main())
