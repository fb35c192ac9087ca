"""Full-parameter training of a small model on dialogues, through transformers."""

import torch

from tests.support.checkpoints import new_model

UNTRAINED = -100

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


def preamble(tokenizer, system, tools):
    """The ids that come before the first user message."""
    messages = [{"role": "system", "content": system}, {"role": "user", "content": ""}]
    text = tokenizer.apply_chat_template(messages, tools=tools, tokenize=False)
    return tokenizer.encode(text[: text.rindex("<|im_start|>user")])


def labelled_turns(tokenizer, messages, thinking):
    """(ids, labels) for each assistant turn with what leads to it. Only the model's own words are labels."""
    text = tokenizer.apply_chat_template(messages, tokenize=False)
    opening = "<|im_start|>assistant\n<think>\n" + ("" if thinking else "\n</think>\n\n")
    context, *rest = text.split(opening)
    turns = []
    for turn in rest:
        reply, end, following = turn.partition("<|im_end|>")
        given, written = tokenizer.encode(context + opening), tokenizer.encode(reply + end)
        turns.append((given + written, [UNTRAINED] * len(given) + written))
        context = following
    return turns


def row(start, turns):
    """(ids, labels) of one sequence: the ids `start`, then the turns."""
    ids, labels = list(start), [UNTRAINED] * len(start)
    for more, targets in turns:
        ids, labels = ids + more, labels + targets
    return ids, labels


def _loss(model, rows):
    width = max(len(ids) for ids, _ in rows)
    ids = torch.tensor([ids + [0] * (width - len(ids)) for ids, _ in rows], device=model.device)
    labels = torch.tensor([x[1:] + [UNTRAINED] * (width + 1 - len(x)) for _, x in rows], device=model.device)
    hidden, trained = model.model(ids, use_cache=False).last_hidden_state, labels != UNTRAINED
    return torch.nn.functional.cross_entropy(model.lm_head(hidden[trained]), labels[trained])


def _pupil(tokenizer, seed):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = new_model("qwen3.5", tokenizer, **_SHAPE)
        for name, weight in model.named_parameters():
            if name.endswith("A_log"):
                weight.data = torch.linspace(0.02, 0.2, len(weight)).log()  # remember for tens of tokens
            if name.endswith("dt_bias"):
                weight.data.zero_()
            if "conv1d" in name:
                weight.data.normal_(0, 0.4)
    return model


@torch.enable_grad()
def teach(tokenizer, batch, steps, *, seed=0, device="cpu", model=None):
    """`model`, or a new Qwen3.5, after `steps` updates, each on the rows that `batch(step)` gives."""
    model = (model or _pupil(tokenizer, seed)).to(device)
    matrices, experts, rest = [], [], []
    for name, weight in model.named_parameters():
        is_matrix = "proj" in name and weight.ndim == 2 and min(weight.shape) > 8
        (experts if ".experts." in name else matrices if is_matrix else rest).append(weight)
    # At the rate of the rest, the experts' outputs would grow until they drown attention's.
    groups = [{"params": rest}, {"params": experts, "lr": 0.002}]
    optimizers = [
        torch.optim.Muon(matrices, lr=0.015, momentum=0.9, weight_decay=0.1),
        torch.optim.AdamW(groups, lr=0.01, betas=(0.9, 0.98), weight_decay=0.0),
    ]
    schedules = [torch.optim.lr_scheduler.LambdaLR(x, lambda step: 1 - step / steps) for x in optimizers]
    for step in range(steps):
        _loss(model, batch(step)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            schedule.step()
        model.zero_grad()
    return model
