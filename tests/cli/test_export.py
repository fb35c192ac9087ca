"""`art-hipfire export`, judged by what transformers makes of the folder."""

import asyncio
import json
import re
import shutil
import threading
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from typer.testing import CliRunner

from art_hipfire.cli import app
from art_hipfire.common.cancellation import JobCancelled, cancellable
from art_hipfire.export import folder as export
from art_hipfire.models.lora import Lora
from art_hipfire.runs.folder import Run
from tests.support import errand
from tests.support.exports import under_every_loader
from tests.support.networks import network_of, random_tokens, reference_logits, scorer_of

FORMAT_1_RUNS = Path(__file__).parents[1] / "runs/stored/v1"
pytestmark = pytest.mark.filterwarnings("ignore:.*unexpected adapter keys")


def invoke(*arguments):
    return CliRunner().invoke(app, ["export", *map(str, arguments)], catch_exceptions=False)


def distances(result):
    """The mean distances that were printed: the export's, and the untrained base's."""
    assert result.exit_code == 0, result.output
    return [float(number) for number in re.findall(r"mean ([\d.e+-]*\d)", result.output)]


async def train(base, path, *, log=True, lora=None, **options):
    async with errand.new_backend(path, dtype="float32", **options) as backend:
        model = await errand.new_model(backend, base, **{"lora_config": lora} if lora else {})
        groups = await errand.remarks(model, [0, 1])
        await backend.train(model, groups, learning_rate=1e-2)
        if log:
            await model.log(groups, split="val")
    return Run.at(path, "tests", "errand")


@pytest.fixture(scope="module")
def run(checkpoint, tmp_path_factory):
    """One step on a published Qwen3.5, whose folder names a tokenizer class with another pre-tokenizer."""
    root = tmp_path_factory.mktemp("export")
    base = shutil.copytree(checkpoint("qwen3.5-published"), root / "base")
    config = json.loads((base / "tokenizer_config.json").read_text())
    (base / "tokenizer_config.json").write_text(json.dumps(config | {"tokenizer_class": "Qwen2Tokenizer"}))
    (base / "generation_config.json").write_text('{"repetition_penalty": 1.5, "eos_token_id": 5}')
    return asyncio.run(train(str(base), root / "runs"))


@pytest.mark.parametrize("flags", [[], ["--merged", "--dtype", "float32"]], ids=["adapter", "merged"])
def test_transformers_gives_our_logprobs_tokens_and_stop_tokens(run, flags, tmp_path):
    result = invoke(run.folder, tmp_path / "out", *flags)
    exported, base = distances(result)
    assert exported < 1e-4 and base > 1e-2 and "2 stored turns" in result.output
    assert "grammar" not in result.output

    turn = errand.turns(run, 1, "val")[0]
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    messages = [{"role": "user", "content": "Say something."}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, enable_thinking=False)
    assert tuple(prompt["input_ids"]) == turn.prompt_ids
    assert type(tokenizer).__name__ != "Qwen2Tokenizer"  # which would split words at combining marks
    if not flags:  # beside a qwen3_5 config.json, transformers uses the published Qwen3.5's own rule
        exact = Tokenizer.from_file(f"{run.description()['base_model']}/tokenizer.json")
        assert str(tokenizer.backend_tokenizer.pre_tokenizer) == str(exact.pre_tokenizer)

    model = AutoModelForCausalLM.from_pretrained(tmp_path / "out", dtype=torch.float32)
    generation = GenerationConfig.from_pretrained(tmp_path / "out")
    assert tuple(generation.eos_token_id) == turn.params.stop_ids
    assert generation.suppress_tokens == list(range(len(tokenizer), model.config.vocab_size))
    assert generation.repetition_penalty in (None, 1)
    logits = reference_logits(model, turn.prompt_ids)
    assert not logits.allclose(
        scorer_of(run.description()["base_model"], "cpu").logits(turn.prompt_ids), atol=1e-2
    )

    card = ModelCard.load(tmp_path / "out/README.md")
    assert card.data.library_name == ("transformers" if flags else "peft")
    assert "| Step | 1 |" in card.text and "| `val/reward` | 0.5 |" in card.text
    assert str(run.folder.parents[3]) not in card.content


@pytest.mark.slow
def test_control_the_check_shows_an_export_that_lost_the_training(run, tmp_path, monkeypatch):
    untrained = export.PeftAdapter.read(run.checkpoint_folder(0))
    lossy = type("Untrained", (export.PeftAdapter,), {"read": lambda *_: untrained})
    monkeypatch.setattr(export, "PeftAdapter", lossy)
    exported, base = distances(invoke(run.folder, tmp_path / "out"))
    assert exported == pytest.approx(base, rel=0.1) and base > 1e-2


