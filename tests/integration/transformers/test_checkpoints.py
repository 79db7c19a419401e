"""What `--model` takes, and what it says of all else. Nothing here reaches the hub."""

import json
import shutil

import huggingface_hub
import pytest
import safetensors.torch
import torch
import transformers

from moegraph.engines.transformers import checkpoints
from moegraph.tools.bench.cases import Missing
from moegraph.tools.bench.logits import model_logits
from moegraph.tools.cli import main
from quantised_models import quantise, rewrite, tensors_of
from tiny_models import VOCABULARY, build, word_tokenizer

SERVER_FITS = transformers.__version__.startswith("5.27.")
needs_the_server = pytest.mark.skipif(not SERVER_FITS, reason="the server needs transformers 5.27")
each_command = pytest.mark.parametrize(
    "command",
    [("demo", "--model"), pytest.param(("serve",), marks=needs_the_server)],
    ids=["demo", "serve"],
)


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


def publish(folder, hub_cache):
    repository, commit = hub_cache / "models--someone--tiny-moe", "0" * 40
    shutil.copytree(folder, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)


def test_a_quantised_checkpoint_stays_packed_or_gets_one_line(tmp_path, hub_cache, capsys):
    folder = quantise(build("granite", "cpu", intermediate_size=32), "int4", tmp_path)
    word_tokenizer().save_pretrained(folder)
    publish(folder, hub_cache)
    model, _ = checkpoints.load("someone/tiny-moe", torch.float32)
    assert model.model.layers[0].block_sparse_moe.experts.down_proj.dtype == torch.int32

    rewrite(folder, {key: each for key, each in tensors_of(folder).items() if "scale" not in key})
    assert "has no scales for model.layers.0" in refusal(capsys, "demo", "--model", folder)


def test_a_folder_and_a_hub_name_give_the_same_model(folder, hub_cache):
    publish(folder, hub_cache)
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
@each_command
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


@needs_the_server
def test_the_server_makes_up_no_weight(folder, capsys):
    drop_a_tensor(folder)
    assert "lack model.norm.weight" in refusal(capsys, "serve", folder, "--device=cpu")


@needs_the_server
def test_the_generation_config_beside_a_gguf_file_is_checked(folder, capsys):
    (folder / "generation_config.json").write_text(SETTINGS, "utf-8-sig")
    assert "the generation_config.json of" in refusal(capsys, "serve", f"{folder}:model.gguf")


@pytest.mark.skipif(SERVER_FITS, reason="the server fits this transformers")
def test_the_server_names_the_release_that_it_needs(folder, capsys):
    line = refusal(capsys, "serve", folder)
    assert f"does not fit transformers {transformers.__version__}; supported is" in line
    assert "transformers 5.27, which moegraph[serving] installs" in line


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


SETTINGS = '{"eos_token_id": 7}'
MISWRITTEN = [
    (SETTINGS.encode("utf-8-sig"), "Unexpected UTF-8 BOM"),
    (SETTINGS.encode("utf-16"), "can't decode"),
    ('{"note": "modèle"}'.encode("cp1252"), "can't decode"),
    (b"", "line 1"),
    (b"// the end\n" + SETTINGS.encode(), "comments or trailing commas"),
    (b'{\n"eos_token_id": 7,}', "line 2"),
    (b"[7]", "is not a JSON object"),
    (b"null", "is not a JSON object"),
]


@each_command
@pytest.mark.parametrize(
    "name",
    [
        "generation_config.json",
        "config.json",
        "model.safetensors.index.json",
        "tokenizer.json",
        "tokenizer_config.json",
    ],
)
def test_a_miswritten_file_is_named(folder, capsys, command, name):
    for content, message in MISWRITTEN:
        (folder / name).write_bytes(content)
        line = refusal(capsys, *command, folder)
        assert f"the {name} of" in line
        assert message in line


@each_command
@pytest.mark.parametrize("name", ["chat_template.jinja", "additional_chat_templates/tools.jinja"])
def test_a_byte_order_mark_gets_into_no_prompt(folder, capsys, command, name):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text("{{ messages[0].content }}", "utf-8-sig")
    assert "has a byte-order mark" in refusal(capsys, *command, folder)


@each_command
@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ('"eos_token_id": "7"', 'gives eos_token_id as "7"'),
        ('"eos_token_id": [7, "</s>"]', "accepted are token ids"),
        ('"eos_token_id": NaN', "accepted are token ids"),
        ('"do_sample": "false"', "accepted are true and false"),
        ('"repetition_penalty": "1.1"', "accepted are finite numbers"),
        ('"min_p": NaN', "accepted are finite numbers"),
        ('"max_new_tokens": -1', "max_new_tokens"),
    ],
)
def test_a_generation_setting_of_another_kind_is_named(folder, capsys, command, setting, message):
    (folder / "generation_config.json").write_text(f"{{{setting}}}")
    line = refusal(capsys, *command, folder)
    assert "the generation_config.json of" in line
    assert message in line


def test_a_generation_config_is_never_dropped(folder, hub_cache, capsys):
    file = folder / "generation_config.json"
    file.write_text(SETTINGS, "utf-8-sig")
    publish(folder, hub_cache)
    assert file.name in refusal(capsys, "demo", "--model", "someone/tiny-moe")
    with pytest.raises(Missing, match=file.name):
        model_logits(str(folder))
    file.unlink()
    file.symlink_to(folder / "a blob that was not copied")
    assert file.name in refusal(capsys, "demo", "--model", folder)


def test_well_written_files_are_read_and_others_left_alone(folder):
    settings = {"eos_token_id": [7, 9], "top_k": None, "early_stopping": "never", "note": "模型"}
    text = json.dumps(settings, indent=2, ensure_ascii=False)
    (folder / "generation_config.json").write_text(text, "utf-8", newline="\r\n")
    (folder / "results.json").write_text("[1, 2,]")
    (folder / "._config.json").write_bytes(b"\0\5\26\7")
    assert checkpoints.load(str(folder), torch.float32)[0].generation_config.eos_token_id == [7, 9]
    (folder / "generation_config.json").unlink()
    checkpoints.load(str(folder), torch.float32)


def test_a_tokenizer_that_fails_at_its_first_use_is_named(folder, capsys):
    (folder / "tokenizer_config.json").write_text('{"model_max_length": "2048"}')
    assert "the tokenizer of" in refusal(capsys, "demo", "--model", folder)
