"""The engine's settings, and the pool sizes that follow from them and from free memory."""

import math
import os
from dataclasses import dataclass, fields
from typing import get_args

from art_hipfire.common.speculation_settings import DEFAULT_SPECULATE, MAX_DRAFT_DEPTH, Speculate
from art_hipfire.models.decoder import Network
from art_hipfire.models.specs import AttentionSpec
from hipfire_kernels import ops
from hipfire_kernels.packed import Q8_GROUP

_DEFAULT_CONTEXT = 32768
_FEWEST_SLOTS = 64  # unless their recurrent states do not fit; a CPU gains nothing from more
_MOST_SLOTS = 512
_TOKENS_PER_SLOT = 512  # of KV, for each slot beyond the fewest
_MOST_CONTEXTS = 128  # that the KV pool holds by default
_MOST_GRAPH_ROWS = 1024  # a longer step takes the device longer than it takes the host to launch
_CHEAP_GPU_ROWS = 256
_DEFAULT_SPILL_BYTES = 8 << 30
SPANS_PER_ROW = 16  # partial results of attention that the largest graph has room for
MAX_VERIFIED_ROWS = 512  # that a step with drafts samples from; each takes a row of logits


@dataclass(frozen=True)
class EngineSettings:
    """The engine's limits. None is sized from the model and free memory. No setting changes a sampled bit."""

    slots: int | None = None  # sequences that run at once
    context: int | None = None  # prompt and reply together
    queue: int = 4096  # requests that may wait for a slot
    chunk: int | None = None  # tokens in one step
    kv_tokens: int | None = None
    snapshots: int | None = None  # recurrent states kept for reuse
    spill_gib: float | None = None  # host memory for what the device evicts; none by default on a CPU
    adapters: int = 4  # adapter versions that run at once
    graphs: bool = True  # CUDA graphs for short steps
    overlap: bool | None = None  # start a step before the last one's tokens reach the host; on for GPUs
    training: bool = True  # leave room for the trainer
    speculate: Speculate = DEFAULT_SPECULATE  # what drafts the tokens that a step verifies
    draft_depth: int | None = None  # tokens drafted for a sequence in a step; None lets measurements choose

    def __post_init__(self) -> None:
        if self.speculate not in get_args(Speculate):
            raise ValueError(f"speculate must be 'auto', 'off', 'ngram' or 'mtp', not {self.speculate!r}")
        depth = self.draft_depth
        if depth is not None and not (type(depth) is int and 1 <= depth <= MAX_DRAFT_DEPTH):
            raise ValueError(f"draft_depth must be an integer from 1 to {MAX_DRAFT_DEPTH}, not {depth!r}")
        if depth is not None and self.speculate == "off":
            raise ValueError("draft_depth cannot be honoured with speculate 'off'")
        for field in fields(self):
            value = getattr(self, field.name)
            if field.type not in (int, int | None) or value is None:
                continue
            least = 0 if field.name in ("queue", "snapshots") else 1
            if not isinstance(value, int) or value < least:
                raise ValueError(f"{field.name} must be an integer of at least {least}, not {value!r}")
        spill = self.spill_gib
        if spill is not None and not (isinstance(spill, int | float) and 0 <= spill * 2**30 <= _host_bytes()):
            raise ValueError(f"spill_gib must be from 0 to the host's {_host_bytes() >> 30}, not {spill!r}")


