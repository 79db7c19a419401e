"""What the adapters share. The adapters themselves are tested in tests/engines."""

import logging

import pytest
import torch

import moegraph
from moegraph.engines.status import Part, table, verify_hooks
from moegraph.engines.tally import Tally


def test_the_table_has_a_line_for_each_part():
    on, off = Part(True, "2 layers"), Part(False, "a fused backend routes")
    assert table("Engine 1.0", gate=off, alignment=on, sampler=Part(True, ""), graphs=on) == (
        "moegraph in Engine 1.0:\n"
        "  gate       inactive  a fused backend routes\n"
        "  alignment  active    2 layers\n"
        "  sampler    active\n"
        "  graphs     active    2 layers"
    )


def test_hooks_that_do_not_fit_are_all_named_with_the_supported_versions():
    fitting = {"textwrap:dedent": ["text"], "textwrap:TextWrapper.wrap": None}
    verify_hooks("Engine 2.0", "1.x", fitting)
    misfits = {"textwrap:indent": ["text", "prefix"], "textwrap:gone": None, "not_there:f": None}
    with pytest.raises(RuntimeError, match=r"does not fit Engine 2\.0; supported is 1\.x") as error:
        verify_hooks("Engine 2.0", "1.x", fitting | misfits)
    message = str(error.value)
    assert "textwrap:indent takes (text, prefix, predicate), not (text, prefix)" in message
    assert "textwrap:gone is missing" in message
    assert "not_there:f is missing" in message
    assert "dedent" not in message


@pytest.mark.parametrize(("quiet_seconds", "warnings"), [(0, 2), (3600, 1)])
def test_the_tally_counts_every_row_and_limits_its_warnings(
    device, caplog, quiet_seconds, warnings
):
    logits = torch.zeros(4, 8, device=device)
    healthy = moegraph.sample(logits).status
    logits[0], logits[1], logits[2, 3] = -torch.inf, torch.nan, torch.inf
    broken = moegraph.sample(logits).status
    tally = Tally(logging.getLogger("engine"), quiet_seconds)
    for status in (healthy, broken, healthy, broken, healthy):
        tally.add(status)
        if device.type == "cuda":
            torch.cuda.synchronize()
    assert (tally.empty_rows, tally.nonfinite_rows) == (4, 2)
    assert [record.args for record in caplog.records] == [(2, 1), (4, 2)][:warnings]
