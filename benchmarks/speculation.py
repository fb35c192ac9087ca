"""Real acceptance and speed-up of speculative decoding, through the public client at temperature 1.

    python -m benchmarks.speculation --json speculation.json [--only sql edit mtp adapter lm_head]

Each workload samples the same batches with speculation off and then on, and fails if a token or a logprob
differs. `sql` is examples/sql_agent.py after its warm start, and needs openai-agents. `edit` rewrites a
Python function. `mtp` is a small Qwen3.5 that this script teaches together with its head.

Two more time nothing. `adapter` runs examples/shop.py with speculation off and on, and fails unless the
adapters have the same bytes. `lm_head` counts the draws that change when the LM head is rounded to MQ4, and
when its likeliest logits are then computed again, as for MTP drafts.
"""

import argparse
import asyncio
import json
import sys
import tempfile
import time
import traceback
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

import art_hipfire as art
from art_hipfire.local import LocalBackend
from art_hipfire.models.formats.source import resolve
from art_hipfire.runs.folder import Run
from benchmarks import file_edits, mtp_pupil
from examples import shop
from hipfire_kernels import ops
from hipfire_kernels.layout import RESCORED_TOKENS
from hipfire_kernels.packed import GROUP, quantize

Model = art.TrainableModel[Any]
Rollout = Callable[[Model, int], Awaitable[art.Trajectory]]  # given the task's number
Figures = dict[str, Any]
WORKLOADS = ("sql", "edit", "mtp", "adapter", "lm_head")
WARM_UP_BATCHES = 2
SIZES = [(4, 6), (1, 6), (1, 1)]  # the groups in a batch, and the rollouts in a group


@dataclass
class Measurement:
    """The timed batches of one size, with one setting."""

    seconds: list[float] = field(default_factory=list)
    turns: list[tuple[Any, Any]] = field(default_factory=list)  # the ids and the logprobs of each
    drafted: int = 0
    accepted: int = 0
    graph_misses: int = 0  # steps whose graph had yet to be captured


async def chat(model: Model, messages: Any, max_tokens: int) -> art.Trajectory:
    with art.Trajectory() as trajectory:
        await model.openai_client().chat.completions.create(
            model=model.get_inference_name(), messages=messages, max_tokens=max_tokens, temperature=1
        )
    return trajectory


async def measure(
    backend: LocalBackend, model: Model, rollout: Rollout, tasks: list[range], members: int
) -> Measurement:
    """Samples a batch for each of `tasks`. The first few only compile kernels and capture graphs."""
    (runtime,) = backend._runtimes.values()
    found = Measurement()
    for number, batch in enumerate(tasks):
        before = runtime.stats()
        start = time.perf_counter()
        groups = await art.gather_trajectory_groups(
            (art.trajectory_group(rollout(model, task) for _ in range(members)) for task in batch),
            split=f"from task {batch.start}",
            pbar_desc=None,
        )
        if number >= WARM_UP_BATCHES:
            found.seconds.append(time.perf_counter() - start)
            turns = [turn for group in groups for trajectory in group for turn in trajectory.sampled_turns()]
            found.turns += [(turn.ids, turn.logprobs) for turn in turns]
            found.drafted += runtime.stats()["drafted_tokens"] - before["drafted_tokens"]
            found.accepted += runtime.stats()["accepted_drafts"] - before["accepted_drafts"]
            found.graph_misses += runtime.stats()["graph_misses"] - before["graph_misses"]
    return found


def compare(off: Measurement, on: Measurement) -> Figures:
    """A figure is that of all batches together. Forced tokens count as tokens, and need no drafts."""
    if on.turns != off.turns or not off.turns:
        raise AssertionError("speculation changed a token or a logprob")
    tokens = sum(len(ids) for ids, _ in off.turns)
    figures = {"tokens": tokens, "off_s": sum(off.seconds), "on_s": sum(on.seconds), "drafted": on.drafted}
    if on.drafted:
        figures |= {"acceptance": on.accepted / on.drafted, "share_of_tokens": on.accepted / tokens}
    figures["graph_misses"] = [off.graph_misses, on.graph_misses]
    each = [round(plain / drafted, 2) for plain, drafted in zip(off.seconds, on.seconds, strict=True)]
    return figures | {"speed_up": sum(off.seconds) / sum(on.seconds), "each_batch": each}


