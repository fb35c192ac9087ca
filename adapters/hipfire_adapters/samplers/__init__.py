"""Samplers over other services: the submodules `tinker`, `vllm` and `sglang`."""

import os

from hipfire_adapters.samplers._http import HttpSampler
from hipfire_adapters.samplers.sglang import SglangSampler
from hipfire_adapters.samplers.vllm import VllmSampler

__all__ = ["HttpSampler", "SglangSampler", "VllmSampler", "connect"]


async def connect(name: str, url: str, context: int | None = None) -> HttpSampler:
    """`name` is "vllm" or "sglang". The service's key, if it needs one, is in HIPFIRE_SAMPLER_API_KEY."""
    kinds = {"vllm": VllmSampler, "sglang": SglangSampler}
    if name not in kinds:
        raise ValueError(f"the sampler must be vllm or sglang, not {name!r}")
    return await kinds[name].connect(url, api_key=os.environ.get("HIPFIRE_SAMPLER_API_KEY"), context=context)
