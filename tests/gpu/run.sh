#!/usr/bin/env bash
# Tests the bundle that this script is in, offline, and prints a summary last. A failing stage does
# not stop the next. Exits with 1 unless every stage passed.
#
#   run.sh [--rehearse] [--logs FOLDER] [--peers | --bench [OPTION...]]
#
# --rehearse is for a run under tests/standin/run, which stands in for the GPU.
# --peers only compiles the benchmark's peers, which keep what they built for later runs.
# --bench only runs `moegraph bench` with those options, beside those peers.
set -uo pipefail

rehearsal=false
logs=
mode=tests
while (($#)); do
  case $1 in
    --rehearse) rehearsal=true; shift ;;
    --logs) logs=$(realpath -m "${2:?--logs needs a folder}"); shift 2 ;;
    --peers) mode=peers; shift ;;
    --bench) mode=bench; shift; break ;;
    *) echo "usage: $0 [--rehearse] [--logs FOLDER] [--peers | --bench [OPTION...]]" >&2; exit 2 ;;
  esac
done

if [[ $rehearsal != $([[ -v STANDIN_BUILT ]] && echo true || echo false) ]]; then
  echo "$0: --rehearse and tests/standin/run go together; see \`make gpu-rehearsal\`" >&2
  exit 2
fi

cd "$(dirname "$0")" || exit
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
logs=${logs:-$(mktemp -d -t moegraph-logs.XXXX)}
mkdir -p "$logs" || exit

site=$scratch/site
export PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1 MOEGRAPH_REQUIRE_GPU=1
export MOEGRAPH_TESTS_DIR=$PWD/tests MOEGRAPH_COMMIT
MOEGRAPH_COMMIT=$(<revision)
if $rehearsal; then
  export PYTHONPATH=$site:${PYTHONPATH%%:*} # the stand-in's folder comes first
  patience=4
  # The test program and the wheel's module link CUDA's static runtime, which no preload replaces.
  on_cpu=(env -u LD_PRELOAD PYTHONPATH="$site" MOEGRAPH_REQUIRE_GPU=0 CUDA_VISIBLE_DEVICES=)
  gtest=("${on_cpu[@]}" "$scratch/moegraph_tests" --gtest_filter='*/cpu*')
  moegraph=(python3 rehearse.py)
  # The others bring kernels of their own, which the stand-in cannot run.
  peers=(--peers PyTorch transformers breakable 'flag off' 'no graph' moegraph)
else
  export PYTHONPATH=$site
  patience=1
  gtest=("$scratch/moegraph_tests" --gtest_filter='*/cuda*')
  moegraph=("$site/bin/moegraph")
  peers=()
fi

# stage NAME SECONDS COMMAND...
stage() {
  local name=$1 limit=$(($2 * patience)) start=$SECONDS verdict
  shift 2
  echo "== $name"
  # Interrupted, pytest still prints the failures that it has.
  timeout --signal=INT --kill-after=4 "$limit" "$@" </dev/null >"$logs/$name.log" 2>&1
  case $? in
    0) verdict=passed ;;
    124 | 137) verdict='TIMED OUT' ;;
    *) verdict=FAILED ;;
  esac
  # GoogleTest is content with a filter that matches nothing.
  grep -q 'Running 0 tests' "$logs/$name.log" && verdict=FAILED
  [[ $verdict == passed ]] || tail -n 25 "$logs/$name.log" | cut -c -200
  printf '%-10s %-9s %3d s  %.100s\n' "$name" "$verdict" $((SECONDS - start)) \
    "$(grep . "$logs/$name.log" | tail -n 1)" >"$scratch/$name.summary"
}

# Such a stage goes on beside the next.
start_stage() {
  stages+=("$1")
  stage "$@" &
}

run_stage() {
  start_stage "$@"
  wait $!
}

