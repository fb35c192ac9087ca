"""Products with packed weights, against unpacking and then multiplying, and against other batches."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from hipfire_kernels import cpu, gpu
from hipfire_kernels.gpu import tiles
from hipfire_kernels.layout import SILU, PackedLora
from hipfire_kernels.packed import quantize
from tests.kernels.cases import DEVICE, INTERPRETED, close, dtypes, host, rand, same, seeded  # noqa: F401

# Kind, inputs and stacked outputs. MQ4 sums these in one piece or in several.
SHAPES = [("mq4", 256, (20, 4)), ("mq4", 1024, (12,)), ("q8", 160, (40, 4))]
if not INTERPRETED:
    SHAPES = [
        ("mq4", 512, (8192, 256, 32)),
        ("mq4", 1024, (64,)),
        ("mq4", 1024, (8192, 32)),
        ("mq4", 2560, (1000,)),
        ("mq4", 6144, (1024,)),
        ("q8", 576, (960,)),
    ]


@dtypes
@pytest.mark.parametrize(("kind", "inputs", "sizes"), SHAPES)
def test_packed_linear(dtype, kind, inputs, sizes, monkeypatch):
    if INTERPRETED:
        monkeypatch.setattr(tiles, "_FUSED_ROWS", 17)
    rows, outputs = 18 if INTERPRETED else 1100, sum(sizes)
    x, weight = rand(rows, inputs, dtype=dtype), quantize(rand(outputs, inputs, scale=0.1), kind, dtype)
    if len(sizes) > 1 and kind == "mq4":
        weight = replace(weight, awq=rand(inputs, scale=0.5).exp())
    if inputs == 1024:  # as type 13 has them
        scales = weight.scales.unflatten(1, (-1, 4))[..., :2].flatten(1)
        weight = replace(weight, scales=scales.float() * 1.001)
    bias, residual = rand(outputs, dtype=dtype), rand(rows, outputs, dtype=dtype)
    a = rand(2, len(sizes) * 16, inputs, dtype=dtype, scale=0.1)
    b = torch.stack([torch.block_diag(*(rand(n, 16, dtype=dtype, scale=0.1) for n in sizes))] * 2)
    slots = torch.randint(-1, 2, (rows,), dtype=torch.int32, device=DEVICE)
    whole = gpu.linear(x, weight, bias, PackedLora(a, b, sizes, slots), residual)
    lora = PackedLora(*host(a, b), sizes, slots.cpu())
    inputs, dense, offset, skip = host(x, weight.dense(), bias, residual)
    close(whole, cpu.linear(inputs, dense, offset, lora, skip), dtype)
    logits = gpu.logits(x, weight)  # float32 shows a change of order that bfloat16 would round away
    for n in (2,) if INTERPRETED else (1, 2, 9, 17, 65, 300):
        same(gpu.linear(x[:n], weight, bias, PackedLora(a, b, sizes, slots[:n]), residual[:n]), whole[:n])
        same(gpu.logits(x[:n], weight), logits[:n])


@pytest.mark.parametrize("kind", ["mq4", "q8"])
def test_every_device_packs_and_unpacks_alike(kind):
    weight = rand(3, 20, 512, dtype=torch.bfloat16, scale=0.02)
    here, there = quantize(weight, kind, torch.float32), quantize(weight.cpu(), kind, torch.float32)
    assert torch.equal(here.codes.cpu(), there.codes) and torch.equal(here.scales.cpu(), there.scales)
    for dtype in (torch.float32, torch.float16):
        assert torch.equal(gpu.dequantize(here, dtype).cpu(), there.values().to(dtype))


fusing = pytest.mark.skipif(bool(torch.version.hip), reason="AMD rotates in a kernel of its own")


@fusing
@dtypes
@pytest.mark.parametrize("dim", [256, 768] if INTERPRETED else [256, 2560, 4096])
def test_a_fused_rotation_changes_no_bit(dtype, dim):
    next_weight, x, weight = (
        quantize(rand(1, dim), "mq4", dtype),
        rand(2 if INTERPRETED else 7, 2 * dim, dtype=dtype),
        rand(dim),
    )
    for operation in (partial(gpu.rms_norm, x[:, :dim], weight, 1e-6, None), partial(gpu.glu, x, SILU)):
        fused, plain = operation(next_weight), operation(None)
        assert gpu.rotate(fused, None) is vars(fused)["rotated"]
        same(fused, plain)
        same(gpu.rotate(fused, None), gpu.rotate(plain, None))


@fusing
@dtypes
@pytest.mark.parametrize(("heads", "dim"), [(6, 128), (3, 256), (8, 96)])
def test_a_rotation_fused_across_heads_changes_no_bit(dtype, heads, dim):
    next_weight = quantize(rand(1, heads * dim), "mq4", dtype)
    x, gate = rand(3, heads, 2 * dim, dtype=dtype).chunk(2, -1)
    for operation in (partial(gpu.rms_norm, x, rand(dim), 1e-6, gate), partial(gpu.sigmoid_gate, x, gate)):
        fused, plain = operation(next_weight), operation(None)
        rotated = gpu.rotate(fused.flatten(1), None)
        assert (rotated is vars(fused).get("rotated")) == (dim != 96)
        same(fused, plain)
        same(rotated, gpu.rotate(plain.flatten(1), None))
        same(gpu.rotate(fused.flatten(1)[1:], None), rotated[1:])
