"""An episode's turns as Tinker's data: flat sequences in which each sampled token is a target once."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import tinker
import torch
from torch import Tensor

Ids = tuple[int, ...]


@dataclass(frozen=True)
class Flat:
    tokens: Ids
    rows: list[int]  # the positions that predict a sampled token
    places: list[int]  # where each of those tokens stands among its episode's

    def datum(self, **inputs: Tensor) -> tinker.Datum:
        """Each of `inputs` has a value for each of the episode's sampled tokens. Other positions get 0."""
        tensors = {"target_tokens": torch.tensor(self.tokens[1:])}
        for name, values in inputs.items():
            tensors[name] = torch.zeros(len(self.tokens) - 1)
            tensors[name][self.rows] = values[self.places]
        return tinker.Datum(
            tinker.ModelInput.from_ints(list(self.tokens[:-1])),
            {name: tinker.TensorData.from_torch(tensor) for name, tensor in tensors.items()},
        )


def flatten(turns: Iterable[tuple[Ids, Ids]]) -> list[Flat]:
    """A turn, as (prompt, sampled ids), joins the sequence that its prompt extends, or starts one."""
    flats: list[Flat] = []
    done = 0
    for prompt, ids in turns:
        earlier = next(
            (flat for flat in flats if prompt[: len(flat.tokens)] == flat.tokens), Flat((), [], [])
        )
        rows = [*earlier.rows, *range(len(prompt) - 1, len(prompt) - 1 + len(ids))]
        places = [*earlier.places, *range(done, done + len(ids))]
        flats = [*(flat for flat in flats if flat is not earlier), Flat(prompt + ids, rows, places)]
        done += len(ids)
    return flats


def gather(episodes: Sequence[Sequence[Flat]], values: Iterable[Tensor]) -> list[Tensor]:
    """From a value for each position of each sequence, each episode's values at its sampled tokens."""
    given, out = iter(values), []
    for flats in episodes:
        picked = torch.cat([next(given)[flat.rows] for flat in flats])
        out.append(picked[torch.tensor([place for flat in flats for place in flat.places]).argsort()])
    return out
