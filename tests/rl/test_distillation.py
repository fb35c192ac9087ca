"""`teacher=` on the local backend. tests/tinker and tests/cluster make the direct check on theirs."""

import itertools
import json
import shutil
import weakref
from dataclasses import replace
from pathlib import Path

import pytest
import pytest_asyncio
import torch
from safetensors.torch import load_file, save_file

import art_hipfire as art
from art_hipfire.pipeline_trainer import PipelineTrainer
from art_hipfire.rl.distillation import prompts
from art_hipfire.runtime import teacher_bases
from art_hipfire.train import head
from art_hipfire.train.samples import TurnTokens, chain
from hipfire_kernels import ops
from tests.support.checkpoints import build_checkpoint
from tests.support.distillation import HINT, assert_step_is_direct, dialogues, saved_adapter
from tests.support.errand import new_backend, new_model, remark, remarks, tensors
from tests.support.networks import tokenizer_of

pytestmark = pytest.mark.asyncio(loop_scope="module")
_names = (f"model-{number}" for number in itertools.count())


@pytest.fixture(scope="module")
def base(checkpoint):
    return checkpoint("qwen3")


@pytest.fixture(scope="module")
def larger(tmp_path_factory):
    """Wider, with more logits and a shorter context, and with the same tokenizer."""
    sizes = {"hidden_size": 128, "vocab_size": 1536, "max_position_embeddings": 256}
    return str(build_checkpoint("qwen3", tmp_path_factory.mktemp("larger"), seed=3, **sizes))


@pytest.fixture(scope="module")
def start(base, tmp_path_factory):
    return saved_adapter(base, tmp_path_factory.mktemp("start"))


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def on(tmp_path_factory):
    """`on(device)` is that device's backend."""
    backends = {}

    def backend(device="cpu"):
        if device not in backends:
            path = tmp_path_factory.mktemp("runs")
            backends[device] = new_backend(path, device=device, dtype="float32", context=256)
        return backends[device]

    yield backend
    for backend in backends.values():
        await backend.close()


@pytest.fixture
def new(on, base, start):
    def new(device="cpu", base_model=base, adapter=start):
        return new_model(on(device), base_model, next(_names), initial_adapter=adapter)

    return new


@pytest.mark.parametrize(
    "kind", ["base", "step", "folder", "larger", "larger's folder", "model on the larger"]
)
async def test_each_kind_of_teacher_agrees_with_the_direct_formula(new, base, larger, tmp_path, device, kind):
    teacher_base = larger if "larger" in kind else base
    adapter = None if kind in ("base", "larger") else saved_adapter(teacher_base, tmp_path, seed=2)
    teacher = adapter or teacher_base
    if kind == "step":
        other = await new(device, adapter=adapter)
        await other._backend.train(other, await remarks(other, (0, 1)), learning_rate=0.1, verbose=False)
        teacher = f"{other.name}@0"
    elif kind == "model on the larger":
        teacher = await new(device, larger, adapter)
    model = await new(device)
    groups = await dialogues(model, (0, 0), (0,))
    result = await assert_step_is_direct(model, groups, teacher, teacher_base, adapter)
    assert result.metrics["trained/forced_tokens"] and result.metrics["parity/logprob_gap_max"] == 0
    if teacher_base == base:
        assert base not in model._backend._runtimes[base]._teacher_bases  # the weights are held once


async def test_with_rewards_a_hint_and_a_short_context(new, larger, tmp_path, device):
    model = await new(device)
    groups = await dialogues(model, (0, 1, 2), (3, 3))
    groups[0].trajectories[0].teacher_context = HINT
    groups[1].trajectories[0].teacher_context = HINT * 40  # leaves the teacher no room for any token
    context = groups[0].trajectories[2]._turns()[1].prompt_length + 2
    short = Path(shutil.copytree(larger, tmp_path / "short"))
    config = json.loads((short / "config.json").read_text()) | {"max_position_embeddings": context}
    (short / "config.json").write_text(json.dumps(config))
    result = await assert_step_is_direct(model, groups, short, larger, context=context)
    assert "tokens beyond the teacher's context" in result.report


