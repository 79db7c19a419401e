import os
import subprocess
import sys

import pytest
import torch

import moegraph
from moegraph import _native
from moegraph.tools import cli
from moegraph.tools.doctor import inventory, probes


def lines_of(capsys):
    return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]


def test_it_describes_the_machine_and_tests_each_device(device, capsys):
    assert cli.main(["doctor"]) == 0
    lines = lines_of(capsys)
    text = "\n".join(lines)
    assert f"torch: {torch.__version__}" in text
    assert f"CPU kernels: {_native.simd_target()}" in text
    assert ("GPU kernels: sm_" in text) == _native.WITH_CUDA
    assert "transformers: 5." in text
    for name in probes.suited_to(device):
        assert f"{device} {name} ok" in text
    assert "All tests passed." in lines


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_a_gpu_it_gives_the_remedy():
    (line,) = (text for label, text in inventory.describe([]) if label == "GPU")
    if not _native.WITH_CUDA:
        assert "build again with nvcc" in line
    elif _native.gpu_support().driver_version == 0:
        assert "There is no driver: install an NVIDIA driver for CUDA" in line
    else:
        assert "The driver" in line or "moegraph finds one" in line


def test_a_gpu_that_the_kernels_do_not_fit_is_a_failure(monkeypatch, capsys):
    gpu = inventory.Gpu(torch.device("cuda:0"), "Tesla T4, sm_75", "Use the CPU.")
    monkeypatch.setattr(inventory, "gpus", lambda: [gpu])
    assert cli.main(["doctor"]) == 1
    lines = lines_of(capsys)
    assert "cuda:0: Tesla T4, sm_75. Use the CPU." in lines
    assert not any(line.startswith("cuda:0 ") for line in lines)


def test_a_wild_expert_id_fails_the_self_test(monkeypatch, capsys):
    route = moegraph.route

    def faulty_route(*args, **kwargs):
        gating, alignment = route(*args, **kwargs)
        gating.ids[0, 0].fill_(4096)
        return gating, alignment

    monkeypatch.setattr(moegraph, "route", faulty_route)
    assert cli.main(["doctor"]) == 1
    assert "cpu hostile rows FAILED: an expert id is out of range" in lines_of(capsys)


@pytest.mark.parametrize("probe", [probes.eager_against_replay, probes.against_cpu])
def test_a_sampler_that_varies_fails_the_comparisons(probe, monkeypatch):
    sample = moegraph.sample
    monkeypatch.setattr(moegraph, "sample", lambda logits, **_: sample(logits))
    with pytest.raises(AssertionError, match="the bits of tokens differ"):
        probe(torch.device("cpu"))


def test_too_old_a_torch_gets_one_sentence(tmp_path):
    (tmp_path / "torch.py").write_text('__version__ = "2.9.1+cu128"')
    path = os.pathsep.join([str(tmp_path), *sys.path])

    def run(code):
        command = [sys.executable, "-c", code]
        return subprocess.run(
            command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True
        )

    sentence = "needs torch 2.10 or later, and this is 2.9.1+cu128: pip install --upgrade torch\n"
    assert run("import moegraph").stderr.endswith(f"ImportError: moegraph {sentence}")
    command = run("from moegraph_plugins.command import main; main()")
    assert (command.returncode, command.stderr) == (2, f"moegraph {sentence}")
