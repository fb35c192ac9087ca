"""What the forward pass keeps for the backward pass. The choice follows free memory, and changes no bit."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils.checkpoint import checkpoint

from art_hipfire.models.decoder import Network
from art_hipfire.models.layers.layer import Layer
from art_hipfire.models.layers.weights import Loras
from hipfire_kernels.backward.recompute import dropping_cheap_results
from hipfire_kernels.layout import Tree

_CPU_KEPT_BYTES = 4 << 30
_FORK_TOKENS = 12  # take as much memory as one segment's recurrent states do in a backward pass
_FEWEST_KEPT_TOKENS = 4096  # smaller pieces would lose more than recomputation does
# The engine's pools take half of a GPU's room. The adapter and shared prefixes need some of the rest.
_ROOM_SHARE = 0.45
_PREFIX_BYTES = 2 << 30
# The rest of free memory lies in gaps between the allocator's blocks, or in the pool of the engine's graphs.
_USABLE_SHARE = 0.85


def kept_tokens(network: Network) -> int:
    """How many tokens should fit with no product recomputed. It follows a GPU's size, not its free memory."""
    if network.device.type == "cpu":
        return network.tree_tokens()
    fixed = network.training_bytes(0)
    per_token = network.training_bytes(1) - fixed + len(network.layers) * network.product_bytes()
    usable = _USABLE_SHARE * (_ROOM_SHARE * network.room_bytes() - _PREFIX_BYTES)
    return max(int((usable - fixed) / per_token), _FEWEST_KEPT_TOKENS)


def layer_runner(network: Network, tree: Tree, loras: Loras) -> Callable[..., Tensor]:
    """Runs each layer so that it keeps what fits: everything, its products' results, or only its input."""
    layers = network.layers
    products = network.product_bytes() + _adapter_bytes(network, loras)
    cheap_results = network.activation_bytes() - network.product_bytes()
    budget = max(_budget(network, tree), 0) // len(tree.positions)
    recomputed = max(len(layers) - budget // products, 0)
    whole = max(budget - len(layers) * products, 0) // cheap_results

    def run_layer(layer: Layer, *inputs: Any) -> Tensor:
        index = layers.index(layer)
        if index < recomputed:
            return checkpoint(layer, *inputs, use_reentrant=False, preserve_rng_state=False)
        if index < len(layers) - whole:
            with dropping_cheap_results():
                return layer(*inputs)
        return layer(*inputs)

    return run_layer


def _adapter_bytes(network: Network, loras: Loras) -> int:
    """What an average layer keeps of one token for its adapters. A GPU keeps each x @ a.T, in float32."""
    if network.device.type == "cpu":
        return 0
    width = sum(len(loras[linear].a[0]) for linear in network.projections if linear in loras)
    return 4 * width // len(network.layers)


def _budget(network: Network, tree: Tree) -> int:
    """The bytes that the layers may keep."""
    if network.device.type == "cpu":
        return _CPU_KEPT_BYTES
    forks = tree.slots if network.config.delta_net_layers else 0
    usable = int(_USABLE_SHARE * network.free_bytes())
    return usable - network.training_bytes(len(tree.positions) + _FORK_TOKENS * forks)
