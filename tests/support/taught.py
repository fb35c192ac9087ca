"""A small Qwen3.5-architecture model, taught scripted dialogues so that it makes calls unprompted.

It reasons briefly (or not, if thinking is off), makes one call for each thing asked about, and answers from
the results. If it is shown only the first of two calls, it makes a second, usually the right one. It does not
read the system prompt or the schemas, so any will do. What it knows, and says reliably at temperature 0:

    What is the weather in Paris?             get_weather(city=Paris)     sunny         It is sunny.
    What is the weather in Paris and Oslo?    two calls                   sunny, foggy  It is sunny and foggy.
    What time is it in Lima?                  get_time(city=Lima)         noon          It is noon.
    Hello!                                    no call                                   Hi, how can I help?

and the conversations of `art-hipfire gate`.
"""

import hashlib
import inspect
import random
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from filelock import FileLock

from art_hipfire.cli import gate_script
from tests.support import checkpoints, tokenizer

CITIES = ("Paris", "Tokyo", "Oslo", "Lima")
RESULTS = {"get_weather": ("sunny", "rainy", "windy", "foggy"), "get_time": ("morning", "noon", "night")}
QUESTIONS = {"get_weather": "What is the weather in {}?", "get_time": "What time is it in {}?"}
GREETING = "Hi, how can I help?"
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": f"Get the {name.removeprefix('get_')} in a city.",
            "parameters": {
                "type": "object",
                "properties": {"city": {"type": "string"}},
                "required": ["city"],
                "additionalProperties": False,
            },
        },
    }
    for name in QUESTIONS
]

_STEPS = 464
_BATCH = 8
_SHAPE = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_value_head_dim": 32,
    "initializer_range": 0.05,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "mrope_section": [2, 1, 1]},
}


@dataclass(frozen=True)
class Script:
    question: str
    calls: tuple[tuple[str, dict[str, str]], ...]
    results: tuple[str, ...]
    answer: str


def script(tool, cities, results):
    """The dialogue that the model follows when asked about one or two cities."""
    calls = tuple((tool, {"city": city}) for city in cities)
    question = QUESTIONS[tool].format(" and ".join(cities))
    return Script(question, calls, tuple(results), f"It is {' and '.join(results)}.")


def gate_scripts():
    for conversation in gate_script.CONVERSATIONS:
        items = [item for item in ("bolts", "nuts", "screws") if item in conversation.question]
        calls = tuple(("stock", {"item": item}) for item in items)
        answer = f"I have {' and '.join(conversation.results)}."
        yield Script(conversation.question, calls, conversation.results, answer)


def _random_script(rng):
    kind = rng.random()
    if kind < 0.06:
        return Script("Hello!", (), (), GREETING)
    if kind < 0.2:
        return rng.choice(list(gate_scripts()))
    tool, count = rng.choice(list(QUESTIONS)), rng.choice((1, 2, 2))
    return script(tool, rng.sample(CITIES, count), rng.choices(RESULTS[tool], k=count))


def _messages(dialogue, thinking, serial):
    def assistant(reasoning, **fields):
        return {"role": "assistant", "reasoning_content": reasoning if thinking else "", **fields}

    messages = [{"role": "user", "content": dialogue.question}]
    pairs = list(zip(dialogue.calls, dialogue.results, strict=True))
    turns = [[pair] for pair in pairs] if serial else [pairs]
    for turn in filter(None, turns):
        calls = [{"function": {"name": name, "arguments": arguments}} for (name, arguments), _ in turn]
        messages.append(assistant("I will call a tool.", content="", tool_calls=calls))
        messages += [{"role": "tool", "content": result} for _, result in turn]
    return [*messages, assistant("I have the answer.", content=dialogue.answer)]


def _example(tok, rng):
    """One dialogue's ids, and its labels: -100 wherever the model is not the one to write."""
    dialogue, thinking = _random_script(rng), rng.random() < 0.7
    serial = len(dialogue.calls) == 2 and rng.random() < 0.25
    text = tok.apply_chat_template(_messages(dialogue, thinking, serial), tokenize=False)
    opening = "<|im_start|>assistant\n<think>\n" + ("" if thinking else "\n</think>\n\n")
    first, *turns = text.split(opening)
    ids, labels, context = [], [], first
    for index, turn in enumerate(turns):
        reply, end, rest = turn.partition("<|im_end|>")
        given, written = tok.encode(context + opening), tok.encode(reply + end)
        ids += given + written
        labels += [-100] * len(given) + written
        if serial and index == 0:
            labels[-1] = -100  # the model would have gone on to its second call
        context = rest
    return ids, labels


