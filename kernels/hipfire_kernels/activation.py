"""The nonlinearity of a gated MLP."""

import math
from dataclasses import dataclass
from typing import Literal

# GELU's tanh approximation equals x * sigmoid(x * (GELU_LINEAR + GELU_CUBIC * x**2)).
GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR


@dataclass(frozen=True)
class Activation:
    """How a gated linear unit joins the outputs of its `gate` and `up` projections.

    - "silu" gives silu(gate) * up.
    - "gelu_tanh" gives gelu(gate) * up, with GELU's tanh approximation.
    - "clamped_silu" gives gate * sigmoid(alpha * gate) * (up + 1), after the gate is clamped to at most
      `limit`, and up to within `limit` of 0.
    """

    kind: Literal["silu", "gelu_tanh", "clamped_silu"]
    alpha: float = 1.0
    limit: float = math.inf


SILU = Activation("silu")
GELU_TANH = Activation("gelu_tanh")
