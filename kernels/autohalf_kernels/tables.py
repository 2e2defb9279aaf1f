"""Tables through which one launch reaches many tensors."""

import torch
from torch import Tensor


class TensorTable:
    """A row of numbers for each tensor, and for each program its row and chunk. Uploaded only when they change."""

    def __init__(self) -> None:
        self._columns: list[list[int]] = []
        self._sizes: list[int] = []
        self.rows = self.chunks = torch.empty(0)
        self.aligned = False

    def refresh(
        self, addresses: list[list[int]], sizes: list[int], others: list[list[int]], chunk: int, device: torch.device
    ) -> None:
        columns = [*addresses, sizes, *others]
        if columns == self._columns:
            return
        rows = torch.tensor(columns, dtype=torch.int64, device="cpu").t().contiguous()
        if sizes != self._sizes:
            counts = (rows[:, len(addresses)] + chunk - 1) // chunk
            owner = torch.repeat_interleave(counts)
            position = torch.arange(len(owner), device="cpu") - (counts.cumsum(0) - counts)[owner]
            self.chunks = upload(torch.stack([owner, position], dim=1).int(), device)
        self.aligned = not (rows[:, : len(addresses)] % 16).any()
        self.rows, self._columns, self._sizes = upload(rows, device), columns, sizes


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    # A copy from pageable memory would make the host wait for the whole backward pass.
    return tensor if tensor.device == device else pinned_copy(tensor).to(device, non_blocking=True)


def pinned_copy(tensor: Tensor) -> Tensor:
    """`pin_memory()` first asks the driver whether the tensor is pinned, which takes longer than a small copy."""
    return torch.empty_like(tensor, pin_memory=True).copy_(tensor)
