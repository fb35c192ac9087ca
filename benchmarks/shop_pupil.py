"""Build a small Qwen3.5-architecture model for examples/shop.py, where no pretrained one is at hand.

    python benchmarks/shop_pupil.py FOLDER
    python examples/shop.py --model FOLDER --learning-rate 2e-3 --steps 40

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
import sys
import time
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
# transformers would use these if it found them, and they take minutes to compile.
sys.modules.update(dict.fromkeys(["fla", "causal_conv1d"]))

from examples import shop  # noqa: E402
from tests.support import teaching  # noqa: E402
from tests.support.tokenizer import make_tokenizer  # noqa: E402

STEPS = 320
ROWS = 16


def lesson(rng: random.Random) -> list[dict[str, object]]:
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


def build(folder: Path, device: str, seed: int) -> None:
    rng, base = random.Random(seed), make_tokenizer("qwen3.5")
    system = {"role": "system", "content": shop.SYSTEM}
    texts = [base.apply_chat_template([system, *lesson(rng)], shop.TOOLS, tokenize=False) for _ in range(200)]
    tokenizer = base.train_new_from_iterator(texts, vocab_size=1000, show_progress=False)
    tokenizer.add_tokens([token for token in base.added_tokens_decoder.values() if not token.special])
    preamble = teaching.preamble(tokenizer, shop.SYSTEM, shop.TOOLS)

    def batch(step: int) -> list[tuple[list[int], list[int]]]:
        # The system prompt is most of a conversation and never changes, so most steps see only its end.
        whole = step % 16 == 15 and step > STEPS // 2
        start = preamble if whole else preamble[-rng.randint(1, 12) :]
        lessons = [teaching.labelled_turns(tokenizer, lesson(rng), thinking=False) for _ in range(ROWS)]
        return [teaching.row(start, turns) for turns in lessons]

    model = teaching.teach(tokenizer, batch, STEPS, seed=seed, device=device)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--seed", type=int, default=0)
    flags, started = parser.parse_args(), time.monotonic()
    build(flags.folder, flags.device, flags.seed)
    print(f"wrote {flags.folder} in {time.monotonic() - started:.0f} s")
