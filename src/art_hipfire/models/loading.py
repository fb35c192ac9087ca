"""Reading a checkpoint into a Network, a tensor at a time."""

import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from art_hipfire.common.speculation_settings import MTP_MODES
from art_hipfire.models.config import DecoderConfig
from art_hipfire.models.decoder import Network
from art_hipfire.models.families.llama import LLAMA
from art_hipfire.models.families.qwen2 import QWEN2
from art_hipfire.models.families.qwen3 import QWEN3
from art_hipfire.models.formats import interleaved_experts
from art_hipfire.models.formats.checkpoint import TensorReader, tensor_names
from art_hipfire.models.formats.source import (
    ModelError,
    is_mtp_tensor,
    model_file,
    read_json,
    read_model_file,
    resolve,
)
from art_hipfire.models.mtp import MtpHead, supports_mtp
from art_hipfire.models.quantizing_loader import for_kernels, is_routed_experts, quantize_weight, wants_mq4
from hipfire_kernels.mxfp4 import Mxfp4Weight
from hipfire_kernels.packed import ExpertWeight, QuantizedWeight

_DTYPES = {
    "float32": torch.float32,
    "fp32": torch.float32,
    "bfloat16": torch.bfloat16,
    "bf16": torch.bfloat16,
}
_NO_TRITON = (
    "the GPU kernels need Triton, which is not installed. Triton supports Linux; on Windows, use WSL 2"
)


def pick_device(name: str | None) -> torch.device:
    """Reads the `device` option. By default it is the current GPU if one can be used, and else the CPU."""
    if name in (None, "auto"):
        name = "cuda" if torch.cuda.is_available() else "cpu"
        if name == "cuda" and not _has_triton():
            warnings.warn(f"running on the CPU, since {_NO_TRITON}", stacklevel=2)
            name = "cpu"
    kind, _, index = str(name).partition(":")
    if kind == "cpu":
        return torch.device("cpu")
    if kind != "cuda" or not (index or "0").isdigit():
        raise ModelError(f"unsupported device {name!r}: use 'cpu', 'cuda' or 'cuda:N'")
    if int(index or 0) >= torch.cuda.device_count():
        raise ModelError(f"device {name!r} is not there: torch sees {torch.cuda.device_count()} GPUs")
    if not _has_triton():
        raise ModelError(f"cannot use device {name!r}: {_NO_TRITON}")
    return torch.device("cuda", int(index) if index else torch.cuda.current_device())


def _has_triton() -> bool:
    return find_spec("triton") is not None


def pick_dtype(name: str | None, device: torch.device) -> torch.dtype:
    """Reads the `dtype` option. By default it is bfloat16 where the device computes that natively."""
    if name in (None, "auto"):
        # Without the instructions, a CPU emulates bfloat16 at a fraction of float32's speed.
        native = device.type == "cuda" or torch.cpu._is_avx512_bf16_supported()
        return torch.bfloat16 if native else torch.float32
    dtype = _DTYPES.get(str(name).removeprefix("torch."))
    if dtype is None:
        raise ModelError(f"unsupported dtype {name!r}: use 'bfloat16' or 'float32'")
    return dtype


def load_network(
    model: str,
    *,
    device: str | None = None,
    dtype: str | None = None,
    kv: str | None = None,
    weights: str | None = None,
    speculate: str = "off",
) -> Network:
    """Loads a Hub name, a folder or a model file. Raises ModelError if a tensor is missing or left over.

    A model file keeps the formats that it stores, whatever `weights` says. `speculate` is the engine's
    setting: "mtp" needs the model's MTP head, and "auto" loads it if there is one.
    """
    torch_device = pick_device(device)
    quantizing = wants_mq4(weights) and not model_file(model)
    network_dtype = pick_dtype(dtype, torch_device)
    # Read the config first, so that an unsupported model fails before its weights are downloaded.
    config = read_config(model).with_kv(kv)
    if torch_device.type == "cuda":
        check_gpu_head_sizes(config)

    def load(
        reader: TensorReader, name: str, shape: tuple[int, ...], dtype: torch.dtype | None
    ) -> Tensor | QuantizedWeight | Mxfp4Weight:
        if config.family.interleaved_experts and is_routed_experts(name):
            weight = interleaved_experts.read(reader, name, shape, network_dtype, torch_device)
        else:
            weight = reader.get(name, shape)
        if isinstance(weight, Mxfp4Weight):
            return weight
        if quantizing:
            weight = quantize_weight(name, weight, network_dtype, torch_device)
        return for_kernels(name, weight, dtype or network_dtype, torch_device)

    with ExitStack() as files:
        checkpoint = TensorReader(model, files, network_dtype, torch_device, config.fp8_block)
        if speculate == "mtp" and not has_mtp_head(model, config):
            raise ModelError(
                f"{model} has no MTP head, which speculate 'mtp' needs: that is the mtp.* tensors of a "
                "Qwen3.5 checkpoint. Use 'auto' or 'ngram'"
            )
        network = Network(with_stored_head(config, checkpoint, model), partial(load, checkpoint))
        checkpoint.skip(config.unused_modules())
        checkpoint.check_all_read()
    if speculate in MTP_MODES:
        network.mtp = load_mtp_head(model, network, load, required=speculate == "mtp")
    return network


