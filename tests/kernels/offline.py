"""Compiles the kernels for a GPU that is not there, at Qwen3.5-9B's shapes.

python -m tests.kernels.offline sm_90
"""

import sys
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import torch
from triton.backends.compiler import GPUTarget
from triton.language import target_info
from triton.runtime import jit

from hipfire_kernels import gpu
from hipfire_kernels.gpu import tiles
from hipfire_kernels.layout import (
    GELU_TANH,
    SILU,
    Activation,
    AttentionOptions,
    PackedLora,
    Segment,
    Segments,
    Tree,
)
from hipfire_kernels.mxfp4 import Mxfp4Weight
from hipfire_kernels.packed import QuantizedWeight
from hipfire_kernels.q8 import Q8Pool
from hipfire_kernels.short_step import StepShape

# Name -> (target, the shared memory that one block may use).
TARGETS = {
    "sm_90": (GPUTarget("cuda", 90, 32), 227 << 10),
    "sm_86": (GPUTarget("cuda", 86, 32), 99 << 10),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 64 << 10),
    "gfx1100": (GPUTarget("hip", "gfx1100", 32), 64 << 10),
}
META = torch.device("meta")


@contextmanager
def compiling(name):
    """Turns every launch into a compilation, and yields the list of compiled kernels."""
    target, shared = TARGETS[name]
    kernels, launch = [], jit.JITFunction.run
    driver = SimpleNamespace(
        get_current_device=lambda: name, get_current_stream=lambda _: 0, get_current_target=lambda: target
    )

    def run(self, *args, grid, warmup, **options):
        kernel = launch(self, *args, grid=grid, warmup=True, **options)
        kernels.extend([kernel] * (kernel not in kernels))

    with (
        mock.patch.object(jit.JITFunction, "run", run),
        mock.patch.object(jit, "driver", SimpleNamespace(active=driver)),
        mock.patch.object(target_info, "driver", SimpleNamespace(active=driver)),
        mock.patch.object(tiles, "has_large_shared_memory", lambda _: shared > 200 << 10),
    ):
        yield kernels


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device=META)


def floats(*shape):
    return empty(*shape, dtype=torch.float32)


def adapted(rows, weight, sizes, bias=None):
    """As a layer calls it: with adapters, and with a residual unless it stacks projections."""
    (outputs, inputs), width = weight.shape, 16 * len(sizes)
    lora = PackedLora(
        empty(4, width, inputs), empty(4, outputs, width), sizes, empty(rows, dtype=torch.int32)
    )
    gpu.linear(empty(rows, inputs), weight, bias, lora, empty(rows, outputs) if len(sizes) == 1 else None)


def adapted_head(rows, weight):
    vocab, inputs = weight.shape
    lora = PackedLora(empty(4, 16, inputs), empty(4, vocab, 16), (vocab,), empty(rows, dtype=torch.int32))
    gpu.logits(empty(rows, inputs), weight, lora)


def linear():
    *heights, tallest = tiles.warmup_rows()  # which adds no tile, only another way to sum LoRA's pieces
    for rows in heights:
        for sizes in ((4096,), (8192, 4096, 32, 32)):
            adapted(rows, empty(sum(sizes), 4096), sizes)
    adapted(192, empty(24576, 4096), (12288, 12288))
    adapted(1, empty(4608, 3584), (3584, 512, 512), bias=empty(4608))  # Qwen2.5-7B's
    gpu.logits(empty(2, 4096), empty(248320, 4096))
    adapted_head(heights[-1], empty(248320, 4096))
    widest = PackedLora(empty(1, 128, 4096), empty(1, 4096, 128), (4096,))  # the highest rank
    gpu.linear(empty(tallest, 4096), empty(4096, 4096), None, widest, None)
    stacked = PackedLora(empty(1, 64, 4096), empty(1, 12352, 64), (8192, 4096, 32, 32))
    middling = PackedLora(empty(1, 32, 4096), empty(1, 4096, 32), (4096,))
    for lora in (stacked, middling):
        outputs, width = lora.b.shape[1:]
        gpu.lora_backward(empty(tallest, outputs), empty(tallest, 4096), lora, floats(tallest, width))


