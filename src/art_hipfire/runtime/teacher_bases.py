"""Other base models on a runtime's device, which only give logprobs. They have no engine and no pools."""

import warnings
from typing import NamedTuple

import torch

from art_hipfire.engine import release_cached_memory
from art_hipfire.models.decoder import Network
from art_hipfire.models.formats.source import ModelError
from art_hipfire.models.loading import load_network
from art_hipfire.models.masks import GrammarMasks
from art_hipfire.models.tokenizer import load_tokenizer
from art_hipfire.train.logprob_model import LogprobModel

_TREE_TOKENS = 8192  # few, so that a teacher's activations fit where the student's do
_REMEDY = (
    "lower `slots` or `context`, which size the student's pools, "
    "or use a .mq4 file of the teacher, or serve the teacher elsewhere"
)


class TeacherBase(NamedTuple):
    """A base model's weights, and what computes logprobs on them."""

    network: Network
    logprob_model: LogprobModel


def load_teacher_base(base_model: str, student: Network, kv: str | None, weights: str | None) -> TeacherBase:
    """Loads `base_model` beside the student, in the student's dtype. Call it on the engine's thread."""
    device = student.device
    try:
        network = load_network(
            base_model, device=str(device), dtype=str(student.dtype), kv=kv, weights=weights
        )
    except torch.OutOfMemoryError:
        network = None  # The error's traceback holds the tensors that were loaded, so it must end here.
    if network is None:
        release_cached_memory(device)
        raise ModelError(f"{base_model} does not fit on {device} beside the student: {_REMEDY}")
    if device.type == "cuda" and student.free_bytes() < student.training_bytes(student.tree_tokens()):
        warnings.warn(f"beside {base_model}, a large batch may run out of memory: {_REMEDY}", stacklevel=2)
    masks = GrammarMasks(
        load_tokenizer(base_model), network.config.vocab, network.config.family.suppressed_tokens
    )
    return TeacherBase(network, LogprobModel(network, masks, tree_tokens=_TREE_TOKENS))
