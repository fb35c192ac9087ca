"""Build a small model for examples/shop.py, where no pretrained one is at hand.

    python benchmarks/shop_pupil.py FOLDER [--family gpt-oss]
    python examples/shop.py --model FOLDER --learning-rate 2e-3 --steps 40

For gpt-oss, which cannot turn reasoning off, give examples/shop.py `--thinking-budget 0` too.

It is taught the format of the task's conversations, and not their answers: the three tools are equally
likely after every question. Reward alone cannot build skills from nothing in a few dozen steps, so, like a
pretrained model, the pupil has some that it does not know to use:

- Where the user names a tool, drawn at random, it calls that one and copies the item and the result.
- Elsewhere it copies them only part of the time, and otherwise says the first item, or "Done."
- There it calls a random tool, or one that does not exist, named after the question's wording.

It sees no held-out question. Run this from a checkout with the development packages, for trl's template.
"""

import argparse
import random
import re
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
# transformers would use these if it found them, and they take minutes to compile.
sys.modules.update(dict.fromkeys(["fla", "causal_conv1d"]))

from examples import shop  # noqa: E402
from hipfire_adapters.dialects.served_template import served_template  # noqa: E402
from tests.support import teaching  # noqa: E402
from tests.support.checkpoints import new_model  # noqa: E402
from tests.support.mxfp4 import save_mxfp4  # noqa: E402
from tests.support.tokenizer import make_tokenizer  # noqa: E402

STEPS = 320
ROWS = 16
# The architectures of tests/support/checkpoints.py that can be taught, and their templates.
TEMPLATES = {"qwen3.5": "qwen3.5", "qwen3-moe": "qwen3", "gpt-oss": "gpt-oss", "gemma4-moe": "gemma4"}
# How the pupils of the last three differ from those architectures.
SHAPE = {"num_hidden_layers": 3, "initializer_range": 0.05}
SHAPES = {
    "qwen3-moe": {"num_experts": 4, "num_experts_per_tok": 2},
    "gpt-oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 64},
    "gemma4-moe": {"num_experts": 4, "top_k_experts": 2, "final_logit_softcapping": 30.0}
    | {"layer_types": ["sliding_attention"] * 2 + ["full_attention"], "sliding_window": 48},
}

Message = dict[str, Any]
Row = tuple[list[int], list[int]]  # ids and labels


def lesson(rng: random.Random) -> list[Message]:
    def task() -> shop.Task:
        return rng.choice(shop.tasks(rng.choice(list(shop.RESULTS)), rng, held_out=False))

    asked, answered = task(), task()
    question, name, item, reply = asked.question, answered.tool, asked.item, answered.result
    if rng.random() < 0.4:
        question += f" Use {name}!"
    else:
        wording = "".join(filter(str.isalpha, question.replace(item, "")))
        name = rng.choice([name, f"get_{wording}"])
        item, reply = rng.choice([item, item, shop.ITEMS[0]]), rng.choice([reply, "Done."])
    call = {"function": {"name": name, "arguments": {"item": item}}}
    return [
        {"role": "user", "content": question},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": answered.result},
        {"role": "assistant", "content": reply},
    ]


def render(tokenizer: Any, template: str | None, messages: list[Message], generate: bool = False) -> str:
    """The text of a conversation under the task's system prompt and tools."""
    return tokenizer.apply_chat_template(
        [{"role": "system", "content": shop.SYSTEM}, *messages],
        shop.TOOLS,
        chat_template=template,
        tokenize=False,
        add_generation_prompt=generate,
        enable_thinking=False,
    )


def labelled_turns(tokenizer: Any, template: str, messages: list[Message]) -> list[Row]:
    """Each assistant turn with what leads to it, from the question on. Only its own words are labels."""
    turns = []
    done = None
    for index in (1, 3):
        prompt = render(tokenizer, template, messages[:index], generate=True)
        whole = render(tokenizer, template, messages[: index + 1]).rstrip()
        given = tokenizer.encode(prompt[done or prompt.rindex(messages[0]["content"]) :])
        written = tokenizer.encode(whole.removeprefix(prompt))
        turns.append((given + written, [teaching.UNTRAINED] * len(given) + written))
        done = len(whole)
    return turns


def train_tokenizer(base: Any, texts: list[str]) -> Any:
    """A tokenizer for the task's text, with the template and the added tokens of `base`."""
    tokenizer = base.train_new_from_iterator(texts, vocab_size=1000, show_progress=False)
    tokenizer.add_tokens([token for token in base.added_tokens_decoder.values() if not token.special])
    return tokenizer


def new_pupil(family: str, tokenizer: Any, seed: int) -> torch.nn.Module:
    torch.manual_seed(seed)
    model = new_model(family, tokenizer, **SHAPE, **SHAPES[family])
    for name, weight in model.named_parameters():
        if family == "gemma4-moe" and "k_norm" in name:  # Gemma does not scale its attention scores.
            weight.data.mul_(len(weight) ** -0.5)
    return model


def build(folder: Path, family: str, device: str, seed: int) -> None:
    rng = random.Random(seed)
    base = make_tokenizer(TEMPLATES[family])
    if family == "qwen3.5":
        tokenizer = train_tokenizer(base, [render(base, None, lesson(rng)) for _ in range(200)])
        model = None
        preamble = teaching.preamble(tokenizer, shop.SYSTEM, shop.TOOLS)
        label = partial(teaching.labelled_turns, tokenizer, thinking=False)
    else:
        template = served_template(base)
        text = "".join(render(base, template, lesson(rng)) for _ in range(200))
        # Without the markers, the words that touch one become tokens too.
        tokenizer = train_tokenizer(base, re.split("|".join(map(re.escape, base.get_added_vocab())), text))
        model = new_pupil(family, tokenizer, seed)
        opening = render(tokenizer, template, [{"role": "user", "content": "?"}])
        preamble = tokenizer.encode(opening[: opening.rindex("?")])
        label = partial(labelled_turns, tokenizer, template)

    def batch(step: int) -> list[Row]:
        # The system prompt is most of a conversation and never changes, so most steps see only its end.
        whole = step % 16 == 15 and step > STEPS // 2
        start = preamble if whole else preamble[-rng.randint(1, 12) :]
        return [teaching.row(start, label(lesson(rng))) for _ in range(ROWS)]

    model = teaching.teach(tokenizer, batch, STEPS, seed=seed, device=device, model=model)
    if family == "gpt-oss":
        save_mxfp4(model, folder)
    else:
        model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--family", choices=TEMPLATES, default="qwen3.5")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--seed", type=int, default=0)
    flags, started = parser.parse_args(), time.monotonic()
    build(flags.folder, flags.family, flags.device, flags.seed)
    print(f"wrote {flags.folder} in {time.monotonic() - started:.0f} s")
