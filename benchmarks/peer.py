"""The usual stack on the GPU workloads: transformers, PEFT and fla-core.

    python benchmarks/peer.py --json peer.json

On Hopper, fla-core's backward pass needs Triton 3.7.1 or later. Its first run autotunes for minutes.
"""

import argparse
import json
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
import workloads as w
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM


def build() -> Any:
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**w.SHAPES["9b"]), dtype=torch.bfloat16)
    # bfloat16 adapters, which are faster than PEFT's default of float32.
    model = get_peft_model(
        model, LoraConfig(r=w.RANK, target_modules="all-linear"), autocast_adapter_dtype=False
    )
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(0, 0.01)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return model


def update(model: Any, optimizer: Any, episodes: list[tuple[w.Ids, list[int]]]) -> None:
    """One sequence at a time, with logits at the trained positions alone."""
    model.train()
    for ids, trained in episodes:
        row, at = torch.tensor(ids, device="cuda"), torch.tensor(trained, device="cuda")
        logits = model(input_ids=row[None], logits_to_keep=at - 1, use_cache=False).logits[0]
        torch.nn.functional.cross_entropy(logits.float(), row[at]).backward()
    optimizer.step()
    optimizer.zero_grad()


def step(model: Any, optimizer: Any, turns: int = w.TURNS, length: int = w.TURN) -> None:
    model.eval()
    ids = torch.tensor(
        [w.tokens(w.PROMPT, group) for group in range(w.GROUPS) for _ in range(w.GROUP)]
    ).cuda()
    trained: list[int] = []
    for turn in range(turns):
        if turn:
            ids = torch.cat(
                [ids, torch.tensor([w.tokens(w.RESULT, turn, i) for i in range(len(ids))]).cuda()], 1
            )
        trained += range(ids.shape[1], ids.shape[1] + length)
        options = {"do_sample": True, "top_k": 0, "max_new_tokens": length, "min_new_tokens": length}
        ids = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), pad_token_id=0, **options)
    update(
        model, optimizer, [(tuple(row), trained) for row in ids.tolist()[: None if length == w.TURN else 1]]
    )


def measure() -> dict[str, Any]:
    torch.backends.cuda.enable_cudnn_sdp(False)  # with it, a decode step takes over twice as long
    result = w.machine()
    result["versions"] |= {name: version(name) for name in ("peft", "fla-core")}
    model = build().eval()
    optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], 1e-6, fused=True)
    prompt = torch.tensor([w.tokens(w.PROMPT)], device="cuda")
    with torch.no_grad():
        result["prefill_s"] = w.seconds(lambda: model(input_ids=prompt, logits_to_keep=1))
        with model.disable_adapter():
            result["prefill_without_adapter_s"] = w.seconds(lambda: model(input_ids=prompt, logits_to_keep=1))
    episodes = [
        (context + own, list(range(len(context), len(context + own)))) for context, own in w.rollouts()
    ]
    update(model, optimizer, episodes[:1])
    start = time.perf_counter()
    update(model, optimizer, episodes)
    torch.cuda.synchronize()
    result["train_s"] = time.perf_counter() - start
    print(result, flush=True)
    step(model, optimizer, turns=1, length=2)
    start = time.perf_counter()
    step(model, optimizer)
    torch.cuda.synchronize()
    return result | {"step_s": time.perf_counter() - start}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, required=True)
    parser.parse_args().json.write_text(json.dumps(measure(), indent=2) + "\n")
