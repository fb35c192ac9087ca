"""The Triton kernels.

Three habits keep a row's bits independent of its batch. Sums across a tile are matrix products, which walk
their inner axis in order whatever the tile. Other reductions have one block shape for a given model. And
forward kernels with several variants turn multiply-add fusion off, so that each rounds as it is written.
"""

from hipfire_kernels.gpu.attention import attention, attention_q8, store_kv
from hipfire_kernels.gpu.attention_backward import attention_backward
from hipfire_kernels.gpu.convolution import convolve, convolve_backward
from hipfire_kernels.gpu.experts import combine, grouped_linear, route
from hipfire_kernels.gpu.linear import linear, logits, lora_rank
from hipfire_kernels.gpu.q8 import store_q8
from hipfire_kernels.gpu.recurrence import delta_gates, recur, state_shape
from hipfire_kernels.gpu.recurrence_backward import recur_backward
from hipfire_kernels.gpu.rows import (
    rms_norm,
    rms_norm_backward,
    rope,
    sigmoid_gate,
    sigmoid_gate_backward,
    swiglu,
    swiglu_backward,
)
from hipfire_kernels.gpu.sampling import draw, log_softmax
from hipfire_kernels.gpu.tiles import distinct_heights
from hipfire_kernels.gpu.unpack import rotate, values

__all__ = [
    "attention",
    "attention_backward",
    "attention_q8",
    "combine",
    "convolve",
    "convolve_backward",
    "delta_gates",
    "distinct_heights",
    "draw",
    "grouped_linear",
    "linear",
    "log_softmax",
    "logits",
    "lora_rank",
    "recur",
    "recur_backward",
    "rms_norm",
    "rms_norm_backward",
    "rope",
    "rotate",
    "route",
    "sigmoid_gate",
    "sigmoid_gate_backward",
    "state_shape",
    "store_kv",
    "store_q8",
    "swiglu",
    "swiglu_backward",
    "values",
]
