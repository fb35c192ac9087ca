"""Whatever happens to one file of a run, it resumes to the same bits or stops and says how to go on."""

import asyncio
import json
import re
import shutil

import pytest

import art_hipfire as art
from art_hipfire.runs.checksums import verify_adapter
from art_hipfire.runs.folder import Run
from art_hipfire.runs.trajectories import read_groups
from tests.support.damage import cut_at_a_line, cut_short, damage, follow, missing, saved_by_an_editor, zeroed
from tests.support.errand import new_backend, new_model, remarks, tensors, turns

LORA = {"rank": 2, "target_modules": ["q_proj", "out_proj"]}
SCORES = {1: 0.9, 2: 0.5, 3: 0.2, 4: 0.1}
SAVED, LAST = 3, 4  # The run is damaged at step 3, before that is logged, and then goes on to step 4.


async def train_to(backend, model, last, *, log_last=True, learning_rate=1e-2):
    while await model.get_step() < last:
        groups = await remarks(model, [0, 1], max_tokens=2)
        result = await backend.train(model, groups, learning_rate=learning_rate, verbose=False)
        if log_last or result.step < last:
            await model.log(groups, "train", metrics=result.metrics)
            await model.log(metrics={"reward": SCORES[result.step]})


@pytest.fixture(scope="module")
def runs(checkpoint, tmp_path_factory):
    """The run at step 3, and an unbroken one."""

    async def train(path):
        async with new_backend(path) as backend:
            for name, last in (("stopped", SAVED), ("unbroken", LAST)):
                model = await new_model(backend, checkpoint(), name, lora_config=LORA)
                await train_to(backend, model, last, log_last=last == LAST)
        return Run.at(path, "tests", "stopped"), Run.at(path, "tests", "unbroken")

    return asyncio.run(train(tmp_path_factory.mktemp("runs")))


@pytest.fixture
async def backend(tmp_path):
    async with new_backend(tmp_path) as backend:
        yield backend


@pytest.fixture
def copy(runs, tmp_path):
    def copy(name="copy"):
        return Run(shutil.copytree(runs[0].folder, Run.at(tmp_path, "tests", name).folder))

    return copy


@pytest.fixture
def resume(backend, checkpoint):
    return lambda run: new_model(backend, checkpoint(), run.folder.name, lora_config=LORA)


def contents(run, pattern="*"):
    files = (file for file in run.folder.rglob(pattern) if file.is_file() and file.name != ".lock")
    return {file.relative_to(run.folder).as_posix(): file.read_bytes() for file in files}


async def check_case(backend, resume, run, name, how, seed, unbroken, caplog):
    file = run.folder / name
    damage(file, how, seed)
    harmless = how is saved_by_an_editor and file.suffix not in (".safetensors", ".parquet")
    before = contents(run)
    caplog.clear()
    if name.startswith(f"checkpoints/{SAVED:04d}") and not harmless:
        with pytest.raises(art.RunError, match=f"{re.escape(str(file))}.* go on from step 2") as stop:
            await resume(run)
        assert contents(run) == before
        follow(stop.value)
    model = await resume(run)
    if harmless:
        assert not caplog.text
    elif name in ("model.json", "history.jsonl") or name.startswith(".spare"):
        assert str(file) in caplog.text
    elif name.startswith("checkpoints") and file.parent.exists():
        with pytest.raises(art.RunError, match=re.escape(str(file))):
            run.checkpoint(int(file.parent.name), optimizer=True)
    elif name.startswith("trajectories"):
        with pytest.raises(art.RunError, match=re.escape(str(file))):
            read_groups(file)
        assert how is not missing or str(file) in caplog.text

    await train_to(backend, model, LAST)
    assert tensors(run, LAST) == tensors(unbroken, LAST)
    await model.delete_checkpoints()
    best_is_lost = name.startswith("checkpoints/0001") and "optimizer" not in name and not harmless
    wanted = {1, 2, LAST} if best_is_lost else {1, LAST}
    assert set(run.steps()) >= wanted if name == "history.jsonl" else set(run.steps()) == wanted
    rollouts = contents(run, "*.parquet").values()
    assert all(before[other] in rollouts for other in before if other.endswith(".parquet") and other != name)


DAMAGES = [cut_short, zeroed, missing, saved_by_an_editor]


