#!/usr/bin/env bash
# Packs what an offline GPU machine needs to test moegraph. `make gpu-bundle` calls it, with that
# machine's version of Python first on PATH.
#
#   pack.sh BUILD_FOLDER BUNDLE_FOLDER
set -euo pipefail
build=$1
bundle=$2
limit_mib=55

rm -rf "$bundle"
mkdir -p "$bundle/tests"

# One build makes the wheel and the test program. -lineinfo puts lines in the sanitizer's reports.
python -m pip wheel . --no-build-isolation --no-deps --verbose --wheel-dir "$bundle" \
  -C build-dir="$build" \
  -C build.targets=moegraph_native -C build.targets=moegraph_tests \
  -C cmake.define.MOEGRAPH_CUDA=ON -C cmake.define.MOEGRAPH_TESTS=ON \
  -C cmake.define.CMAKE_CUDA_FLAGS=-lineinfo -C cmake.define.CMAKE_COMPILE_WARNING_AS_ERROR=ON

site=$(mktemp -d)
trap 'rm -rf "$site"' EXIT
python -m pip install --quiet --no-index --no-deps --target "$site" "$bundle"/*.whl

strip -o "$bundle/moegraph_tests" "$build/tests/moegraph_tests"
xz -9 --threads=1 "$bundle/moegraph_tests"  # Five architectures with their lines take 60 MiB.
python tests/gpu/pack_peers.py "$build/peers" "$bundle/peers.tar.xz"
# The GPU machine cannot reach a model, so 32 rows of its logits travel.
PYTHONPATH=$site python - "$bundle/logits.pt" <<'PYTHON' || echo "The bundle has no real logits." >&2
import sys, torch
from moegraph.tools.bench import cases, logits

torch.save(logits.model_logits(cases.Setup.model)[7::8].bfloat16(), sys.argv[1])
PYTHON
cp tests/gpu/run.sh tests/gpu/rehearse.py pyproject.toml "$bundle"
tar --create --exclude=__pycache__ tests/integration tests/cases.json integration/examples \
  README.md CHANGELOG.md docs | tar --extract -C "$bundle"
git describe --always --dirty >"$bundle/revision" || echo unknown >"$bundle/revision"

size_mib=$(du --summarize --apparent-size --block-size=1M "$bundle" | cut -f1)
if ((size_mib >= limit_mib)); then
  echo "$bundle has $size_mib MiB; expected less than $limit_mib" >&2
  exit 1
fi
echo "$bundle has $size_mib MiB. Copy it to the GPU machine and run $bundle/run.sh there."
