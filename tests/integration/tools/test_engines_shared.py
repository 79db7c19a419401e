"""What the adapters share. The adapters themselves are tested in tests/engines."""

import contextlib
import importlib.metadata
import importlib.util
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from moegraph.engines.status import Part, by_layers, graphs_part, table, verify_device, verify_hooks
from moegraph.tools import cli
from moegraph.tools.child_server import ServerError
from moegraph.tools.compare.command import report
from moegraph.tools.compare.engines import ENGINES
from moegraph.tools.compare.server import Server
from moegraph.tools.compare.workload import Measurement


def test_the_table_has_a_line_for_each_part():
    on, off = Part(True, "2 layers"), Part(False, "a fused backend routes")
    assert table("Engine 1.0", gate=off, alignment=on, sampler=Part(True, ""), graphs=on) == (
        "moegraph in Engine 1.0:\n"
        "  gate       inactive  a fused backend routes\n"
        "  alignment  active    2 layers\n"
        "  sampler    active\n"
        "  graphs     active    2 layers"
    )


def test_layers_and_graphs_are_summed_up():
    assert by_layers(["run", "rest", "run"]) == "2 of 3 layers run; 1 of 3 layers rest"
    assert graphs_part("Engine", "decode", True) == Part(True, "Engine's own (decode)")
    assert not graphs_part("Engine", "decode", False).active
    assert not graphs_part("Engine", None, True).active


def test_a_device_without_kernels_is_refused():
    verify_device("Engine 1.0", "cpu")
    with pytest.raises(RuntimeError, match=r"built for the CPU.*Engine 1\.0 runs on rocm"):
        verify_device("Engine 1.0", "rocm")


def test_hooks_that_do_not_fit_are_all_named_with_the_supported_versions():
    fitting = {"textwrap:dedent": "text", "textwrap:TextWrapper.wrap": None}
    verify_hooks("Engine 2.0", "1.x", fitting)
    misfits = {"textwrap:indent": "text prefix", "textwrap:gone": None, "not_there:f": None}
    with pytest.raises(RuntimeError, match=r"does not fit Engine 2\.0; supported is 1\.x") as error:
        verify_hooks("Engine 2.0", "1.x", fitting | misfits)
    message = str(error.value)
    assert "textwrap:indent takes (text, prefix, predicate), not (text, prefix)" in message
    assert "textwrap:gone is missing" in message
    assert "not_there:f is missing" in message
    assert "dedent" not in message


def test_the_plugins_import_neither_moegraph_nor_an_engine():
    installed = importlib.metadata.distribution("moegraph").entry_points
    plugins = {point.group: point.value for point in installed if point.group != "console_scripts"}
    assert "vllm.general_plugins" in plugins, "moegraph was installed from an older pyproject.toml"
    program = (
        "import pkgutil, sys\n"
        "assert all(callable(pkgutil.resolve_name(name)) for name in sys.argv[1:])\n"
        "print(*{'moegraph', 'torch', 'vllm', 'sglang'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program, *plugins.values()]).split() == []


def test_compare_adds_the_flag_to_the_users_additional_config():
    switch_on = ENGINES["vllm"].switch_on
    assert switch_on([]) == ["--additional-config", '{"moegraph": true}']
    assert switch_on(['--additional-config={"a": 1}', "-tp", "2"]) == [
        *("-tp", "2", "--additional-config"),
        '{"a": 1, "moegraph": true}',
    ]
    for config in ('{"moegraph": true}', "[1]", "{"):
        with pytest.raises(ValueError, match="--additional-config"):
            switch_on(["--additional-config", config])


def test_compare_keeps_sglangs_flag_from_the_other_run(monkeypatch):
    switch_on = ENGINES["sglang"].switch_on
    assert switch_on(["--tp-size", "2"]) == ["--tp-size", "2", "--enable-moegraph"]
    with pytest.raises(ValueError, match="both servers"):
        switch_on(["--enable-moegraph"])
    monkeypatch.setenv("MOEGRAPH_SGLANG", "1")
    with pytest.raises(ValueError, match="both servers"):
        switch_on([])


def test_compare_says_where_tokens_part(capsys):
    off = Measurement([[1, 2, 3], [4, 5, 6], [7, 8]], {"greedy": 100.0})
    assert report(off, off) == 0
    assert report(off, Measurement([[1, 2, 3], [4, 0, 6], [7]], {"greedy": 150.0})) == 1
    output = capsys.readouterr().out
    assert "agree for 3 of 3" in output
    assert "agree for 1 of 3" in output
    assert "prompt 2 differs from token 2 on\n  prompt 3 differs from token 2 on" in output
    assert ["greedy", "100.0", "150.0", "1.50"] in map(str.split, output.splitlines())


@pytest.mark.parametrize(
    ("answers", "status", "control"),
    [((1, 1), 0, None), ((1, 2, 2), 1, "agree for 4 of 4"), ((1, 2, 3), 1, "agree for 0 of 4")],
)
def test_compare_runs_a_control_if_tokens_differ(
    answers, status, control, monkeypatch, capsys, tmp_path
):
    """Each server in turn answers every request with one token of `answers`."""
    flags = []

    def server(engine, model, arguments, log, timeout):
        token = answers[len(flags)]
        flags.append("--enable-moegraph" in arguments)
        fields = {"generate": lambda request: [token], "log": lambda: "moegraph in Engine:"}
        return contextlib.nullcontext(SimpleNamespace(**fields))

    monkeypatch.setattr("moegraph.tools.compare.command.Server", server)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setitem(ENGINES, "json", ENGINES["sglang"])  # a package that is installed
    assert cli.main(["compare", "json", "model", "--requests", "1"]) == status
    assert flags == [True, False, False][: len(answers)]
    twice = capsys.readouterr().out.partition("flag off twice, greedy tokens ")[2]
    assert twice.startswith(control) if control else not twice
    assert ("does not repeat itself" in twice) == (len(set(answers)) == 3)


@pytest.mark.parametrize(
    ("program", "timeout", "message"),
    [
        ("raise SystemExit('no such model')", 60, r"ended with status 1(?s:.*)no such model"),
        ("import time; time.sleep(60)", 0.1, "not ready after 0.1 s"),
    ],
)
def test_compare_reports_a_server_that_does_not_start(tmp_path, program, timeout, message):
    engine = replace(ENGINES["vllm"], command=lambda model: [sys.executable, "-c", program])
    with (
        pytest.raises(ServerError, match=message),
        Server(engine, "model", [], tmp_path / "log", timeout),
    ):
        pass


@pytest.mark.skipif(importlib.util.find_spec("vllm") is not None, reason="vLLM is installed")
def test_compare_needs_its_engine(capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["compare", "vllm", "model", "--server-args", "--dtype", "float32"])
    assert "moegraph compare: vllm is not installed" in capsys.readouterr().err
