"""Where the tokens of a batch lie in a tensor.

Each dimension is a product of factors: the batch, the positions, and fixed numbers of features. After
`x.view(T, B * 8, 64)`, the dimensions are `((POSITION,), (BATCH, 8), (64,))`. The packed form of such a tensor has one
row for each live token, followed by the same dimensions without the two: here `[rows, 1, 8, 64]`. An op on features
therefore works on the packed form as it is.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

from .sizes import Size, generic, is_fixed

BATCH, POSITION = "batch", "position"
Dims = tuple[tuple[Any, ...], ...]
Form = tuple[Dims, int, int]  # with the numbers of positions that are cut off at each end


def features(dims: Dims) -> list[int]:
    return [math.prod([factor for factor in dim if isinstance(factor, int)]) for dim in dims]


def holds_tokens(dim: tuple) -> bool:
    return BATCH in dim or POSITION in dim


def _merged(factors: Sequence[Any]) -> tuple:
    groups = itertools.groupby((factor for factor in factors if factor != 1), lambda factor: isinstance(factor, int))
    return tuple(item for are_fixed, group in groups for item in ([math.prod(group)] if are_fixed else group))


@dataclasses.dataclass(frozen=True)
class Layout:
    """Its methods return None for a shape in which a token's features are no longer its own, or vary in number."""

    dims: Dims
    grid: tuple[int, int]  # the generic numbers of sequences and positions
    sizes: tuple[Size, Size] = dataclasses.field(compare=False)  # the same, as the graph knows them
    cut: tuple[int, int] = (0, 0)

    @classmethod
    def of_activations(cls, shape: Sequence[Size], *, batch_first: bool) -> "Layout | None":
        batch, length = shape[:2] if batch_first else shape[1::-1]
        tokens = ((BATCH,) if generic(batch) > 1 else (), (POSITION,))
        layout = cls(
            (*(tokens if batch_first else tokens[::-1]), ()), (generic(batch), generic(length)), (batch, length)
        )
        return layout.with_features(list(map(generic, shape))) if generic(length) > 1 else None

    @property
    def form(self) -> Form:
        return self.dims, *self.cut

    def _size(self, factors: Sequence[Any]) -> int:
        named = {BATCH: self.grid[0], POSITION: self.grid[1] - sum(self.cut)}
        return math.prod(named.get(factor, factor) for factor in factors)

    def with_dims(self, dims: Sequence[tuple]) -> "Layout":
        return dataclasses.replace(self, dims=tuple(dims))

    def is_free(self, *dims: int) -> bool:
        return not any(holds_tokens(self.dims[dim]) for dim in dims)

    def with_features(self, shape: Sequence[int]) -> "Layout | None":
        """For a result that keeps the dimensions with tokens, counted from the right, as broadcasting does."""
        padded = [()] * (len(shape) - len(self.dims)) + list(self.dims)
        pairs = list(zip(padded, shape, strict=True))
        if all(self._size(dim) == size if holds_tokens(dim) else is_fixed(size) and size for dim, size in pairs):
            return self.with_dims([dim if holds_tokens(dim) else _merged([size]) for dim, size in pairs])
        return None

    def reshaped(self, shape: Sequence[int]) -> "Layout | None":
        left, dims = list(_merged([factor for dim in self.dims for factor in dim])), list[tuple]()
        for size in reversed(shape):
            taken: list[Any] = []
            while size > 1:
                factor = left.pop()
                if isinstance(factor, int) and factor % size == 0:
                    left += [factor // size] * (factor > size)
                    factor = size
                size, remainder = divmod(size, self._size([factor]))
                if remainder:
                    return None
                taken.insert(0, factor)
            dims.insert(0, tuple(taken))
        return self.with_dims(dims)

    def sliced(self, dim: int, start: int, length: int) -> "Layout | None":
        """Along the positions, as for the shift between logits and labels."""
        start += self._size([POSITION]) if start < 0 else 0
        cut = self.cut[0] + start, self.grid[1] - self.cut[0] - start - length
        fits = self.dims[dim] == (POSITION,) and length > 1 and all(map(is_fixed, cut))
        return dataclasses.replace(self, cut=cut) if fits else None
