"""The `KernelBackend` for CPUs, written in torch.

The forward kernels avoid every torch operation whose bits depend on where a row stands in its batch.
"""

from hipfire_kernels.cpu.attention import attention, attention_backward, attention_q8, store_kv, store_q8
from hipfire_kernels.cpu.deltanet import (
    convolve,
    convolve_backward,
    delta_gates,
    recur,
    recur_backward,
    recur_chunk,
    state_shape,
)
from hipfire_kernels.cpu.experts import combine, grouped_linear, route
from hipfire_kernels.cpu.head_backward import logprob_gradient
from hipfire_kernels.cpu.linear import (
    dequantize,
    limit_onednn_caches,
    linear,
    logits,
    lora_backward,
    lora_rank,
    rotate,
    start_linear,
    warmup_rows,
)
from hipfire_kernels.cpu.rows import (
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
from hipfire_kernels.cpu.sampling import draw, draw_rescored, entropy, keep_largest, log_softmax, sample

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
    "limit_onednn_caches",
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
    "start_linear",
    "state_shape",
    "store_kv",
    "store_q8",
    "warmup_rows",
]
