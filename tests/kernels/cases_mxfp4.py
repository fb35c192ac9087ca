"""MXFP4 experts against the values that transformers reads from the same bytes."""

import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from hipfire_kernels import gpu
from hipfire_kernels.gpu import experts, mxfp4
from hipfire_kernels.mxfp4 import MAX_EXPONENT, Mxfp4Weight
from tests.kernels.cases import DEVICE, INTERPRETED, close, dtypes, same

EXPERTS, TOP = (3, 2) if INTERPRETED else (7, 4)


def random_weight(outputs, inputs, dtype, exponents):
    """A weight, and its values [experts, outputs, inputs]."""
    blocks = torch.randint(256, (EXPERTS, outputs, inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(*exponents, blocks.shape[:-1], dtype=torch.uint8)
    values = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).mT.cpu()
    return Mxfp4Weight.pack(blocks, scales, dtype, DEVICE), values


@dtypes
def test_every_code_and_scale_gives_its_published_value(dtype):
    torch.manual_seed(0)
    inputs = 160
    weight, values = random_weight(24 if INTERPRETED else 400, inputs, dtype, (40, MAX_EXPONENT + 1))
    assert torch.equal(weight.values().cpu(), values)
    assert torch.equal(mxfp4.dequantize(weight).float().cpu(), values)
    # A one-hot row picks out a column, so the product's own unpacking shows with no rounding.
    columns = torch.arange(0, inputs, 11 if INTERPRETED else 1)
    _, routes = gpu.route(torch.randn(len(columns), EXPERTS + 1, device=DEVICE), 1)
    picked = gpu.grouped_linear(torch.eye(inputs)[columns].to(DEVICE, dtype), weight, routes)
    assert torch.equal(picked.float().cpu(), values[routes.chosen[:, 0].cpu(), :, columns])


@dtypes
def test_products_both_ways_and_in_any_batch(dtype, monkeypatch):
    torch.manual_seed(0)
    rows, outputs, inputs = (6, 40, 192) if INTERPRETED else (1100, 480, 2880)
    monkeypatch.setattr(experts, "_SCRATCH_WEIGHTS", 2 * outputs * inputs)
    weight, values = random_weight(outputs, inputs, dtype, (118, 124))
    logits = torch.randn(rows, EXPERTS + 1, device=DEVICE)
    x, grad = (torch.randn(rows, width).to(DEVICE, dtype) for width in (inputs, outputs))
    bias = torch.randn(EXPERTS, outputs).to(DEVICE, dtype)

    def products(count):
        _, routes = gpu.route(logits[:count], TOP)
        out = gpu.grouped_linear(x[:count], weight, routes, bias)
        return routes.chosen.cpu(), out, gpu.grouped_linear(grad[:count], weight, routes, transposed=True)

    chosen, out, dx = products(rows)
    pairs = chosen, torch.arange(rows)[:, None]
    close(out, (x.float().cpu() @ values.mT + bias.float().cpu()[:, None])[pairs].flatten(0, 1), dtype)
    wanted_dx = (grad.float().cpu() @ values)[pairs].flatten(0, 1)
    close(dx, wanted_dx, dtype)
    for count in (2,) if INTERPRETED else (1, 9, 64, 200, 600):
        _, part, part_dx = products(count)
        same(part, out[: count * TOP])
        close(part_dx, wanted_dx[: count * TOP], dtype)