async def run_workload(
    flags: argparse.Namespace,
    name: str,
    base_model: str,
    rollout: Rollout,
    sizes: list[tuple[int, int]],
    warm_start: Callable[[Model], Awaitable[None]] | None = None,
) -> Figures:
    """`sizes` are the groups in a batch and the rollouts in a group. No two batches share a task."""
    found: dict[str, list[Measurement]] = {}
    for speculate, depth in (("off", None), (flags.speculate, flags.draft_depth)):
        model = art.TrainableModel(name=name, project=Path(base_model).name, base_model=base_model)
        async with LocalBackend(path=flags.folder, speculate=speculate, draft_depth=depth) as backend:
            await model.register(backend)
            if warm_start and await model.get_step() == 0:
                await warm_start(model)
            found[speculate] = []
            first = 0
            for groups, members in sizes:
                starts = range(first, first + groups * (WARM_UP_BATCHES + flags.repeats), groups)
                first = starts.stop
                tasks = [range(start, start + groups) for start in starts[: 1 if flags.prepare else None]]
                found[speculate].append(await measure(backend, model, rollout, tasks, members))
    if flags.prepare:
        return {}
    pairs = zip(sizes, *found.values(), strict=True)
    return {f"{name}_{groups}x{members}": compare(off, on) for (groups, members), off, on in pairs}


async def sql(flags: argparse.Namespace) -> Figures:
    import agents

    from examples import sql_agent

    agents.set_tracing_disabled(True)
    example = sql_agent.Flags(sft_updates=3) if flags.tiny else sql_agent.Flags()
    sizes = [(1, 2)] if flags.tiny else [(example.groups, example.group_size), (1, example.group_size)]

    def rollout(model: Model, task: int) -> Awaitable[art.Trajectory]:
        return sql_agent.rollout(model, sql_agent.Task(f"speculation/{task}"))

    warm_start = partial(sql_agent.warm_start, flags=example)
    return await run_workload(flags, "sql", flags.model, rollout, sizes, warm_start)


async def edit(flags: argparse.Namespace) -> Figures:
    def rollout(model: Model, task: int) -> Awaitable[art.Trajectory]:
        return chat(model, file_edits.messages(task), 32 if flags.tiny else 320)

    return await run_workload(flags, "edit", flags.model, rollout, [(1, 2)] if flags.tiny else SIZES)


async def mtp(flags: argparse.Namespace) -> Figures:
    folder = flags.folder / "pupil"
    if not (folder / "config.json").exists():
        start = time.perf_counter()
        device = "cuda" if torch.cuda.is_available() else "cpu"
        mtp_pupil.teach(folder, device, *((12, 2) if flags.tiny else (120, 64)))
        print(f"taught in {time.perf_counter() - start:.0f} s")

    def rollout(model: Model, task: int) -> Awaitable[art.Trajectory]:
        return chat(model, mtp_pupil.MESSAGES, 32 if flags.tiny else mtp_pupil.REPLY_TOKENS)

    return await run_workload(flags, "mtp", str(folder), rollout, [(1, 2)] if flags.tiny else SIZES)


async def adapter(flags: argparse.Namespace) -> Figures:
    """The whole quickstart, on its own model."""
    options: dict[str, Any] = {"model": flags.model, "steps": 1, "group_size": 2} if flags.tiny else {}
    files = []
    with tempfile.TemporaryDirectory() as path:
        for speculate, depth in (("off", None), (flags.speculate, flags.draft_depth)):
            own = shop.Flags(path=path, run_name=speculate, speculate=speculate, draft_depth=depth, **options)
            await shop.main(own)
            run = Run.at(path, "demo", speculate)
            files.append((run.checkpoint_folder(own.steps) / "adapter_model.safetensors").read_bytes())
        rows = [row for row in run.history() if "throughput/drafted_tokens" in row]
    if files[0] != files[1]:
        raise AssertionError("speculation changed the adapter")
    if not rows:
        raise AssertionError("nothing was drafted, so equal adapters show nothing: give --draft-depth")
    drafted = sum(row["throughput/drafted_tokens"] for row in rows)
    accepted = sum(row["throughput/drafted_tokens"] * row["throughput/draft_acceptance"] for row in rows)
    return {
        "adapter": {"steps": own.steps, "equal": True, "drafted": drafted, "acceptance": accepted / drafted}
    }


