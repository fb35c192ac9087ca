"""The LM head with adapters: float32 logits of a vocabulary's width, from plain and from packed weights."""

import pytest
import torch
import torch.nn.functional as F

from hipfire_kernels import cpu, gpu
from hipfire_kernels.layout import PackedLora
from hipfire_kernels.packed import quantize
from tests.kernels.cases import DEVICE, INTERPRETED, close, dtypes, host, rand, same, seeded  # noqa: F401


@dtypes
@pytest.mark.parametrize("kind", ["plain", "mq4", "q8"])
@pytest.mark.parametrize("vocab", [75] if INTERPRETED else [32_003, 248_320])
def test_logits(dtype, kind, vocab):
    rows = 18 if INTERPRETED else 300
    x = rand(rows, 256, dtype=dtype)
    weight = dense = rand(vocab, 256, dtype=dtype, scale=0.1)
    if kind != "plain":
        weight = quantize(weight, kind, dtype)
        dense = weight.dense()
    a = rand(3, 16, 256, dtype=dtype, scale=0.1)
    b = rand(3, vocab, 16, dtype=dtype, scale=0.1)
    slots = torch.randint(-1, 3, (rows,), dtype=torch.int32, device=DEVICE)
    whole = gpu.logits(x, weight, PackedLora(a, b, (vocab,), slots))
    assert whole.dtype == torch.float32
    few = PackedLora(*host(a, b), (vocab,), slots[:18].cpu())
    close(whole[:18], cpu.logits(*host(x[:18], dense), few), dtype)
    for n in (2,) if INTERPRETED else (1, 2, 9, 17, 33, 65):
        same(gpu.logits(x[:n], weight, PackedLora(a, b, (vocab,), slots[:n])), whole[:n])
    same(gpu.logits(x, weight)[slots < 0], whole[slots < 0])
    # The trainer has one adapter at its own rank, where the engine pads all to the highest.
    padded = PackedLora(F.pad(a[2:], (0, 0, 0, 16)), F.pad(b[2:], (0, 16)), (vocab,))
    same(gpu.logits(x, weight, padded)[slots == 2], whole[slots == 2])
