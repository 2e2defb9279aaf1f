"""Which memory a tensor stands for. `buffer.data = ...` and `unsqueeze_` change that without writing to any."""

from torch import Tensor, nn

from ..core import torch_private


class Bindings:
    def __init__(self) -> None:
        self._known: list[tuple[Tensor, Tensor, bool, bool]] = []
        self._seen = 0

    def note(self, tensors: list[Tensor]) -> None:
        """`tensors` only grows from call to call."""
        with torch_private.unobserved():
            fresh = tensors[self._seen :]
            self._seen = len(tensors)
            plain = (t for t in fresh if type(t) in (Tensor, nn.Parameter) and torch_private.has_storage(t))
            self._known += [(t, torch_private.without_version(t), t.requires_grad, t.is_leaf) for t in plain]

    def restore(self) -> bool:
        """Whether any had been bound to other memory."""
        has_changed = False
        with torch_private.unobserved():
            for tensor, memory, was_trained, was_leaf in self._known:
                if _describe(tensor) != _describe(memory):
                    torch_private.rebind(tensor, memory)
                    has_changed = True
                if was_leaf and not tensor.is_leaf and torch_private.base_of(tensor) is tensor:
                    tensor.detach_()
                if was_leaf and tensor.is_leaf and tensor.requires_grad != was_trained:
                    tensor.requires_grad_(was_trained)
        return has_changed


def _describe(tensor: Tensor) -> tuple:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