@torch.no_grad()
def lm_head(flags: argparse.Namespace) -> Figures:
    """The share of draws that an MQ4 copy of the LM head changes under shared noise, on prose and on code."""
    folder = resolve(flags.model)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer: Any = AutoTokenizer.from_pretrained(folder)
    padding = (0, -model.config.hidden_size % GROUP)
    weight = F.pad(model.lm_head.weight, padding)
    rounded = quantize(weight, "mq4", torch.float32)
    root = Path(__file__).parents[1]
    torch.manual_seed(0)
    figures = {}
    for kind, path in (("prose", "docs/architecture.md"), ("code", "examples/sql_agent.py")):
        ids = tokenizer.encode((root / path).read_text())[: 16 if flags.tiny else 1024]
        hidden = F.pad(model.model(torch.tensor([ids]), use_cache=False).last_hidden_state[0], padding)
        noise = -torch.empty(len(ids), len(weight)).exponential_().log()
        exact = hidden @ weight.T + noise
        scores = ops.logits(hidden, rounded) + noise
        # These are the candidates of a GPU's `ops.draw_rescored`.
        whole = F.pad(scores, (0, -len(weight) % RESCORED_TOKENS), value=-torch.inf)
        best = whole.unflatten(1, (-1, RESCORED_TOKENS)).argmax(1)
        candidates = best * RESCORED_TOKENS + torch.arange(RESCORED_TOKENS)
        rescored = candidates.gather(1, exact.gather(1, candidates).argmax(1, keepdim=True))[:, 0]
        draws = {"rounded": scores.argmax(1), "rescored": rescored}
        changed = {key: (x != exact.argmax(1)).float().mean().item() for key, x in draws.items()}
        figures[f"lm_head_{kind}"] = {"draws": len(ids), **changed}
    return figures


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--json", type=Path, help="where to write the figures")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=WORKLOADS[:3])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--speculate", choices=("auto", "ngram", "mtp"), default="auto")
    parser.add_argument("--draft-depth", type=int, help="by default, the engine chooses")
    parser.add_argument("--repeats", type=int, default=3, help="timed batches of each size")
    parser.add_argument(
        "--folder", type=Path, default=Path(".art/speculation"), help="keeps the warm start and the pupil"
    )
    parser.add_argument("--prepare", action="store_true", help="fill that folder and compile; time nothing")
    parser.add_argument("--tiny", action="store_true", help="check this script on a CPU; it measures nothing")
    flags = parser.parse_args()
    if flags.repeats < 1:
        parser.error("--repeats must be at least 1")
    flags.folder = (flags.folder / "tiny" if flags.tiny else flags.folder).resolve()
    return flags


def main() -> None:
    flags = parse_flags()
    results: Figures = {"card": torch.cuda.get_device_name() if torch.cuda.is_available() else "none"}
    failed = []
    for name in flags.only:
        try:
            workload = {"sql": sql, "edit": edit, "mtp": mtp, "adapter": adapter}.get(name)
            figures = asyncio.run(workload(flags)) if workload else lm_head(flags)
        except Exception:  # The other workloads still run.
            traceback.print_exc()
            failed.append(name)
            figures = {}
        for key, values in figures.items():
            shown = {k: round(value, 3) if isinstance(value, float) else value for k, value in values.items()}
            print(key, json.dumps(shown), flush=True)
        results |= figures | {"failed": failed}
        if flags.json:
            flags.json.write_text(json.dumps(results, indent=2) + "\n")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
