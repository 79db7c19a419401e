import re

import pytest
import torch

import moegraph
from moegraph.tools.cli import main
from moegraph.tools.demo import comparison
from tiny_models import build, word_tokenizer


def report(capsys):
    return dict(re.findall(r"^([a-z ,-]+): +(.*)$", capsys.readouterr().out, re.MULTILINE))


def test_the_default_demo_agrees_and_replays(device, capsys):
    assert main(["demo", "--device", device.type, "--new-tokens", "8"]) == 0
    lines = report(capsys)
    assert "random weights" in lines["model"]
    assert lines["device"].startswith(device.type)
    assert lines["greedy tokens agree"] == "yes, all 8"
    assert (lines["captures"], lines["replays"]) == ("3", "9")
    assert lines["after the warm-up"] == "9 replays, 0 captures, 0 eager runs"
    assert "one graph" in lines["graphs"]
    assert "first difference" not in lines
    assert "tokens/s" in lines["flag off"]
    assert "tokens/s" in lines["flag on"]


@pytest.mark.parametrize(("dtype", "status"), [("float32", 1), ("bfloat16", 0)])
def test_differing_tokens_fail_in_float32_only(device, monkeypatch, capsys, dtype, status):
    sample = moegraph.sample
    monkeypatch.setattr(
        moegraph.ops, "sample", lambda logits, **options: sample(-logits, **options)
    )
    assert main(["demo", "--device", device.type, "--new-tokens", "8", "--dtype", dtype]) == status
    lines = report(capsys)
    assert lines["greedy tokens agree"] == "NO"
    assert "NOT a near tie" in lines["first difference"]


def test_a_tie_is_named_as_one(device, monkeypatch, capsys):
    subject = comparison.load(None, None, "float32", device.type)
    # Each token gets a twin with the same logit, and the sampler is made to take the later one.
    head, sample = subject.model.lm_head.weight.data, moegraph.sample
    head[1::2] = head[::2]

    def later_twin(logits, **options):
        samples = sample(logits, **options)
        samples.tokens.bitwise_or_(1)
        return samples

    monkeypatch.setattr(moegraph.ops, "sample", later_twin)
    assert comparison.compare(subject, 4) == 1
    assert report(capsys)["first difference"].startswith("token 1, a near tie")


def test_the_report_shows_the_load_without_the_warm_up(device, tmp_path, capsys):
    picture = tmp_path / "load.svg"
    options = ["--new-tokens", "3", "--report", str(picture)]
    assert main(["demo", "--device", device.type, *options]) == 0
    assert report(capsys)["report"] == str(picture)
    prompts = [12], [12, 8, 4], [12, 11, 9, 7, 6, 4, 2]
    tokens = sum(length + 2 for batch in prompts for length in batch)
    for text in (f"{tokens} tokens through", "Tokens per expert", "passes in each bucket"):
        assert text in picture.read_text(encoding="utf-8")


def test_a_checkpoint_prints_its_text(device, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("USE_HUB_KERNELS", "NO")  # They would be fetched for a GPU.
    tmp_path /= "my modèle 模型"
    model, tokenizer = build("mixtral", "cpu"), word_tokenizer()
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    expected = model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=4)[0, 3:]

    options = ["--model", str(tmp_path), "--prompt", "w5 w6 w7", "--new-tokens", "4"]
    assert main(["demo", "--device", device.type, *options]) == 0
    assert report(capsys)["text"] == tokenizer.decode(expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--new-tokens", "0"], "not an integer of 1 or more"),
        (["--prompt", "hello"], "--prompt needs --model"),
        (["--model", "{empty}"], "{empty}"),
        (["--report", "{empty}/load.txt"], "ends in none of .png"),
        (["--report", "{empty}/absent/load.png"], "in a folder that exists"),
    ],
)
def test_bad_arguments_exit_with_a_message(tmp_path, capsys, options, message):
    with pytest.raises(SystemExit, match="2"):
        main(["demo", *(option.format(empty=tmp_path) for option in options)])
    assert message.format(empty=tmp_path) in capsys.readouterr().err
