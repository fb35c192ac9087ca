"""Which tensors `weights="mq4"` quantises, and which of them the decoder can keep packed."""

import torch
from torch import Tensor

from art_hipfire.models.formats.source import ModelError
from art_hipfire.models.layers.weights import TensorLoader
from hipfire_kernels.packed import GROUP, Q8_GROUP, QuantizedWeight, quantize

_EMBEDDINGS = ("model.embed_tokens.weight", "model.embed_tokens_per_layer.weight")
_ROUTERS = (".mlp.gate.weight", ".shared_expert_gate.weight", ".router.proj.weight", ".router.weight")


def wants_mq4(weights: str | None) -> bool:
    """Reads the `weights` option. Raises ModelError for an unknown value."""
    if weights not in (None, "auto", "mq4"):
        raise ModelError(f"unsupported weights {weights!r}: use 'mq4', or 'auto' for what the model stores")
    return weights == "mq4"


def is_routed_experts(name: str) -> bool:
    """Whether the named tensor stacks a matrix, or a bias, for each of a layer's routed experts."""
    return ".experts." in name


def quantize_weight(
    name: str, weight: Tensor | QuantizedWeight, dtype: torch.dtype, device: torch.device
) -> Tensor | QuantizedWeight:
    """The weight in MQ4 where its role and width allow that, or else in Q8, or else unchanged."""
    if isinstance(weight, QuantizedWeight) or name.endswith("_bias"):
        return weight
    width = weight.shape[-1]
    mq4 = width % GROUP == 0 and name not in _EMBEDDINGS and not name.endswith(_ROUTERS)
    # The kernels for experts read MQ4 but not Q8.
    packable = mq4 if is_routed_experts(name) else weight.ndim == 2 and width % Q8_GROUP == 0
    result = quantize(weight, "mq4" if mq4 else "q8", dtype, device) if packable else weight
    if not (result.scales if isinstance(result, QuantizedWeight) else result).isfinite().all():
        raise ModelError(f"{name} cannot be quantised: it has values that are too large or not finite")
    return result


def for_kernels(
    name: str, weight: Tensor | QuantizedWeight, dtype: torch.dtype, device: torch.device
) -> Tensor | QuantizedWeight:
    """The weight on the device. A packed one is unpacked unless its kernel reads that format."""
    if isinstance(weight, Tensor):
        # Always copy, so that no weight stays mapped to a file that may change.
        return weight.to(device, dtype, copy=True)
    if is_routed_experts(name):
        stays_packed = weight.rotated
    elif name in _EMBEDDINGS:
        stays_packed = not weight.rotated
    else:
        stays_packed = len(weight.shape) == 2 and not name.endswith(_ROUTERS)
    return weight if stays_packed else weight.dense().to(dtype)


def quantizing_loader(load: TensorLoader) -> TensorLoader:
    """A loader that quantises the tensors of `load`, as `weights="mq4"` does."""

    def load_packed(name: str, shape: tuple[int, ...], dtype: torch.dtype | None) -> Tensor | QuantizedWeight:
        tensor = load(name, shape, dtype)
        packed = quantize_weight(name, tensor, tensor.dtype, tensor.device)
        return for_kernels(name, packed, tensor.dtype, tensor.device)

    return load_packed