def has_mtp_head(model: str, config: DecoderConfig) -> bool:
    """Whether the model lists an MTP head of a kind that `MtpHead` computes. Downloads no weights."""
    return supports_mtp(config) and bool(tensor_names(model, is_mtp_tensor))


def load_mtp_head(
    model: str,
    network: Network,
    load: Callable[[TensorReader, str, tuple[int, ...], torch.dtype | None], ExpertWeight],
    *,
    required: bool = False,
) -> MtpHead | None:
    """The model's MTP head, if it has one, with each tensor as `load` takes it from the reader.

    Unless the head is `required`, a faulty one gives a warning and None: it changes no token.
    """
    config = network.config
    try:
        if not has_mtp_head(model, config):
            return None
        with ExitStack() as files:
            reader = TensorReader(
                model, files, network.dtype, network.device, config.fp8_block, is_mtp_tensor
            )
            head = MtpHead(network, partial(load, reader))
            reader.check_all_read()
    except ModelError as error:
        if required:
            raise
        warnings.warn(f"the MTP head is left out, which changes only the speed: {error}", stacklevel=2)
        return None
    return head


def read_config(model: str) -> DecoderConfig:
    """The configuration of a Hub name, a folder or a model file. No weights are downloaded or read."""
    path = model_file(model)
    if path is None:
        return DecoderConfig.parse(read_json(resolve(model, weights=False) / "config.json"))
    contents = read_model_file(path)
    config = DecoderConfig.parse(contents.metadata["config"])
    expected = hipfire_id(config)
    # The config selects the family here, so Qwen2 and Qwen3 files that carry Llama's id are safe to load.
    accepted = (expected, LLAMA.hipfire_id) if config.family in (QWEN2, QWEN3) else (expected,)
    if contents.architecture not in accepted:
        raise ModelError(
            f"cannot load {model}: "
            f"its architecture is {contents.architecture}, but its config is that of {expected}"
        )
    return config


def transformers_options(config: DecoderConfig) -> dict[str, Any]:
    """Options of `from_pretrained` with which transformers computes on a checkpoint's values, as we do.

    Otherwise it would look for kernels of its own, which for FP8 round the activations too.
    """
    from transformers.utils.quantization_config import FineGrainedFP8Config, Mxfp4Config

    if config.mxfp4_experts:
        return {"quantization_config": Mxfp4Config(dequantize=True)}
    return {"quantization_config": FineGrainedFP8Config(dequantize=True)} if config.fp8_block else {}


def hipfire_id(config: DecoderConfig) -> int:
    """The architecture id for a model file. Raises ModelError if the format has none for this family."""
    family = config.family
    if family.hipfire_id is None:
        raise ModelError(
            f"hipfire's model file has no architecture id for {family.model_type}: "
            "use the Hub name or the folder with --weights mq4, which packs the weights as they load"
        )
    return family.hipfire_id


def with_stored_head(config: DecoderConfig, checkpoint: TensorReader, model: str) -> DecoderConfig:
    """The config to load with, given that a checkpoint with tied embeddings may store an LM head anyway.

    A model file's head may be quantised differently from its embeddings, so it is used. In any other
    checkpoint the two must be equal.
    """
    head_name = config.tensor_name("head") + ".weight"
    if not config.tied or head_name not in checkpoint.keys:
        return config
    if model_file(model):
        return replace(config, tied=False)
    shape = (config.vocab, config.hidden)
    head = checkpoint.get(head_name, shape)
    embedding = checkpoint.get(config.tensor_name("embedding") + ".weight", shape)
    if isinstance(head, Tensor) and isinstance(embedding, Tensor) and head.to(embedding).equal(embedding):
        return config
    raise ModelError(f"{model} ties its embeddings, but stores an {head_name} that differs")


def check_gpu_head_sizes(config: DecoderConfig) -> None:
    """Raises ModelError unless the GPU kernels support the size of every head."""
    sizes = [attention.head_dim for attention in dict.fromkeys(config.attention_layers)]
    supported = (32, 64, 128, 256) if config.delta_net_layers else (32, 64, 128, 256, 512)
    for delta_net in dict.fromkeys(config.delta_net_layers):
        sizes += [delta_net.key_dim, delta_net.value_dim]
    if any(size not in supported for size in sizes):
        raise ModelError(f"unsupported head sizes {sizes}: the GPU kernels need one of {supported}")
