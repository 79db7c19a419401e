"""Runs transformers' MoE families against stock.

As a script, it rewrites the docs' rows of the families that it is given, or of all.
"""

import importlib.util
import re
import sys
import warnings
from pathlib import Path

import torch

import moegraph
from tiny_families import build_family, generating_classes, moe_families
from tiny_models import graph_calls, greedy, prompts

DOCS = Path(__file__).parents[2] / "docs" / "transformers.md"
HEADER = "| Family | Gate | A decoding step |\n|---|---|---|\n"

_NOT_RUN = {
    "diffusion_gemma": "not run: it denoises blocks in a loop of its own",
    "doge": "not run: transformers' own MoE layer raises",
    "granite_docling": "not run: it has no experts",
    "openai_privacy_filter": "not run: it does not generate",
    "vitpose_backbone": "not run: it does not generate",
}
_OFF_GRAPHS = ("ergo", "inkling2", "inkling2_loop", "kolibri1_1", "muse_spark", "nllb_moe")
_OFF_GRAPHS += ("switch_transformers", "unlimited_ocr")
_KEEP_THEIR_ROUTER = ("kolibri1", "llama4", "phimoe", *_OFF_GRAPHS)


def is_walked(model_class):
    name = model_class.__name__
    if name.startswith("Qwen3Omni"):  # The rest turn its hidden states into speech.
        return "Thinker" in name
    # Its vision tower imports scipy.
    return name != "InklingForConditionalGeneration" or importlib.util.find_spec("scipy")


def _compare(family, model, device):
    """Asserts stock's tokens and logits, from replays alone, and returns what was active."""
    options = {"return_dict_in_generate": True, "output_logits": True}
    batch = prompts(device, 7, 3, 5)
    expected = greedy(model, batch, 6, **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        handle = moegraph.enable(model)
        # Other tokens and shapes in the same buckets, so that anything frozen at capture shows.
        greedy(model, prompts(device, 4, 6, 2, 6), 2, **options)
        actual = greedy(model, batch, 6, **options)

    told = [each.message for each in caught if "keeps its router" in str(each.message)]
    assert len(told) == (family in _KEEP_THEIR_ROUTER), f"{family}: {told}"
    replays = (
        {"captures": 0, "replays": 0} if family in _OFF_GRAPHS else {"captures": 3, "replays": 7}
    )
    assert graph_calls(handle) == replays | {"eager_runs": 0}
    assert torch.equal(actual.sequences, expected.sequences)
    torch.testing.assert_close(actual.logits, expected.logits, rtol=1e-4, atol=1e-4)
    parts = handle.parts()
    if parts["alignment"].active:
        stats = handle.stats()
        picks = max(map(sum, stats["tokens_per_expert"]))
        assert picks == stats["tokens"] * handle._runner.network.patch.top_k
    if "one graph" in parts["graphs"].detail:
        assert handle._runner.decode.stats()["segments"] == 2, "one break, which keeps the logits"
    return parts


def _cells(parts):
    if not parts["graphs"].active:
        return "its own | transformers' own path"
    gate = re.sub(r" \(\d+ layers\)", "", parts["gate"].detail)
    gate = re.sub(r"^\w+ stays, because", "its own:", gate)
    breaks = re.findall(r"\d+ (attention|mixer)", parts["graphs"].detail)
    return f"{gate} | {'breaks at ' + ' and '.join(breaks) if breaks else 'one graph'}"


def walk(family, device):
    """Checks every generating class of the family, and returns its row of the table."""
    if family in _NOT_RUN:
        return f"| `{family}` | its own | {_NOT_RUN[family]} |"
    cells = set()
    for model_class in filter(is_walked, generating_classes(family)):
        torch.manual_seed(0)
        cells.add(_cells(_compare(family, build_family(family, model_class, device), device)))
    assert len(cells) == 1, f"{family}: {cells or 'no class that generates'}"
    return f"| `{family}` | {cells.pop()} |"


def documented_rows():
    return DOCS.read_text().partition(HEADER)[2].partition("\n\n")[0].splitlines()


if __name__ == "__main__":
    rows = {row.split("`")[1]: row for row in documented_rows()}
    rows |= {family: walk(family, torch.device("cpu")) for family in sys.argv[1:] or moe_families()}
    new = HEADER + "\n".join(rows[family] for family in moe_families() if family in rows)
    DOCS.write_text(DOCS.read_text().replace(HEADER + "\n".join(documented_rows()), new))
