"""Comparing a loaded network's logits with those that transformers computes from the same checkpoint."""

from copy import copy
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from art_hipfire.cli.doctor.reference import Reference
from art_hipfire.models.decoder import Network
from art_hipfire.models.masks import GrammarMasks
from art_hipfire.train.logprob_model import LogprobModel

_FLOAT32_BOUND = 1e-4
_FLOAT32_EXPERTS_BOUND = 1e-3  # At a near tie, the two sides' routers may pick different experts.
_BFLOAT16_FACTOR = 2  # times the error of transformers' own bfloat16
_MAX_TOKENS = 256
_TEXT = """The ferry to the island leaves at 7:40 every morning, except on Sundays, when it waits for the
train from the coast. A ticket costs 12 euros, or 20 for the round trip, and bicycles travel free. Last
winter the crossing was cancelled nine times, mostly for fog, so the harbour master now posts a forecast
on the evening before.

def fare(adults: int, round_trip: bool = False) -> int:
    return adults * (20 if round_trip else 12)

Question: Three adults go to the island and come back on the same day. What do they pay, and when does
their ferry leave if the day is a Tuesday?
Answer: They pay 3 * 20 = 60 euros, and the ferry to the island leaves at 7:40.
{"name": "book_ferry", "arguments": {"adults": 3, "round_trip": true, "day": "Tuesday"}}
"""


@dataclass(frozen=True)
class LogitsComparison:
    """How far our logits are from transformers' in float32, by `relative_error`."""

    tokens: int
    error: float
    bound: float
    quantization_kl: float | None  # in nats a token, from the unquantised model; None unless ours is MQ4

    @property
    def agrees(self) -> bool:
        """Whether rounding explains the error."""
        return self.error <= self.bound

    def describe(self) -> str:
        """One line with the verdict and the figures."""
        verdict = "agree with" if self.agrees else "DIFFERENT from"
        line = f"{verdict} transformers: an error of {self.error:.2g} over {self.tokens} tokens"
        line += f", where {self.bound:.2g} is allowed"
        if self.quantization_kl is not None:
            line += f"; MQ4 itself costs a KL divergence of {self.quantization_kl:.2g} nats a token"
        return line


def compare_logits(model: str, network: Network, tokenizer: Any, *, mq4: bool) -> LogitsComparison:
    """Runs a fixed text through both sides. Raises NoReferenceError if transformers cannot run the model.

    Quantisation moves logits as far as many a fault does. So with `mq4`, transformers gets the same
    rounded weights, and our keys and values are never rounded to Q8.
    """
    tokens = _encode_text(tokenizer)[: min(_MAX_TOKENS, network.config.context)]
    unrounded = copy(network)
    unrounded.config = network.config.with_kv(None)
    ours = LogprobModel(unrounded, GrammarMasks(None, network.config.vocab)).logits(tokens).cpu().float()

    reference = Reference(model, network)
    exact = reference.logits(tokens, torch.float32, mq4=mq4)
    if network.dtype == torch.bfloat16:
        bound = _BFLOAT16_FACTOR * relative_error(reference.logits(tokens, torch.bfloat16, mq4=mq4), exact)
    else:
        bound = _FLOAT32_EXPERTS_BOUND if any(layer.experts for layer in network.layers) else _FLOAT32_BOUND
    kl = _kl_divergence(reference.logits(tokens, torch.float32, mq4=False), ours) if mq4 else None
    return LogitsComparison(len(tokens), relative_error(ours, exact), bound, kl)


def _encode_text(tokenizer: Any) -> list[int]:
    """Gemma 4 predicts nonsense without its BOS, which its chat template writes and its tokenizer may not."""
    tokens = tokenizer.encode(_TEXT)
    bos = tokenizer.bos_token_id
    if bos is not None and tokens[0] != bos and "bos_token" in str(tokenizer.chat_template):
        return [bos, *tokens]
    return tokens


def relative_error(logits: Tensor, exact: Tensor) -> float:
    """The median over tokens of the error's standard deviation, as a share of the exact logits' own.

    A constant added to a token's logits changes no probability, and so does not count. The median ignores
    the few tokens that rounding sends to another expert.
    """
    return ((logits - exact).std(-1) / exact.std(-1)).median().item()


def _kl_divergence(exact: Tensor, logits: Tensor) -> float:
    return F.kl_div(
        logits.log_softmax(-1), exact.log_softmax(-1), reduction="batchmean", log_target=True
    ).item()