@pytest.mark.parametrize("share", ["one kind for each file", pytest.param("all", marks=pytest.mark.slow)])
async def test_each_file_in_turn(backend, resume, copy, runs, caplog, share):
    names = sorted(contents(runs[0]))
    assert len(names) == 25
    cases = [(name, cut_at_a_line) for name in names if "jsonl" in name]
    for number, name in enumerate(names):
        kinds = DAMAGES if share == "all" else [DAMAGES[(number + number // 4) % 4]]
        cases += [(name, how) for how in kinds]
    for number, (name, how) in enumerate(cases):
        try:
            await check_case(backend, resume, copy(f"case{number}"), name, how, number, runs[1], caplog)
        except BaseException as failure:
            failure.add_note(f"{name} was damaged by {how.__name__}, with seed {number}")
            raise


async def test_the_way_on_passes_over_every_damaged_checkpoint(resume, copy):
    run = copy()
    for step in (2, 3):
        damage(run.checkpoint_folder(step) / "optimizer.safetensors", zeroed)
    with pytest.raises(art.RunError, match=r"from step 1, .*`art-hipfire rewind .*copy --step 1`"):
        await resume(run)
    for step in (0, 1):
        damage(run.checkpoint_folder(step) / "state.json", missing)
    with pytest.raises(art.RunError, match="No earlier checkpoint is whole"):
        await resume(run)
    shutil.rmtree(run.folder / "checkpoints")
    with pytest.raises(art.RunError, match="no checkpoint, though the run reached step 3"):
        await resume(run)


@pytest.mark.parametrize("backup", [True, False], ids=["with backups", "as the first format had none"])
async def test_a_resume_sets_aside_what_steps_removed_by_hand_logged(backend, resume, copy, caplog, backup):
    run = copy()
    old = turns(run, 2)
    if not backup:
        shutil.rmtree(run.folder / ".backup")
    for step in (2, 3):
        shutil.rmtree(run.checkpoint_folder(step))
    model = await resume(run)
    (discarded,) = map(Run, run.folder.glob("discarded/*"))
    assert str(discarded.folder) in caplog.text and "lacks" not in caplog.text
    assert turns(discarded, 2) == old and [row["step"] for row in discarded.history()] == [2, 2]
    await train_to(backend, model, 3, learning_rate=1e-3)
    assert [row["step"] for row in run.history()] == [1, 1, 2, 2, 3, 3]
    assert [len(turns(run, step)) for step in (1, 2, 3)] == [2, 2, 2]


async def test_rows_under_a_scripts_own_step_numbers_are_no_rewind(resume, copy, tmp_path):
    run = copy()
    logger = art.Model(name="copy", project="tests", base_path=tmp_path)
    await logger.log([art.Trajectory()], "train", metrics={"trained/updates": 1}, step=1000)
    await resume(run)
    assert run.history()[-1]["step"] == 1000 and run.trajectory_files(1000)


async def test_damage_to_the_latest_in_mid_run_spreads_to_no_other_checkpoint(backend, resume, copy, runs):
    run = copy()
    model = await resume(run)
    damage(run.checkpoint_folder(SAVED) / "adapter_model.safetensors", zeroed)
    await model.delete_checkpoints()
    assert run.steps() == [0, 1, 2, 3]
    await backend.train(model, [], verbose=False)  # This step changes no weight.
    assert tensors(run, LAST) == tensors(runs[1], SAVED)


async def test_a_damaged_score_keeps_its_checkpoint_without_a_backup_too(backend, resume, copy, caplog):
    run = copy()
    shutil.rmtree(run.folder / ".backup")
    run.history_file.write_text(run.history_file.read_text().replace('"val/reward": 0.9', '"val/rew'))
    model = await resume(run)
    await train_to(backend, model, LAST)
    await model.delete_checkpoints()
    assert run.steps() == [0, 1, 2, LAST] and "history.jsonl:2" in caplog.text


async def test_missing_rollouts_are_named(resume, copy, caplog):
    run = copy()
    first, second = (run.trajectories_file("train", step) for step in (1, 2))
    first.unlink()
    second.rename(run.trajectories_file("train", 2, part=1))
    await resume(run)
    assert f"2 files of logged rollouts are missing: {first}, {second}" in caplog.text


async def test_the_last_of_a_steps_files_is_named_and_a_repeat_is_not(tmp_path, caplog):
    async def script(*rewards):
        model = art.Model(name="logger", project="tests", base_path=tmp_path)
        for reward in rewards:
            await model.log([art.Trajectory(reward=reward)])

    await script(1, 2)
    await script(1, 2)
    await script(1)
    assert not caplog.text
    last = Run.at(tmp_path, "tests", "logger").trajectories_file("val", 0, part=1)
    last.unlink()
    await script(1)
    assert f"1 files of logged rollouts are missing: {last}" in caplog.text


async def test_a_description_without_a_backup_names_the_way_on(resume, copy):
    run = copy()
    shutil.rmtree(run.folder / ".backup")
    damage(run.description_file, missing)
    with pytest.raises(art.RunError, match=r"model\.json is missing.*initial_adapter=.*0003"):
        await resume(run)


async def test_a_damaged_adapter_is_not_served_or_exported(backend, resume, copy, tmp_path):
    run = copy()
    damage(run.checkpoint_folder(1) / "adapter_model.safetensors", zeroed)
    model = await resume(run)
    message = r"0001/adapter_model\.safetensors is damaged"
    with pytest.raises(Exception, match=message):
        await remarks(model, [0], name="copy@1")
    with pytest.raises(art.RunError, match=message):
        await backend.export_merged(model, tmp_path / "merged", step=1)
    with pytest.raises(art.RunError, match=message):
        await new_model(backend, model.base_model, "next", initial_adapter=run.checkpoint_folder(1))


def test_an_adapter_may_be_pointed_at_another_base_but_not_rescaled(copy):
    file = copy().checkpoint_folder(1) / "adapter_config.json"
    config = json.loads(file.read_text())
    file.write_text(json.dumps(config | {"base_model_name_or_path": "/models/base"}))
    verify_adapter(file.parent)
    file.write_text(json.dumps(config | {"lora_alpha": 1}))
    with pytest.raises(art.RunError, match=r"adapter_config\.json is damaged"):
        verify_adapter(file.parent)
