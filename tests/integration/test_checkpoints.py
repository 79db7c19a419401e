"""What `--model` takes, and what it says of all else. Nothing here reaches the hub."""

import json
import shutil

import huggingface_hub
import pytest
import safetensors.torch
import torch
import transformers

from moegraph.bench.cases import Missing
from moegraph.bench.logits import model_logits
from moegraph.cli import main
from moegraph.engines.transformers import checkpoints
from serving_reference import SERVER_FITS, needs_the_server
from tiny_models import VOCABULARY, build, word_tokenizer


@pytest.fixture(autouse=True)
def hub_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    return tmp_path / "hub"


@pytest.fixture
def folder(tmp_path):
    path = tmp_path / "my modèle 模型"
    build("mixtral", "cpu").save_pretrained(path)
    word_tokenizer().save_pretrained(path)
    return path


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def make_dense(folder):
    sizes = {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, num_attention_heads=4, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


def drop_a_tensor(folder):
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    del tensors["model.norm.weight"]
    safetensors.torch.save_file(tensors, folder / "model.safetensors")


def remove(pattern):
    return lambda folder: [file.unlink() for file in folder.glob(pattern)]


def overwrite(name, text):
    return lambda folder: (folder / name).write_text(text)


def refusal(capsys, *arguments):
    capsys.readouterr()
    with pytest.raises(SystemExit, match="2"):
        main(list(map(str, arguments)))
    lines = capsys.readouterr().err.splitlines()
    (line,) = (line for line in lines if line and not line.startswith("Loading"))
    assert line.startswith(f"moegraph {arguments[0]}: ")
    return line


def test_a_folder_and_a_hub_name_give_the_same_model(folder, hub_cache):
    repository, commit = hub_cache / "models--someone--tiny-moe", "0" * 40
    shutil.copytree(folder, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    local, _ = checkpoints.load(str(folder), torch.float32)
    named, tokenizer = checkpoints.load("someone/tiny-moe", torch.float32)
    torch.testing.assert_close(named.state_dict(), local.state_dict(), rtol=0, atol=0)
    assert tokenizer.encode("w5 w7") == [5, 7]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (make_dense, "is a dense model (LlamaForCausalLM)"),
        (shutil.rmtree, "there is no folder"),
        (remove("config.json"), "has no config.json"),
        (overwrite("config.json", "{"), "is not usable"),
        (overwrite("config.json", "[]"), "the config.json of"),
        (lambda folder: edit_config(folder, model_type="unheard_of"), "unheard_of"),
        (lambda folder: edit_config(folder, hidden_size="wide"), "hidden_size"),
        (remove("*.safetensors"), "has no weights"),
        (overwrite("model.safetensors", "cut short"), "cannot be loaded"),
        (remove("tokenizer*"), "has no tokenizer"),
        (overwrite("tokenizer.json", "{"), "the tokenizer of"),
    ],
)
@pytest.mark.parametrize(
    "command",
    [("demo", "--model"), pytest.param(("serve",), marks=needs_the_server)],
    ids=["demo", "serve"],
)
def test_a_bad_checkpoint_gets_one_line(folder, capsys, command, damage, message):
    damage(folder)
    line = refusal(capsys, *command, folder)
    assert message in line
    assert str(folder) in line


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (drop_a_tensor, "lack model.norm.weight"),
        (lambda folder: edit_config(folder, vocab_size=100), "does not fit lm_head.weight and 1"),
    ],
)
def test_no_weight_is_made_up(folder, capsys, damage, message):
    damage(folder)
    assert message in refusal(capsys, "demo", "--model", folder)


@pytest.mark.skipif(SERVER_FITS, reason="the server fits this transformers")
def test_the_server_names_the_release_that_it_needs(folder, capsys):
    line = refusal(capsys, "serve", folder)
    assert f"does not fit transformers {transformers.__version__}; supported is" in line
    assert "transformers 5.17, which moegraph[serving] installs" in line


def test_a_broken_chat_template_gets_one_line(folder, capsys):
    (folder / "chat_template.jinja").write_text("{% if")
    assert "the chat template of" in refusal(capsys, "demo", "--model", folder)


def test_a_name_that_is_no_folder_is_told_so(folder, capsys):
    assert "the hub gave no such model" in refusal(capsys, "demo", "--model", "someone/absent")
    assert "is a file" in refusal(capsys, "demo", "--model", folder / "config.json")
    assert "there is no folder" in refusal(capsys, "demo", "--model", "")


def test_the_benchmark_takes_logits_from_a_dense_model_too(folder):
    with pytest.raises(Missing, match="there is no folder"):
        model_logits(str(folder / "absent"))
    torch.save(torch.zeros(3), folder / "row.pt")
    for name in ("config.json", "row.pt"):
        with pytest.raises(Missing, match="is not a saved tensor"):
            model_logits(str(folder / name))
    make_dense(folder)
    assert model_logits(str(folder)).shape[1] == VOCABULARY
