"""Which errors cost one request, and which end the engine."""

import torch

from hipfire_adapters.sampling import SamplerError


def as_request_error(error: Exception) -> SamplerError:
    """Turn running out of memory into one request's error. Raises any other error, which ends the engine."""
    if isinstance(error, SamplerError):
        return error
    # torch has no exception class for a failed allocation on the CPU.
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "DefaultCPUAllocator" in str(error):
        return SamplerError(f"out of memory in a step: {error}")
    raise error
