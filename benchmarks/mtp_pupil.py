"""A small Qwen3.5 that learns this package's source code, with an MTP head that learns to predict it."""

from pathlib import Path

import torch
import torch.nn.functional as F

import art_hipfire as art
from tests.support.checkpoints import new_model, save_published
from tests.support.mtp_head import ReferenceHead
from tests.support.tokenizer import make_tokenizer

MESSAGES = [{"role": "user", "content": "Write code."}]
REPLY_TOKENS = 160

_SHAPE = {
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_hidden_layers": 8,
    "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
}


@torch.enable_grad()
def teach(folder: Path, device: str, steps: int, rows: int) -> None:
    """Trains on `rows` random excerpts in each step, and saves a checkpoint in the published layout."""
    torch.manual_seed(0)
    tokenizer = make_tokenizer("qwen3.5")
    sources = "\n".join(path.read_text() for path in sorted(Path(art.__file__).parent.rglob("*.py")))
    corpus = torch.tensor(tokenizer.encode(sources[: 4 * steps * rows * REPLY_TOKENS]), device=device)
    opening = tokenizer.apply_chat_template(MESSAGES, tokenize=False, add_generation_prompt=True)
    prompt = torch.tensor(tokenizer.encode(opening), device=device).expand(rows, -1)
    reply = slice(prompt.shape[1] - 1, None)  # the positions that predict a token of the reply

    model = new_model("qwen3.5-published", tokenizer, **_SHAPE).to(device)
    head = ReferenceHead(model).to(device)
    optimizers = _optimizers([*model.named_parameters(), *head.named_parameters()])
    schedules = [torch.optim.lr_scheduler.LambdaLR(x, lambda step: 1 - step / steps) for x in optimizers]
    for step in range(steps):
        starts = torch.randint(len(corpus) - REPLY_TOKENS, (rows, 1))
        ids = torch.cat([prompt, corpus[(starts + torch.arange(REPLY_TOKENS)).to(device)]], 1)
        hidden = model.model(ids[:, :-1], use_cache=False).last_hidden_state
        logits = model.lm_head(hidden[:, reply]).flatten(0, 1)
        model_loss = F.cross_entropy(logits, ids[:, 1:][:, reply].flatten())
        # The head learns the model's distribution, and its loss changes none of the model's weights.
        drafted = head(model.model.embed_tokens(ids[:, 1:-1]).detach(), hidden[:, :-1].detach())
        head_logits = F.linear(drafted[:, -REPLY_TOKENS:], model.lm_head.weight.detach()).flatten(0, 1)
        divergence = F.kl_div(head_logits.log_softmax(-1), logits.detach().softmax(-1), reduction="batchmean")
        (model_loss + divergence).backward()
        for part in (model, head):
            torch.nn.utils.clip_grad_norm_(part.parameters(), 1.0)
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        if (step + 1) % 50 == 0 or step + 1 == steps:
            print(f"step {step + 1}: loss {model_loss.item():.3f}, the head's KL {divergence.item():.3f}")
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save_pretrained(folder)
    save_published(model.cpu(), head.cpu(), folder)


def _optimizers(parameters: list[tuple[str, torch.nn.Parameter]]) -> list[torch.optim.Optimizer]:
    """Muon for the layers' matrices, and AdamW for the rest. DeltaNet's heads get a memory to begin with."""
    matrices, rest = [], []
    for name, weight in parameters:
        if name.endswith("A_log"):
            weight.data.copy_(torch.linspace(0.02, 0.5, len(weight)).log())
        elif name.endswith("dt_bias"):
            weight.data.zero_()
        elif "conv1d" in name:
            weight.data.normal_(0, 0.4)
        is_matrix = ("proj" in name or name == "fc.weight") and min(weight.shape) > 8
        (matrices if is_matrix else rest).append(weight)
    return [
        torch.optim.Muon(matrices, lr=0.015, momentum=0.9, weight_decay=0.1),
        torch.optim.AdamW(rest, lr=0.005, betas=(0.9, 0.98), weight_decay=0.0),
    ]
