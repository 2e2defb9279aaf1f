"""Reads matmul and einsum spellings of attention into one layout: [..., positions, features]."""

from torch import Tensor


def from_matmul(query: Tensor, transposed_key: Tensor) -> tuple[Tensor, Tensor] | None:
    if not 2 <= query.dim() == transposed_key.dim() <= 4:
        return None
    return _matching(query, transposed_key.transpose(-1, -2))


def _matching(query: Tensor, key: Tensor) -> tuple[Tensor, Tensor] | None:
    same = query.shape[:-2] == key.shape[:-2] and query.shape[-1] == key.shape[-1]
    return (query, key) if same and query.numel() > 0 and key.numel() > 0 else None


def _subscripts(equation: str, rank: int) -> list[str] | None:
    """Of two operands and the result, each of `rank` different letters."""
    if not isinstance(equation, str) or "->" not in equation or not 2 <= rank <= 4:
        return None
    parts = equation.replace(" ", "").replace("->", ",").split(",")
    parts = [part.replace("...", "0123"[: max(0, rank + 3 - len(part))]) for part in parts]
    plain = len(parts) == 3 and False not in [len(part) == len(set(part)) == rank for part in parts]
    return parts if plain else None


def _arranged(tensor: Tensor, given: str, wanted: str) -> Tensor | None:
    if tensor.dim() != len(given) or sorted(given) != sorted(wanted):
        return None
    return tensor.permute([given.index(letter) for letter in wanted])


def queries_and_keys(equation: str, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor] | None:
    if (parts := _subscripts(equation, first.dim())) is None:
        return None
    left, right, result = parts
    if result[-1] in left:  # the keys come first
        first, second, left, right = second, first, right, left
    features = "".join([letter for letter in left if letter not in result])
    query = _arranged(first, left, result[:-1] + features)
    key = _arranged(second, right, result[:-2] + result[-1] + features)
    return None if query is None or key is None else _matching(query, key)


def values_and_order(equation: str, values: Tensor, rank: int) -> tuple[Tensor, list[int]] | None:
    """The values in the common layout, and the permutation that gives the result the equation's."""
    if (parts := _subscripts(equation, rank)) is None:
        return None
    weights, given, result = parts
    features = "".join([letter for letter in given if letter not in weights])
    arranged, natural = _arranged(values, given, weights[:-2] + weights[-1] + features), weights[:-1] + features
    if arranged is None or sorted(natural) != sorted(result):
        return None
    return arranged, [natural.index(letter) for letter in result]
