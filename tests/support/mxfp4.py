"""Saving gpt-oss as it is published. transformers writes MXFP4 only with kernels that need a GPU."""

import json

import torch
from safetensors.torch import save_file

from hipfire_kernels.mxfp4 import MAGNITUDES

QUANTIZATION = {
    "modules_to_not_convert": [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ],
    "quant_method": "mxfp4",
}


def quantize(weight):
    """The blocks and scales of a weight [experts, inputs, outputs]."""
    blocks = weight.mT.unflatten(-1, (-1, 32))
    exponents = (blocks.abs().amax(-1, keepdim=True) / 6).log2().ceil().clamp(min=-127)
    nearest = ((blocks / exponents.exp2()).abs()[..., None] - torch.tensor(MAGNITUDES)).abs().argmin(-1)
    codes = (nearest + 8 * (blocks < 0)).to(torch.uint8)
    return (codes[..., ::2] | codes[..., 1::2] << 4).contiguous(), (exponents[..., 0] + 127).to(torch.uint8)


def save_mxfp4(model, folder):
    """The experts' matrices are rounded to MXFP4, and all else to bfloat16."""
    tensors = {}
    for name, weight in model.state_dict().items():
        if weight.ndim == 3:
            tensors[f"{name}_blocks"], tensors[f"{name}_scales"] = quantize(weight.cpu())
        else:
            tensors[name] = weight.cpu().bfloat16()
    if model.config.tie_word_embeddings:
        del tensors["lm_head.weight"]
    folder.mkdir(parents=True, exist_ok=True)
    save_file(
        {name: x.contiguous() for name, x in tensors.items()}, folder / "model.safetensors", {"format": "pt"}
    )
    config = model.config.to_dict() | {"architectures": [type(model).__name__], "dtype": "bfloat16"}
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": QUANTIZATION}))