def test_a_step_is_chosen_and_the_check_may_be_skipped(run, tmp_path):
    result = invoke(run.folder.parents[2], tmp_path, "--step", 0, "--no-check")
    assert result.output == f"Wrote the adapter of step 0 to {tmp_path}\n"
    tensors = load_file(tmp_path / "adapter_model.safetensors")
    assert not any(tensor.any() for key, tensor in tensors.items() if "lora_B" in key)
    assert not (tmp_path / "optimizer.safetensors").exists()


@pytest.mark.parametrize("out", [".", "../link"])
def test_an_empty_folder_is_filled_in_place(run, out, tmp_path, monkeypatch):
    (tmp_path / "empty").mkdir()
    (tmp_path / "link").symlink_to("empty")
    monkeypatch.chdir(tmp_path / "empty")
    assert invoke(run.folder, out, "--no-check").exit_code == 0
    names = [path.name for path in Path().iterdir()]
    assert "adapter_model.safetensors" in names and not any(name.startswith(".") for name in names)


def test_a_run_is_found_from_the_folder_that_holds_dot_art(run, tmp_path):
    (tmp_path / ".art").symlink_to(run.folder.parents[2])
    assert invoke(tmp_path, tmp_path / "out", "--no-check").exit_code == 0


def test_a_cancelled_merge_stops_and_leaves_nothing(run, tmp_path):
    stop_request = threading.Event()
    stop_request.set()
    with cancellable(stop_request), pytest.raises(JobCancelled):
        export.export_run(run, run.description()["base_model"], tmp_path, merged=True)
    assert not list(tmp_path.iterdir())


