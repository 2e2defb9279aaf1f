"""Takes a batch from a dataset of tensors or arrays with one indexing each, instead of one for every sample."""

import sys
import types
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Subset, TensorDataset

from ..script_code.row_lookups import Row, sample_form


def at_once(dataset: Any, indices: Any) -> Any:
    """What `default_collate` would make of these samples, or None if that is not certain."""
    if type(indices) is not list:
        return None
    while type(dataset) is Subset:
        dataset, indices = dataset.dataset, list(map(dataset.indices.__getitem__, indices))
    numpy = sys.modules.get("numpy")
    if not indices or not set(map(type, indices)) <= {int, numpy and numpy.int64}:
        return None
    if (sources := _sources_of(dataset)) is None:
        return None
    columns = sources.values() if type(sources) is dict else sources if type(sources) is list else [sources]
    if not all(_is_plain(column) and max(indices) < len(column) for column in columns) or min(indices) < 0:
        return None  # the ordinary way also raises the ordinary error
    index = torch.tensor(indices, device="cpu")
    if type(sources) is dict:
        return {key: _rows(column, index) for key, column in sources.items()}
    return [_rows(column, index) for column in sources] if type(sources) is list else _rows(sources, index)


def _sources_of(dataset: Any) -> Any:
    """In the form of a sample."""
    kind = type(dataset)
    method = getattr(kind, "__getitem__", None)
    if getattr(dataset, "__getitems__", None) or kind.__getattribute__ is not object.__getattribute__:
        return None
    if method is TensorDataset.__getitem__:
        return list(dataset.tensors)
    if type(method) is not types.FunctionType or (form := sample_form(method.__code__)) is None:
        return None

    def source(row: Row) -> Any:  # a property could do anything
        return None if hasattr(kind, row.attribute) else getattr(dataset, "__dict__", {}).get(row.attribute)

    if isinstance(form, dict):
        return {key: source(row) for key, row in form.items()}
    if isinstance(form, list):
        return list(map(source, form))
    return found if _is_plain(found := source(form)) else None


def _is_plain(column: Any) -> bool:
    if type(column) is Tensor:
        return column.layout is torch.strided and not (column.requires_grad or column.is_nested) and column.dim() > 0
    is_array = "numpy" in sys.modules and type(column) is sys.modules["numpy"].ndarray
    return is_array and column.ndim > 0 and column.dtype.isnative and column.dtype.char in "?bBhilqefd"


def _rows(column: Any, index: Tensor) -> Tensor:
    if type(column) is not Tensor:
        return torch.from_numpy(column[index.numpy()]).contiguous()
    return column.index_select(0, index.to(column.device)).contiguous()