def packed():
    def mq4(outputs, inputs=4096):
        codes = empty(outputs, inputs // 4, dtype=torch.int16)
        scales = empty(outputs, inputs // 64, dtype=torch.float16)
        return QuantizedWeight(codes, scales, torch.bfloat16, floats(inputs) if outputs > 4096 else None)

    q8 = QuantizedWeight(
        empty(4096, 4096, dtype=torch.int8), empty(4096, 128, dtype=torch.float16), torch.bfloat16
    )
    for rows in tiles.warmup_rows():
        for weight in (mq4(4096), mq4(4096, 12288), q8):
            adapted(rows, weight, (4096,))
        for sizes in ((8192, 4096, 32, 32), (12288, 12288)):
            adapted(rows, mq4(sum(sizes)), sizes)
        gpu.logits(empty(rows, 4096), mq4(248320))
    adapted_head(2, mq4(248320))
    type_13 = replace(mq4(4096), scales=floats(4096, 32))
    gpu.logits(empty(2, 4096), type_13)
    gpu.rms_norm(empty(2, 4096), floats(4096), 1e-6, None, mq4(16))
    gpu.glu(empty(2, 8192), SILU, mq4(16))
    gpu.rms_norm(empty(2, 32, 128), floats(128), 1e-6, empty(2, 32, 128), mq4(16))
    gpu.sigmoid_gate(empty(2, 16, 256), empty(2, 16, 256), mq4(16))
    for weight in (mq4(16), type_13, q8):
        gpu.dequantize(weight, torch.bfloat16)


def rows():
    x, heads = empty(9, 4096), empty(9, 32, 128)
    for tensor, gate in ((x, None), (heads, heads)):
        gpu.rms_norm(tensor, floats(tensor.shape[-1]), 1e-6, gate)
        gpu.rms_norm_backward(tensor, tensor, floats(tensor.shape[-1]), 1e-6, gate)
    for activation in (SILU, GELU_TANH, Activation("clamped_silu", 1.702, 7.0)):
        gpu.glu_backward(gpu.glu(x, activation), x, activation)
    gpu.sigmoid_gate_backward(gpu.sigmoid_gate(heads, heads), heads, heads)
    gpu.rope(empty(9, 16, 256), floats(9, 32), floats(9, 32))
    gpu.delta_gates(empty(9, 64), floats(32), floats(32))
    gpu.draw(gpu.log_softmax(floats(2, 248320), floats(2), None), empty(2, dtype=torch.int64))
    gpu.draw_rescored(floats(2, 248320), x[:2], empty(248320, 4096), floats(2), empty(2, dtype=torch.int64))
    gpu.sample(
        floats(2, 248320),
        floats(2),
        None,
        empty(2, dtype=torch.int64),
        empty(2, dtype=torch.int32),
        floats(2),
    )
    for factor in (None, floats(1)):
        gpu.rms_norm_add(empty(9, 2816), floats(2816), 1e-6, empty(9, 2816), factor)
    capped = gpu.softcap(floats(2, 262144), 30.0)
    gpu.logprob_gradient(capped, *empty(2, 16, dtype=torch.int64), x.dtype, capped)
    gpu.entropy(floats(2, 248320))
    gpu.logprob_gradient(floats(2, 248320), *empty(2, 16, dtype=torch.int64), x.dtype)
    gpu.keep_largest(floats(2, 248320), floats(2), empty(2, dtype=torch.int64))


def attention():
    tree, q = Tree([9], [-1], META), empty(9, 16, 256)
    shape = StepShape(64, 64, 64, False, gpu.span_limits([(4, 256, None), (8, 256, None)], q))
    decode = shape.unpack(empty(shape.size(64), dtype=torch.int32))
    for heads in (4, 2):  # the 9B's and the 35B-A3B's
        k, pages, pool = empty(9, heads, 256), empty(9, dtype=torch.int32), Q8Pool.empty(9, heads, 256, META)
        gpu.store_kv(k, k, empty(2, 9, heads, 256), pages)
        gpu.attention(q, k, k, tree.table, decode)
        kept = gpu.attention(q, k, k, tree.table, tree.segments, for_backward=True)[1:]
        gpu.attention_backward(q, q, k, k, *kept, tree=tree)
        gpu.store_q8(k, k, pool, pages)
        for segments in (tree.segments, decode):
            gpu.attention_q8(q, pool, tree.table, segments)


def other_attention():
    """The windowed layers of gpt-oss-20b, and the global ones of Gemma 4 26B-A4B."""
    tree = Tree([9], [-1], META)
    for heads, kv_heads, dim, window, sinks in ((64, 8, 64, 128, floats(64)), (16, 2, 512, None, None)):
        q, k, options = empty(9, heads, dim), empty(9, kv_heads, dim), AttentionOptions(window, None, sinks)
        shape = StepShape(8, 8, 8, False, gpu.span_limits([(8, dim, window)], q))
        gpu.attention(q, k, k, tree.table, shape.unpack(empty(shape.size(8), dtype=torch.int32)), options)
        kept = gpu.attention(q, k, k, tree.table, tree.segments, options, for_backward=True)[1:]
        gpu.attention_backward(q, q, k, k, *kept, tree=tree, options=options)


def deltanet():
    tree, x, windows = Tree([9], [-1], META), empty(9, 8192), empty(2, 3, 8192)
    for segments in (tree.segments, Segments.of([Segment(0, 1, 0, 0, 0, 1)], META)):
        gpu.convolve(x, floats(4, 8192), windows, segments, x)
    mixed = StepShape(16, 8, 16, True, gpu.span_limits([], x))
    gpu.convolve(
        x, floats(4, 8192), empty(2, 10, 8192), mixed.unpack(empty(mixed.size(0), dtype=torch.int32)), x
    )
    gpu.convolve_backward(x, x, floats(4, 8192), windows, floats(2, 3, 8192), tree)
    inputs = empty(9, 32, 128), empty(9, 32, 128), floats(9, 64)
    gpu.recur(*inputs, floats(2, *gpu.state_shape(32, 128, 128, x.dtype)), tree.segments, empty(9, 32, 128))
    gpu.recur_backward(empty(9, 32, 128), *inputs, [], floats(2, 32, 128, 128), tree)


def experts():
    """At Qwen3.5-35B-A3B's shapes."""
    plain = empty(256, 1024, 2048)
    packed = QuantizedWeight(
        empty(256, 1024, 512, dtype=torch.int16), empty(256, 1024, 32, dtype=torch.float16), plain.dtype
    )
    for rows in (2, 17, 257, 1025):
        x, (weights, routes) = empty(rows, 2048), gpu.route(floats(rows, 257), 8)
        wide = gpu.grouped_linear(x, plain, routes)
        gpu.grouped_linear(x.half(), packed, routes)
    for weight in (plain, packed):
        gpu.combine(gpu.grouped_linear(wide, weight, routes, transposed=True), weights, x, x)


def mxfp4_experts():
    """At gpt-oss-20b's shapes."""
    weight = Mxfp4Weight.empty((32, 5760, 2880), torch.bfloat16, META)
    for rows in (2, 17, 257, 1025):
        _, routes = gpu.route(floats(rows, 33), 4, floats(32))
        wide = gpu.grouped_linear(empty(rows, 2880), weight, routes, empty(32, 5760), floats(32))
    gpu.grouped_linear(wide, weight, routes, transposed=True)


PARTS = (linear, packed, rows, attention, other_attention, deltanet, experts, mxfp4_experts)

if __name__ == "__main__":
    with compiling(sys.argv[1]) as compiled:
        for part in PARTS:
            part()
    for kernel in compiled:
        name = f"{kernel.src.fn.__module__.rpartition('.')[2]}.{kernel.name}"
        print(f"{name:32} {kernel.metadata.shared:7} bytes of shared memory")
