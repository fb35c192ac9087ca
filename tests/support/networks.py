"""Our network and its reference, transformers with PEFT, on the same checkpoint."""

import random
from functools import cache

import torch
from transformers import AutoModelForCausalLM

from art_hipfire.models.loading import load_network, read_config, transformers_options
from art_hipfire.models.lora import Lora, LoraSpec
from art_hipfire.models.masks import GrammarMasks
from art_hipfire.models.tokenizer import load_tokenizer
from art_hipfire.train.logprob_model import LogprobModel

DTYPES = ("float32", "bfloat16")


@cache
def network_of(folder, device, dtype="float32"):
    """Other options of `load_network` may follow the dtype, as in "bfloat16 kv=q8"."""
    dtype, *options = (dtype or "auto").split()
    return load_network(folder, device=device, dtype=dtype, **dict(x.split("=") for x in options))


def masks_of(folder, network):
    return GrammarMasks(tokenizer_of(folder), network.config.vocab)


tokenizer_of = cache(load_tokenizer)


def scorer_of(folder, device, dtype="float32", **options):
    network = network_of(folder, device, dtype)
    return LogprobModel(network, masks_of(folder, network), **options)


def random_adapter(network, seed=1, version=1, size=0.03, **config):
    """An adapter that, unlike a new one, changes the logits."""
    adapter = Lora.create(network, LoraSpec(**config), seed)
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in adapter.tensors.items():
        if "lora_B" in name:
            tensor.copy_(size * torch.randn(tensor.shape, generator=generator))
    return Lora(adapter.config, adapter.tensors, version)


def random_tokens(count, seed=0):
    """Ids of ordinary tokens."""
    return tuple(random.Random(seed).choices(range(1000), k=count))


def reference_of(folder, dtype="float32", adapter_folder=None):
    """transformers' model on the CPU, under PEFT if an adapter's folder is given."""
    config = read_config(str(folder))
    options = transformers_options(config) if config.mxfp4_experts else {}
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype), **options)
    for layer in model.model.layers if options else ():
        layer.mlp.experts.to(model.dtype)  # transformers 5.17 leaves them in bfloat16
    if adapter_folder is None:
        return model
    from peft import PeftModel

    return PeftModel.from_pretrained(model, str(adapter_folder), is_trainable=True, torch_device="cpu")


def reference_logits(model, tokens):
    return model(torch.tensor([tokens]), use_cache=False).logits[0].float()


def without_unused(logits, folder):
    """transformers' logits as we sample from them: ids beyond the folder's tokenizer are banned."""
    return logits.masked_fill(torch.arange(logits.shape[-1]) >= len(tokenizer_of(str(folder))), -torch.inf)


def reference_logprobs(model, folder, tokens):
    return without_unused(reference_logits(model, tokens), folder).log_softmax(-1)


def token_grammar(choices):
    """A grammar whose masks are known without llguidance: each position takes an id from its range."""
    terms = [f"<[{ids[0]}-{ids[-1]}]>" if len(ids) > 1 else f"<[{ids[0]}]>" for ids in choices]
    return f"start: {' '.join(terms)}"