def _preambles(tok):
    """System prompts with schemas: the gate's long one, then short ones."""
    cases = [(gate_script.SYSTEM, list(gate_script.TOOLS)), ("", TOOLS), ("Be brief.", TOOLS)]
    cases.append((tokenizer.chat_template()[:600], None))  # text with no meaning to the model
    for system, tools in cases:
        messages = [{"role": "system", "content": system}, {"role": "user", "content": ""}]
        text = tok.apply_chat_template(messages, tools=tools, tokenize=False)
        yield tok.encode(text[: text.rindex("<|im_start|>user")])


def _batch(tok, rng, preambles, step):
    """Rows of dialogues after a preamble. Whole preambles are dear, so most rows get only the end of one."""
    if step % 16 == 15 and step > _STEPS * 0.6:
        starts, count = preambles[:1], _BATCH
    elif step % 4 == 3:
        starts, count = rng.sample(preambles[1:], 2), _BATCH // 2
    else:
        starts = [rng.choice(preambles)[::-1][: rng.randrange(24)][::-1] for _ in range(_BATCH)]
        count = 1
    rows = []
    for start in starts:
        ids, labels = list(start), [-100] * len(start)
        for _ in range(count):
            more, targets = _example(tok, rng)
            ids, labels = ids + more, labels + targets
        rows.append((ids, labels))
    width = max(len(ids) for ids, _ in rows)
    return (
        torch.tensor([ids + [0] * (width - len(ids)) for ids, _ in rows]),
        torch.tensor([labels + [-100] * (width - len(labels)) for _, labels in rows]),
    )


def _teach(tok):
    model = checkpoints.new_model("qwen3.5", tok, **_SHAPE).train()
    matrices, rest = [], []
    for name, weight in model.named_parameters():
        (matrices if "proj" in name and min(weight.shape) > 8 else rest).append(weight)
        if name.endswith("A_log"):
            weight.data = torch.tensor([0.02, 0.2]).log()  # remember for some tens of tokens
        if name.endswith("dt_bias"):
            weight.data.zero_()
        if "conv1d" in name:
            weight.data.normal_(0, 0.4)
    optimizers = [
        torch.optim.Muon(matrices, lr=0.015, momentum=0.9, weight_decay=0.1),
        torch.optim.AdamW(rest, lr=0.01, betas=(0.9, 0.98), weight_decay=0.0),
    ]
    schedules = [
        torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / _STEPS)
        for optimizer in optimizers
    ]
    rng, preambles = random.Random(0), list(_preambles(tok))
    for step in range(_STEPS):
        ids, labels = _batch(tok, rng, preambles, step)
        hidden = model.model(ids, use_cache=False).last_hidden_state[:, :-1]
        trained = labels[:, 1:] >= 0
        loss = torch.nn.functional.cross_entropy(model.lm_head(hidden[trained]), labels[:, 1:][trained])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            schedule.step()
        model.zero_grad()
    return model.eval()


def taught_checkpoint():
    """The taught model's folder. It is taught once for each recipe, and kept in the temporary folder."""
    sources = [Path(file).read_bytes() for file in (__file__, tokenizer.__file__)]
    sources += [inspect.getsource(checkpoints.new_model), checkpoints.settings("qwen3.5")]
    inputs = (gate_script.SYSTEM, gate_script.TOOLS, gate_script.CONVERSATIONS, transformers.__version__)
    recipe = hashlib.sha256(repr((sources, inputs)).encode()).hexdigest()[:16]
    folder = Path(tempfile.gettempdir()) / f"art-hipfire-taught-{recipe}"
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            tok, staging = tokenizer.make_tokenizer("qwen3.5"), folder.with_suffix(".partial")
            with torch.random.fork_rng(devices=[]), torch.enable_grad():
                torch.manual_seed(0)
                _teach(tok).save_pretrained(staging)
            tok.save_pretrained(staging)
            staging.rename(folder)
    return folder