install_wheel() {
  python3 -m pip install --quiet --no-index --no-deps --target "$1" ./*.whl || return
  python3 - <<'PYTHON'
import platform, sys
import torch, transformers, moegraph

gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
print(f"{gpu}, Python {platform.python_version()}, torch {torch.__version__},",
      f"transformers {transformers.__version__}")
sys.exit(not torch.cuda.is_available())
PYTHON
}
export -f install_wheel

bench=("${moegraph[@]}" bench "${peers[@]}" --out "$logs")
[[ -f logits.pt ]] && bench+=(--model logits.pt)

# The benchmark runs alone, and all the rest beside the Python tests. With `install`, the limits
# add up to 540 s, or 552 s if each ends in a kill.
run_tests() {
  xz --decompress --stdout moegraph_tests.xz >"$scratch/moegraph_tests"
  chmod +x "$scratch/moegraph_tests"
  run_stage bench 60 "${bench[@]}" --quick --out "$scratch/bench"

  local pytest=(python3 -m pytest -q -p no:cacheprovider --tb=short)
  # One module that cannot be imported would stop pytest before its first test.
  pytest+=(--ignore tests/integration/test_manual.py)
  if ! python3 -c 'import fastapi, openai, uvicorn, xgrammar' 2>/dev/null; then
    echo "Leaving out the server's tests, which need fastapi, openai, uvicorn and xgrammar"
    pytest+=(--ignore-glob '*/test_serve*' --ignore tests/integration/transformers/test_checkpoints.py)
  fi
  # In one process, their Python alone would outlast the limit.
  local models=tests/integration/transformers
  start_stage pytest 440 "${pytest[@]}" -k cuda --ignore "$models"
  start_stage families 440 "${pytest[@]}" -k 'cuda and families' "$models"
  start_stage routing 440 "${pytest[@]}" -k 'cuda and routing_replay and not families' "$models"
  start_stage models 440 "${pytest[@]}" -k 'cuda and not routing_replay and not families' "$models"

  run_stage gtest 70 "${gtest[@]}"
  run_stage demo 45 "${moegraph[@]}" demo
  start_stage pytest-any 315 "${pytest[@]}" -k 'not cuda and not cpu'
  if $rehearsal; then
    run_stage doctor 45 "${on_cpu[@]}" "$site/bin/moegraph" doctor
  else
    for tool in memcheck racecheck initcheck synccheck; do
      # Some tests make a CUDA call fail on purpose, and check_cuda sees every other failure.
      start_stage "$tool" 315 compute-sanitizer --tool "$tool" --error-exitcode 1 \
        --print-limit 20 --report-api-errors no "${gtest[@]}"
    done
  fi
  wait
}

# Always to the same place: the peers compile again when their sources move.
unpack_peers() {
  local folder=${XDG_CACHE_HOME:-$HOME/.cache}/moegraph/peers
  mkdir -p "$folder" && tar --extract --file peers.tar.xz --directory "$folder" || exit
  PYTHONPATH+=:$folder
}

# compile_peer NAME CASES: a peer compiles when it is first called, so the benchmark calls it.
compile_peer() {
  start_stage "$1" 530 "${bench[@]}" --out "$scratch/$1" --peers "$1" --only "$2" --rounds 3 \
    --strict
}

stages=()
run_stage install 40 bash -c 'install_wheel "$0"' "$site"
# Its one line is in the summary.
grep -qE '^\S+ +passed' "$scratch/install.summary" && rm "$logs/install.log"
case $mode in
  tests) run_tests ;;
  peers)
    unpack_peers
    compile_peer FlashInfer 'sample peaked V=151936 B=1'
    compile_peer Cake 'sample top-k+top-p peaked V=151936 B=1'
    compile_peer SGLang-JIT route
    wait
    ;;
  bench)
    unpack_peers
    run_stage bench 530 "${bench[@]}" "$@"
    ;;
esac

echo "== Summary of $MOEGRAPH_COMMIT, $SECONDS s, logs in $logs"
$rehearsal && echo "A rehearsal on a software stand-in: nothing ran on a GPU, and no figure is real."
status=0
for name in "${stages[@]}"; do
  cat "$scratch/$name.summary"
  grep -qE '^\S+ +passed' "$scratch/$name.summary" || status=1
done
exit $status