def test_a_project_that_moved_with_its_base_is_exported(run, tmp_path):
    project = run.folder.parents[3]
    moved = project.rename(tmp_path / "moved")
    try:
        result = invoke(moved / "runs", tmp_path / "out", "--no-check")
    finally:
        moved.rename(project)
    assert result.exit_code == 0, result.output
    config = json.loads((tmp_path / "out/adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == str(moved / "base")


def test_a_damaged_checkpoint_is_neither_exported_nor_served(run, tmp_path):
    folder = shutil.copytree(run.folder, tmp_path / "run")
    tensors = folder / "checkpoints/0001/adapter_model.safetensors"
    tensors.write_bytes(tensors.read_bytes()[:-64] + bytes(64))
    served = ["serve", run.description()["base_model"], "--adapter", f"tuned={tensors.parent}"]
    for result in (invoke(folder, tmp_path / "out"), CliRunner().invoke(app, served)):
        assert result.exit_code == 2 and "checksum" in result.output, result.output


def test_a_checkpoint_with_text_model_names_is_exported_for_both_classes(checkpoint, tmp_path):
    """Its tensors have the text model's names alone. Here its base is put inside the published wrapper."""
    from tests.support.checkpoints import random_head, random_model, save_published

    base = shutil.copytree(checkpoint("qwen3.5"), tmp_path / "base", ignore=shutil.ignore_patterns("model.*"))
    model = random_model("qwen3.5")
    save_published(model, random_head(model), base)
    (run,) = Run.find(FORMAT_1_RUNS)
    result = invoke(run.folder, tmp_path / "out", "--model", base)
    assert distances(result)[0] < 1e-4 and "sampled under a grammar" in result.output
    scorer, tokens = scorer_of(str(base), "cpu"), random_tokens(12)
    ours = scorer.logits(tokens, Lora.load(run.checkpoint_folder(3), network_of(str(base), "cpu")))
    assert (ours - scorer.logits(tokens)).abs().max() > 1e-2
    for model in under_every_loader(str(base), tmp_path / "out"):
        torch.testing.assert_close(reference_logits(model, tokens), ours, rtol=0, atol=1e-4)


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize("name", ["qwen3.5-published-tied", pytest.param("llama", marks=pytest.mark.slow)])
def test_an_adapter_on_the_lm_head_is_exported_and_a_merge_unties_the_head(checkpoint, name, tmp_path):
    run = asyncio.run(train(checkpoint(name), tmp_path, lora={"target_modules": ["up_proj", "lm_head"]}))
    for out, flags in (("adapter", []), ("merged", ["--merged", "--dtype", "float32"])):
        exported, base = distances(invoke(run.folder, tmp_path / out, *flags))
        assert exported < 1e-4 and base > 1e-2
    before = network_of(checkpoint(name), "cpu")
    merged = network_of(str(tmp_path / "merged"), "cpu")
    assert merged.embedding.equal(before.embedding) and not merged.head.weight.equal(before.head.weight)


async def test_a_template_without_tools_is_exported_with_ours(checkpoint, tmp_path):
    base = shutil.copytree(checkpoint("qwen2.5"), tmp_path / "base")
    (base / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
    )
    async with errand.new_backend(tmp_path / "runs") as backend:
        trajectory = await errand.rollout(await errand.new_model(backend, str(base)), "red")
    assert invoke(tmp_path / "runs", tmp_path / "out", "--merged", "--no-check").exit_code == 0
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    for turn in (1, 3):
        served = tokenizer.decode(trajectory.messages_and_choices[turn].prompt_token_ids)
        options = {"tools": errand.TOOLS, "add_generation_prompt": True, "tokenize": False}
        assert tokenizer.apply_chat_template(trajectory.messages()[:turn], **options) == served
        assert "paint(colour: red|green|blue)" in served


def test_another_base_than_the_runs_is_refused(run, checkpoint, tmp_path):
    result = invoke(run.folder, tmp_path / "out", "--merged", "--model", checkpoint("qwen3.5-published-tied"))
    assert result.exit_code == 2 and "differs" in result.output and not list(tmp_path.iterdir())
    assert "--model must name" in result.output and "resume" not in result.output


def test_a_base_that_moved_alone_is_named_with_the_flag_that_finds_it(run, tmp_path):
    base = Path(run.description()["base_model"])
    moved = base.rename(tmp_path / "elsewhere")
    try:
        lost = invoke(run.folder, tmp_path / "out", "--no-check")
        found = invoke(run.folder, tmp_path / "out", "--no-check", "--model", moved)
    finally:
        moved.rename(base)
    assert lost.exit_code == 2 and "--model" in lost.output
    assert found.exit_code == 0, found.output
    assert "base_model_name_or_path" in (tmp_path / "out/README.md").read_text()


def test_dtype_auto_keeps_the_bases_dtype(run, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    assert invoke(run.folder, tmp_path, "--merged", "--dtype", "auto", "--no-check").exit_code == 0
    weights = [x for shard in tmp_path.glob("*.safetensors") for x in load_file(shard).values()]
    assert {weight.dtype for weight in weights if weight.ndim > 1} == {torch.bfloat16}


async def test_each_step_is_checked_and_described_in_its_own_formats(checkpoint, tmp_path):
    await train(checkpoint("llama"), tmp_path / "runs")
    with pytest.warns(match="kv"):
        run = await train(checkpoint("llama"), tmp_path / "runs", kv="q8")
    plain = invoke(run.folder, tmp_path / "plain", "--step", 1)
    assert distances(plain)[0] < 1e-4 and "--kv" not in plain.output
    rounded = invoke(run.folder, tmp_path / "rounded", "--step", 2)
    assert distances(rounded)[0] > 1e-4 and "trained with --kv q8" in rounded.output
    assert "| Trained with | `--kv q8` |" in (tmp_path / "rounded/README.md").read_text()


@pytest.mark.slow
async def test_a_run_without_stored_turns_is_checked_on_a_sentence(checkpoint, tmp_path):
    run = await train(checkpoint("llama"), tmp_path, log=False)
    result = invoke(run.folder, tmp_path / "out")
    exported, base = distances(result)
    assert exported < 1e-4 < base and "no turns are stored" in result.output


@pytest.mark.slow
async def test_a_model_files_run_gives_its_adapter_alone(quantized, tmp_path):
    async with errand.new_backend(tmp_path / "runs") as backend:
        await errand.new_model(backend, str(quantized()[1]))
    result = invoke(tmp_path / "runs", tmp_path / "out")
    assert result.exit_code == 0 and "Not checked" in result.output
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template
    card = (tmp_path / "out/README.md").read_text()
    assert "art-hipfire serve model.mq4 --adapter" in card and "from_pretrained" not in card
    assert "cannot merge" in invoke(tmp_path / "runs", tmp_path / "merged", "--merged").output


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--step", "7"], "no checkpoint of step 7; its latest are of steps 0, 1"),
        (["--dtype", "float32"], "only a merged model"),
        (["--merged", "--dtype", "int8"], "unsupported dtype"),
        (["--device", "abacus"], "unsupported device"),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing(run, flags, message, tmp_path):
    result = invoke(run.folder, tmp_path / "out", *flags)
    assert (result.exit_code, message in result.output) == (2, True), result.output
    assert not list(tmp_path.iterdir())


def test_nothing_is_overwritten_and_a_missing_run_is_named(run, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    assert "not an empty folder" in invoke(run.folder, tmp_path).output
    assert "holds 0 runs" in invoke(tmp_path, tmp_path / "out").output
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_a_tinker_run_is_refused_with_its_reason(run, tmp_path):
    folder = shutil.copytree(run.folder, tmp_path / "run")
    description = run.description()
    description["software"]["device"] = "tinker"
    (folder / "model.json").write_text(json.dumps(description))
    result = invoke(folder, tmp_path / "out", "--merged")
    assert result.exit_code == 2 and "trained on Tinker" in result.output
    assert not (tmp_path / "out").exists()