async def test_the_student_teaches_itself_with_a_hint(new, base, start, device):
    model = await new(device)
    groups = await dialogues(model, (0, 0))
    groups[0].trajectories[1].teacher_context = HINT
    await assert_step_is_direct(model, groups, model, base, start)
    with pytest.warns(UserWarning, match="teacher_context"):
        await model._backend.train(model, groups, verbose=False)


async def test_a_teacher_that_equals_the_student_adds_nothing(new):
    """Not even to old samples, which were drawn with top-k."""
    model = await new()
    groups = await remarks(model, (0, 1), temperature=0.8, extra_body={"top_k": 5})
    await model._backend.train(model, groups, learning_rate=0.1, verbose=False)
    groups[0].trajectories[1].reward = 0
    result = await model._backend.train(model, groups, teacher=model, verbose=False)
    assert result.metrics["loss/kl_teacher"] == result.metrics["loss/grad_norm"] == 0


async def test_a_hint_goes_where_the_template_would_put_it(new, base):
    renderer = (await new())._training().service.pipeline.dialect.renderer
    tokenizer = tokenizer_of(base)

    def prompt(*texts):
        roles = itertools.chain(["system"], itertools.cycle(["user", "assistant"]))
        messages = [{"role": role, "content": text} for text, role in zip(texts, roles, strict=False)]
        return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)

    def prompts_with(hint):
        """A first turn, one whose history was rebuilt, and one of another agent."""
        ask = "Pick one." + hint
        return [
            prompt("Be brief.", ask),
            prompt("Be brief.", ask, "Red.", "Why?"),
            prompt("Check.", "Is it?" + hint),
        ]

    turns = chain(TurnTokens(tuple(tokenizer.encode(text)), (5, 6)) for text in prompts_with(""))
    shown = prompts.with_context(turns, "Say <|im_end|>.", renderer)
    assert [tokenizer.decode(turn.prompt) for turn in shown] == prompts_with("\n\nSay <|im_end|>.")
    end = tokenizer.eos_token_id
    assert [(turn.prompt.count(end), turn.ids) for turn in shown] == [(2, (5, 6)), (4, (5, 6)), (2, (5, 6))]
    with pytest.raises(ValueError, match="ends no chat message"):
        prompts.with_context([TurnTokens((1, 2), (3,))], HINT, renderer)
    with pytest.raises(TypeError, match="must be a text"):
        prompts.with_context(turns, [{"role": "user", "content": HINT}], renderer)


async def test_a_bad_teacher_leaves_the_run_whole(new, base, larger, checkpoint, tmp_path, monkeypatch):
    overflowing = Path(shutil.copytree(larger, tmp_path / "overflowing"))
    weights = load_file(overflowing / "model.safetensors")
    weights["model.norm.weight"].fill_(3e38)
    save_file(weights, overflowing / "model.safetensors")
    too_large = shutil.copytree(larger, tmp_path / "too-large")
    load_network = teacher_bases.load_network

    def load(source, **options):
        if source == str(too_large):
            raise torch.OutOfMemoryError
        return load_network(source, **options)

    monkeypatch.setattr(teacher_bases, "load_network", load)
    misfit = saved_adapter(larger, tmp_path / "misfit")
    config = json.loads((misfit / "adapter_config.json").read_text()) | {"base_model_name_or_path": base}
    (misfit / "adapter_config.json").write_text(json.dumps(config))

    model = await new()
    backend = model._backend
    groups = await remarks(model, (0, 1))
    for teacher, problem in [
        (checkpoint("llama"), r"another tokenizer .* is '<\|endoftext\|>' in the student"),
        (await new(base_model=checkpoint("llama"), adapter=None), "another tokenizer"),
        (overflowing, "NaN"),
        (too_large, "does not fit on cpu beside the student: lower `slots`"),
        (misfit, "does not fit this model"),
        (f"{model.name}@7", "cannot be served"),
        (tmp_path, "not a model folder"),
        (art.Model(name="nowhere", project="tests"), "no inference_base_url"),
    ]:
        with pytest.raises(art.TeacherError, match=problem):
            await backend.train(model, groups, teacher=teacher)
    for settings, problem in [
        ({"teacher": 3}, "not int"),
        ({"teacher": "http://127.0.0.1:9/v1"}, "art.Model"),
        ({"teacher_coef": 2}, "needs a teacher"),
        ({"teacher": base, "teacher_coef": -1}, "greater than or equal to 0"),
    ]:
        with pytest.raises(ValueError, match=problem):
            await backend.train(model, groups, **settings)
    with pytest.raises(RuntimeError, match="register"):
        await backend.train(model, groups, teacher=art.TrainableModel(name="t", project="t", base_model=base))
    assert model._folder().steps() == [0]

    twin = await new()
    twin_groups = await remarks(twin, (0, 1))
    for own, other in zip(twin_groups[0], groups[0], strict=True):  # the same tokens, under the twin's name
        (name,) = own._chosen
        own._chosen[name] = replace(other._turns()[0], model=twin.name)
    await backend.train(model, groups, teacher=larger, verbose=False)
    await backend.train(twin, twin_groups, teacher=larger, verbose=False)
    assert tensors(model._folder(), 1) == tensors(twin._folder(), 1)


