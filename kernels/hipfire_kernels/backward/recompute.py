"""Saving memory in training: the results of cheap operations are computed again for the backward pass."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks


class _CheapView(NamedTuple):
    """Stands for a view of the result of a cheap operation."""

    node: Any  # the operation's node in autograd's graph
    geometry: tuple[Any, ...]  # the arguments of `as_strided`


def mark_cheap(out: Tensor, compute: Callable[..., Tensor]) -> Tensor:
    """Note that `compute`, given what the custom function that made `out` saved, gives `out` again."""
    if out.grad_fn is not None:
        vars(out.grad_fn)["compute"] = compute
    return out


def forget_result(node: Any) -> None:
    """Drop a recomputed result. Call this when its own backward pass starts, as its readers are then done."""
    vars(node).pop("result", None)


def dropping_cheap_results() -> saved_tensors_hooks:
    """Return a context in which autograd keeps no result that `mark_cheap` has seen. It changes no bit."""
    return saved_tensors_hooks(_pack, _unpack)


def _pack(x: Tensor) -> Tensor | _CheapView:
    node = (x if x._base is None else x._base).grad_fn
    if hasattr(node, "compute"):
        return _CheapView(node, (x.shape, x.stride(), x.storage_offset()))
    return x.detach()


def _unpack(saved: Tensor | _CheapView) -> Tensor:
    if isinstance(saved, Tensor):
        return saved
    node = saved.node
    if not hasattr(node, "result"):
        node.result = node.compute(*node.saved_tensors)
    return node.result.as_strided(*saved.geometry)
