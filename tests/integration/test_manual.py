"""The README and docs/ show code that works, and link to what exists."""

import inspect
import re

import pytest
import torch

import manual
import moegraph
import tiny_models


def test_every_block_is_of_a_kind_that_is_tested():
    for block in manual.BLOCKS:
        kinds = (
            ("", "signature", "excerpt", "client") if block.language == "python" else ["excerpt"]
        )
        assert block.kind in kinds, block


@pytest.mark.parametrize("page", sorted({block.page.name for block in manual.of_kind("")}))
def test_the_examples_run(page):
    # What a reader brings along.
    names = {
        "torch": torch,
        "moegraph": moegraph,
        "model": tiny_models.build("qwen3", "cpu"),
        "inputs": tiny_models.prompts("cpu", 3, 5, 4),
    }
    for block in manual.of_kind(""):
        if block.page.name == page:
            block.run(names)


@pytest.mark.parametrize("block", manual.of_kind("signature"), ids=str)
def test_a_signature_is_the_functions_own(block):
    name, parameters = re.fullmatch(r"moegraph\.(\w+)(\(.*\))\n", block.code, re.DOTALL).groups()
    names = {"torch": torch}
    exec(f"def shown{parameters}: pass", names)

    def bare(function):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()
        ]

    assert bare(names["shown"]) == bare(getattr(moegraph, name))


@pytest.mark.parametrize("block", manual.of_kind("excerpt"), ids=str)
def test_an_excerpt_stands_in_a_source(block):
    def words(text):
        return " ".join(text.split())

    pattern = "*.py" if block.language == "python" else "*.cpp"
    folders = manual.ROOT / "tests", manual.ROOT / "integration" / "examples"
    sources = [source for folder in folders for source in folder.rglob(pattern)]
    assert any(words(block.code) in words(source.read_text("utf-8")) for source in sources)


def test_the_report_in_the_page_on_checking_is_what_its_example_gives():
    (block,) = (block for block in manual.of_kind("") if block.page.name == "checking.md")
    names = {"torch": torch, "moegraph": moegraph}
    block.run(names)
    with pytest.raises(AssertionError, match=r"1 finding \(buckets 2, 4\)\s+padding leak at "):
        names["test_centre_replays"]()


@pytest.mark.parametrize("page", manual.PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
            assert anchor in anchors, f"{path}#{anchor}"
