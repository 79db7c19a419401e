"""The rehearsal patches the tools' private names, so a change of theirs can break it unseen."""

import json
import subprocess
import sys
from pathlib import Path

REHEARSE = Path(__file__).parents[1] / "gpu" / "rehearse.py"


def test_the_rehearsal_runs_a_case_and_counts_instead_of_timing(tmp_path):
    options = ["--only", "route softmax", "--peers", "--device", "cuda", "--out", tmp_path]
    subprocess.run([sys.executable, REHEARSE, "bench", *options], check=True)
    (case,) = json.loads((tmp_path / "bench.json").read_text())["cases"]
    assert case["sides"]["moegraph"]["spread"] == 0
