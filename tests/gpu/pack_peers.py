"""Packs the benchmark's peers that fit into the bundle, from their published wheels.

    pack_peers.py WHEEL_FOLDER ARCHIVE

pack.sh runs it with the GPU machine's version of Python.
"""

import io
import re
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

# What is taken of each wheel, besides its metadata: the paths that start with these expressions.
WHEELS = {
    "breakable_cuda_graphs==0.1.0": [""],
    "flashinfer_python==0.7.8": [
        r"_flashinfer_filelock\.py",
        r"flashinfer/([^/]*$|jit/|trace/)",
        r"flashinfer/data/(cccl|cutlass/include|include|spdlog)/",
        r"flashinfer/data/csrc/(cake_sampling/|[^/]*(sampling|topk|renorm|utils)[^/]*$)",
    ],
    "sglang==1.0.1": [r"sglang/kernels/jit/", r"sglang/(?!multimodal_gen/|test/).*\.py$"],
    # What those import, and a machine with torch and transformers lacks.
    "apache_tvm_ffi==0.1.16": [""],
    "meteorjson==3.13.0": [""],
    "msgspec==0.23.0": [""],
}
# These import all of their package, and with it dependencies that are too large to carry.
EMPTIED = {"flashinfer/__init__.py", "sglang/__init__.py", "sglang/srt/utils/__init__.py"}


def main(folder: Path, destination: Path) -> None:
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"]
    subprocess.run([*download, "--only-binary=:all:", "--dest", folder, *WHEELS], check=True)
    with tarfile.open(destination, "w:xz", preset=1) as archive:
        for requirement, starts in WHEELS.items():
            wanted = re.compile("|".join([*starts, r"[^/]*\.dist-info/"]))
            (path,) = folder.glob(requirement.replace("==", "-") + "-*.whl")
            with zipfile.ZipFile(path) as wheel:
                for name in filter(wanted.match, wheel.namelist()):
                    if name.endswith("/"):
                        continue
                    data = b"" if name in EMPTIED else wheel.read(name)
                    entry = tarfile.TarInfo(name)
                    # A fixed time, or the peers would compile again after each unpacking.
                    entry.size, entry.mtime = len(data), 10**9
                    archive.addfile(entry, io.BytesIO(data))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
