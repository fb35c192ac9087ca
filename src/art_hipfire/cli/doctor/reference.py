"""transformers' own model on the CPU, which computes in float32 without holding every weight in float32."""

from collections.abc import Generator, Iterable, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from art_hipfire.cli.doctor.outline import Outline
from art_hipfire.models.decoder import Network
from art_hipfire.models.formats import fp8
from art_hipfire.models.formats.checkpoint import TensorReader, plain_name
from art_hipfire.models.formats.source import resolve
from art_hipfire.models.loading import transformers_options
from art_hipfire.models.quantizing_loader import is_routed_experts, quantize_weight
from hipfire_kernels.packed import QuantizedWeight

_CPU = torch.device("cpu")


class NoReferenceError(Exception):
    """transformers could not load or run the model, which says nothing about our logits."""


def reference_bytes(outline: Outline) -> int:
    """The host memory for a `Reference`: its weights, and room to convert the largest module to float32."""
    config = outline.config
    widest_table = max(config.hidden, len(config.layers) * config.ends.per_layer_embedding)
    largest = max(config.vocab * widest_table, outline.parameters // len(config.layers))
    return outline.parameters * outline.dtype.itemsize + 3 * 4 * largest + (1 << 30)


class Reference:
    """Holds a checkpoint in the dtype of `network`, and converts each layer only while that layer runs."""

    def __init__(self, model: str, network: Network) -> None:
        self._name = model
        self._network = network
        folder = resolve(model)
        options: dict[str, Any] = {"dtype": network.dtype, "experts_implementation": "eager"}
        options |= transformers_options(network.config)
        with _as_no_reference():
            loaded: Any = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
        self._model, report = loaded
        if network.config.fp8_block:
            _check_scales(self._model, report["unexpected_keys"], network.config.fp8_block)
        for module in self._model.modules():
            if hasattr(module, "embed_scale"):  # Gemma rounds this to the dtype that it was loaded in.
                module.embed_scale = module.embed_scale.to(network.dtype)
        self._names = {parameter: plain_name(name) for name, parameter in self._model.named_parameters()}

    @torch.no_grad()
    def logits(self, tokens: Sequence[int], dtype: torch.dtype, *, mq4: bool) -> Tensor:
        """[tokens, vocab], computed in `dtype`. With `mq4`, on the values that `weights="mq4"` rounds to."""
        decoder = self._model.get_decoder()
        held: dict[nn.Parameter, Tensor] = {}
        with _as_no_reference(), ExitStack() as stack:
            block = self._network.config.fp8_block
            checkpoint = TensorReader(self._name, stack, self._network.dtype, _CPU, block) if mq4 else None

            def convert(module: nn.Module, *_: Any) -> None:
                for parameter in module.parameters():
                    held[parameter] = parameter.data
                    values = self._rounded(parameter, checkpoint) if checkpoint else parameter.data
                    parameter.data = values.to(dtype)

            def restore(*_: Any) -> None:
                while held:
                    parameter, values = held.popitem()
                    parameter.data = values

            outer = [module for module in decoder.children() if module is not decoder.layers]
            for module in (*outer, *decoder.layers, self._model.lm_head):
                stack.enter_context(module.register_forward_pre_hook(convert))
                stack.enter_context(module.register_forward_hook(restore))
            return self._model(torch.tensor([tokens]), use_cache=False).logits[0].float()

    def _rounded(self, parameter: nn.Parameter, checkpoint: TensorReader) -> Tensor:
        """Quantises the stored values, as the loader does. The parameter's may have been rounded already."""
        name = self._names[parameter]
        network = self._network
        interleaved = network.config.family.interleaved_experts and is_routed_experts(name)
        if interleaved and name not in checkpoint.keys:  # It is in MXFP4, and stays so.
            return parameter.data
        stored = checkpoint.get(name, tuple(parameter.shape))
        if interleaved:  # MQ4 rounds each output by itself, so the order of the outputs does not matter.
            stored = cast(Tensor, stored).transpose(1, -1)
        weight = quantize_weight(name, stored, network.dtype, network.device)
        if not isinstance(weight, QuantizedWeight):
            return parameter.data
        values = replace(weight, codes=weight.codes.cpu(), scales=weight.scales.cpu()).dense()
        return values.mT if interleaved else values


def _check_scales(model: nn.Module, unread: Iterable[str], block: fp8.Block) -> None:
    """Raises NoReferenceError where transformers converts FP8 wrongly, which it does without an error."""
    if scales := [key for key in unread if key.endswith(fp8.SCALE_SUFFIX)]:
        raise NoReferenceError(f"FP8 scales that it does not read, such as {min(scales)}")
    for name, weight in model.named_parameters():
        # It ignores the stated block size, and divides a matrix evenly among its scales.
        sides = zip(weight.shape[-2:], block, strict=False)
        if "proj" in name and weight.ndim > 1 and any(size > step and size % step for size, step in sides):
            raise NoReferenceError(f"the short block of FP8 at the edge of {name}")


@contextmanager
def _as_no_reference() -> Generator[None]:
    try:
        yield
    except Exception as error:  # transformers and the optional kernels that it finds raise many types.
        raise NoReferenceError(f"{type(error).__name__}: {error}") from error