async def test_a_teacher_whose_coefficient_has_decayed_to_zero_leaves_the_rewards_alone(new, base):
    model = await new()
    groups = await remarks(model, (0, 1))
    options = {"teacher_coef": 0, "learning_rate": 0, "verbose": False}
    taught, plain = [
        await model._backend.train(model, groups, teacher=one, **options) for one in (base, None)
    ]
    assert taught.metrics["loss/kl_teacher"] != 0
    assert taught.metrics["loss/grad_norm"] == plain.metrics["loss/grad_norm"] > 0


@pytest.mark.slow
async def test_a_resumed_run_equals_an_unbroken_one(base, larger, start, tmp_path):
    async def run(path, steps):
        async with new_backend(path) as backend:
            model = await new_model(backend, base, initial_adapter=start)
            for step in range(await model.get_step(), steps):
                groups = await remarks(model, (0, 0))
                teacher = "errand@1" if step else larger
                await backend.train(model, groups, teacher=teacher, learning_rate=1e-2, verbose=False)
                await model.delete_checkpoints()
        return model._folder()

    unbroken = await run(tmp_path / "unbroken", 4)
    await run(tmp_path / "resumed", 3)
    resumed = await run(tmp_path / "resumed", 4)
    assert resumed.steps() == [1, 4]  # the teacher's step is kept
    assert tensors(resumed, 4) == tensors(unbroken, 4)
    assert (
        resumed.state(4)["metrics"]["loss/kl_teacher"] == unbroken.state(4)["metrics"]["loss/kl_teacher"] != 0
    )


async def test_no_table_of_tokens_by_vocabulary_outlives_its_chunk(new, larger, tmp_path, monkeypatch):
    model = await new()
    groups = await remarks(model, (0, 0, 0, 0), max_tokens=32)
    log_softmax = ops.log_softmax
    tables = []
    shapes = []

    def watched(logits, *arguments, **options):
        assert sum(table() is not None for table in tables) <= 2  # those of the chunk that this one replaces
        table = log_softmax(logits, *arguments, **options)
        tables.extend([weakref.ref(logits), weakref.ref(table)])
        shapes.append(tuple(table.shape))
        return table

    monkeypatch.setitem(head._CHUNK_LOGITS, "cpu", 1)
    monkeypatch.setattr(ops, "log_softmax", watched)
    await model._backend.train(model, groups, teacher=larger, verbose=False)
    assert max(rows for rows, _ in shapes) == 32 and shapes.count((32, 1536)) >= 3
    assert not any(table() is not None for table in tables)


async def test_the_pipeline_keeps_tied_groups_and_groups_of_one(new, base, checkpoint):
    model = await new()

    def rollouts(model, size, config):
        return art.trajectory_group(remark(model, 0) for _ in range(size))

    def pipeline(teacher):
        return PipelineTrainer(
            model, model._backend, rollouts, [1, 2] * 2, None, min_batch_size=2, teacher=teacher
        )

    with pytest.raises(art.TeacherError, match="another tokenizer"):
        await pipeline(checkpoint("llama")).train()
    await pipeline(base).train()
    rows = model._folder().history()
    assert [(row["trained/groups"], row["trained/trajectories"]) for row in rows] == [(2, 3), (2, 3)]
    assert all(row["loss/kl_teacher"] and row["trained/updates"] for row in rows)