@dataclass(frozen=True)
class MemoryPlan:
    """`EngineSettings` with every size decided, and the sizes in bytes that follow from the model."""

    slots: int
    own_slots: int  # those that need no borrowed states
    context: int
    chunk: int
    kv_tokens: int
    states: int  # recurrent states, which running sequences and snapshots share
    borrowed_states: int  # more of them, for which the trainer's memory has room while it is idle
    snapshots: int  # the most of those that may be snapshots
    graph_rows: int  # the most tokens in a short step
    cheap_rows: int  # a step of up to so many takes little longer than reading the weights does
    adapters: int
    recurrent: bool  # whether the model has layers with a recurrent state
    recur_chunk: int  # a recurrent state serves every position back to the last multiple of this
    max_drafts: int  # for one sequence in one step
    min_shared_tokens: int  # the shortest common prefix for which a sequence waits a step to share it
    token_bytes: int  # one token's KV
    state_bytes: int  # one recurrent state
    host_pages: int  # of `token_bytes` each

    @property
    def snapshot_pages(self) -> int:
        """The host pages that one snapshot fills."""
        return -(-self.state_bytes // max(self.token_bytes, 1))

    @property
    def drafting_sequences(self) -> int:
        """The most sequences that have drafts in one step."""
        return min(self.slots, MAX_VERIFIED_ROWS // 2)

    @property
    def draft_pages(self) -> int:
        """The pages after `kv_tokens` in an MTP head's pool, for the keys and values of its own drafts."""
        return self.drafting_sequences * self.max_drafts

    @property
    def pool_bytes(self) -> int:
        """The device memory of the KV pages and the state slots, without borrowed ones."""
        return self.kv_tokens * self.token_bytes + self.states * self.state_bytes


def plan_memory(network: Network, settings: EngineSettings) -> MemoryPlan:
    """Size the pools for `network`. Raises ValueError if the requested context does not fit."""
    gpu = network.device.type == "cuda"
    context = wanted_context(network, settings)
    chunk = _chunk(network, settings)
    token_bytes = _token_bytes(network)
    state_bytes = _state_bytes(network, _max_drafts(settings))
    budget = _budget(network, max(context, network.tree_tokens()) if settings.training else 0, settings)
    lendable = _budget(network, 0, settings) - budget
    row_bytes = _graph_row_bytes(network)
    graph_rows = min(max(budget // 32 // row_bytes // 64, 1) * 64, _MOST_GRAPH_ROWS)
    budget -= graph_rows * row_bytes * gpu

    # Recurrent states take half of the budget, or as little as 40% if the KV of two contexts needs the rest.
    state_budget = max(min(0.5 * budget, budget - 2 * context * token_bytes), 0.4 * budget)
    states = max(int(state_budget / state_bytes), 2) if state_bytes else 0
    room = (budget - states * state_bytes) // max(token_bytes, 1)
    slots = own_slots = settings.slots or _default_slots(states, room, gpu)
    snapshots = borrowed_states = 0
    if state_bytes and settings.snapshots is not None:
        snapshots = settings.snapshots
        states = slots + snapshots
    elif state_bytes:
        states = min(max(states, slots + 1 + slots // 8), 9 * slots)
        slots = settings.slots or _default_slots(states + lendable // state_bytes, room, gpu)
        borrowed_states = max(slots * 5 // 4 - states, 1) if slots > own_slots else 0
        snapshots = states + borrowed_states

    room = (budget - states * state_bytes) // max(token_bytes, 1)
    contexts = 2 * settings.slots if settings.slots else min(2 * slots, _MOST_CONTEXTS)
    kv_tokens = settings.kv_tokens or min(room, contexts * context)
    if kv_tokens < (settings.context or 1):
        raise ValueError(
            f"{slots} slots leave room for {max(kv_tokens, 0)} tokens of KV, which is less than a context of "
            f"{context}: lower `slots` or `context`"
        )

    if settings.spill_gib is not None:
        spill_bytes = settings.spill_gib * 2**30
    else:
        spill_bytes = min(_DEFAULT_SPILL_BYTES, _host_bytes() // 8) if gpu else 0
    return MemoryPlan(
        slots=slots,
        own_slots=own_slots,
        context=min(context, kv_tokens),
        chunk=chunk,
        kv_tokens=kv_tokens,
        states=states,
        borrowed_states=borrowed_states,
        snapshots=snapshots,
        graph_rows=max(graph_rows, slots),
        cheap_rows=_CHEAP_GPU_ROWS * gpu,
        adapters=settings.adapters,
        recurrent=bool(state_bytes),
        recur_chunk=ops.recur_chunk(network.device),
        max_drafts=_max_drafts(settings),
        min_shared_tokens=16 if gpu else 3,
        token_bytes=token_bytes,
        state_bytes=state_bytes,
        host_pages=int(spill_bytes // token_bytes) if token_bytes else 0,
    )


def wanted_context(network: Network, settings: EngineSettings) -> int:
    """Return the context that the plan has if memory allows. Raises ValueError if the model's is shorter."""
    longest = network.config.context
    if settings.context and settings.context > longest:
        raise ValueError(f"context {settings.context} exceeds the model's {longest}")
    return settings.context or min(longest, _DEFAULT_CONTEXT)


def cached_layers(network: Network) -> list[AttentionSpec]:
    """Return the layers that have a KV pool. That of an MTP head comes last."""
    return [*network.config.kv_layers, *([network.mtp.spec] if network.mtp else [])]


def sequence_bytes(network: Network, tokens: int) -> int:
    """Return what one running sequence of this length takes in the pools."""
    return tokens * _token_bytes(network) + _state_bytes(network, MAX_DRAFT_DEPTH)


def sampling_bytes(network: Network, settings: EngineSettings) -> int:
    """Return an estimate of what the largest step of sampling takes beside the weights and the pools."""
    return _chunk(network, settings) * network.activation_bytes() + (1 << 30)


def _max_drafts(settings: EngineSettings) -> int:
    return 0 if settings.speculate == "off" else settings.draft_depth or MAX_DRAFT_DEPTH


def _chunk(network: Network, settings: EngineSettings) -> int:
    return settings.chunk or (8192 if network.device.type == "cuda" else 1024)


def _default_slots(states: int, kv_tokens: int, gpu: bool) -> int:
    """Return as many slots as memory can keep busy. They leave a fifth of any states to snapshots."""
    slots = min(max(kv_tokens // _TOKENS_PER_SLOT, _FEWEST_SLOTS), _MOST_SLOTS) if gpu else _FEWEST_SLOTS
    if states:
        slots = min(slots, max(states * 4 // 5, 1))
    return slots - slots % 32 if slots > _FEWEST_SLOTS else slots


def _graph_row_bytes(network: Network) -> int:
    """Return what the graphs keep for each row: one layer's activations, and attention's partial results."""
    width = max(
        (attention.heads * attention.head_dim for attention in network.config.attention_layers), default=0
    )
    return network.activation_bytes() + SPANS_PER_ROW * width * 4


def _token_bytes(network: Network) -> int:
    """Return the size of one token's keys and values in all layers."""
    total = 0
    for attention in cached_layers(network):
        dim = attention.head_dim
        vector_bytes = dim + dim // Q8_GROUP * 2 if network.config.kv_q8 else dim * network.dtype.itemsize
        total += 2 * attention.kv_heads * vector_bytes
    return total


def _state_bytes(network: Network, max_drafts: int) -> int:
    """Return the size of one sequence's recurrent state in all layers."""
    total = 0
    for delta in network.config.delta_net_layers:
        shape = ops.state_shape(delta.value_heads, delta.key_dim, delta.value_dim, network.embedding)
        total += 4 * math.prod(shape)
        total += network.dtype.itemsize * (delta.conv_kernel_size - 1 + max_drafts) * delta.channels
    return total


def _host_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 8 << 30


def _budget(network: Network, trained_tokens: int, settings: EngineSettings) -> int:
    """Return the bytes that the pools may take, leaving room for a step of sampling or of training."""
    if network.device.type == "cpu":
        # Pages are only committed when they are first written.
        return _host_bytes() // 4
    reserve = max(network.training_bytes(trained_tokens), sampling_bytes(network, settings))
    free = network.free_bytes()
    # Leave the trainer half of the free memory, which it turns into speed.
    return int(max(min(free - reserve, free * (0.5 if trained_tokens else 0.9)), 0.25 * free))
