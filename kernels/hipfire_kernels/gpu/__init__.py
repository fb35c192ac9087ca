"""The `KernelBackend` for GPUs, written in Triton.

Three rules make the forward kernels batch invariant:

- A sum across a tile is a matrix product, which walks its inner axis in order whatever the tile's size.
- Every other reduction has one block shape for a given model.
- A kernel with several variants turns multiply-add fusion off, so that each rounds as it is written.

In kernel signatures, upper-case parameters are compile-time constants, BM, BN and BK are a tile's rows,
columns and depth, and `x_row` is the row stride of `x`.
"""

from hipfire_kernels.gpu.attention import attention, attention_q8, span_limits, store_kv
from hipfire_kernels.gpu.attention_backward import attention_backward
from hipfire_kernels.gpu.convolution import convolve, convolve_backward
from hipfire_kernels.gpu.experts import combine, grouped_linear, route
from hipfire_kernels.gpu.head_backward import logprob_gradient
from hipfire_kernels.gpu.linear import linear, logits, lora_rank, start_linear
from hipfire_kernels.gpu.lora_backward import lora_backward
from hipfire_kernels.gpu.q8 import store_q8
from hipfire_kernels.gpu.recurrence import delta_gates, recur, recur_chunk
from hipfire_kernels.gpu.recurrence_backward import recur_backward
from hipfire_kernels.gpu.rescoring import draw_rescored
from hipfire_kernels.gpu.rows import (
    glu,
    glu_backward,
    rms_norm,
    rms_norm_add,
    rms_norm_backward,
    rope,
    sigmoid_gate,
    sigmoid_gate_backward,
    softcap,
)
from hipfire_kernels.gpu.sampling import draw, entropy, keep_largest, log_softmax, sample
from hipfire_kernels.gpu.state_slots import state_shape
from hipfire_kernels.gpu.tiles import warmup_rows
from hipfire_kernels.gpu.unpack import dequantize, rotate

__all__ = [
    "attention",
    "attention_backward",
    "attention_q8",
    "combine",
    "convolve",
    "convolve_backward",
    "delta_gates",
    "dequantize",
    "draw",
    "draw_rescored",
    "entropy",
    "glu",
    "glu_backward",
    "grouped_linear",
    "keep_largest",
    "linear",
    "log_softmax",
    "logits",
    "logprob_gradient",
    "lora_backward",
    "lora_rank",
    "recur",
    "recur_backward",
    "recur_chunk",
    "rms_norm",
    "rms_norm_add",
    "rms_norm_backward",
    "rope",
    "rotate",
    "route",
    "sample",
    "sigmoid_gate",
    "sigmoid_gate_backward",
    "softcap",
    "span_limits",
    "start_linear",
    "state_shape",
    "store_kv",
    "store_q8",
    "warmup_rows",
]
