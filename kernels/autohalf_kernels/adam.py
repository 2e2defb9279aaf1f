"""Adam and AdamW over any number of tensors and parameter groups, in one launch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from .support import launching_on, triton_runs_on

CHUNK = 2048


class AdamSettings(NamedTuple):
    step: float  # counted from 1
    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    decoupled: bool  # AdamW
    maximize: bool = False

    def coefficients(self) -> list[float]:
        """What the kernel needs, worked out here in float64: `1 - beta2` alone loses four digits in fp32."""
        return [
            -1.0 if self.maximize else 1.0,
            0.0 if self.decoupled else self.weight_decay,
            1 - self.lr * self.weight_decay if self.decoupled else 1.0,
            1 - self.beta1,
            self.beta2,
            1 - self.beta2,
            self.lr / (1 - self.beta1**self.step),
            1 / math.sqrt(1 - self.beta2**self.step),
            self.eps,
        ]


@dataclass
class AdamBatch:
    """Tensors that share their settings. The four tensors of a parameter are dense and have equal strides."""

    settings: AdamSettings
    params: list[Tensor] = field(default_factory=list)
    grads: list[Tensor] = field(default_factory=list)
    exp_avgs: list[Tensor] = field(default_factory=list)
    exp_avg_sqs: list[Tensor] = field(default_factory=list)

    def quadruples(self) -> "zip[tuple[Tensor, Tensor, Tensor, Tensor]]":
        return zip(self.params, self.grads, self.exp_avgs, self.exp_avg_sqs, strict=True)


@torch.no_grad()
def adam_reference(batch: AdamBatch) -> None:
    sign, l2, shrink, new1, beta2, new2, step_size, correction, eps = batch.settings.coefficients()
    for param, grad, exp_avg, exp_avg_sq in batch.quadruples():
        grad = sign * grad + l2 * param
        exp_avg.lerp_(grad, new1)
        exp_avg_sq.mul_(beta2).addcmul_(grad, grad, value=new2)
        param.mul_(shrink).addcdiv_(exp_avg, exp_avg_sq.sqrt() * correction + eps, value=-step_size)


class MultiTensorAdam:
    """Keeps the kernel's tables on the device from step to step. One instance serves one optimizer on one device."""

    def __init__(self) -> None:
        self._sizes: list[int] = []
        self._entries: list[int] = []
        self._chunks = self._table = torch.empty(0)
        self._aligned = False

    def step(self, batches: Sequence[AdamBatch]) -> None:
        params = [param for batch in batches for param in batch.params]
        if not params:
            return
        device = params[0].device
        if not triton_runs_on(device) or any(param.dtype != torch.float32 for param in params):
            for batch in batches:
                adam_reference(batch)
            return
        from .adam_triton import adam_kernel

        self._refresh_tables(batches, device)
        coefficients = _upload(torch.tensor([b.settings.coefficients() for b in batches], dtype=torch.float32), device)
        if len(self._chunks):
            with launching_on(device):
                adam_kernel[(len(self._chunks),)](self._chunks, self._table, coefficients, CHUNK, self._aligned)
        torch.autograd.graph.increment_version(params)  # so that autograd still notices a stale graph

    def _refresh_tables(self, batches: Sequence[AdamBatch], device: torch.device) -> None:
        entries: list[int] = []
        for number, batch in enumerate(batches):
            for param, grad, exp_avg, exp_avg_sq in batch.quadruples():
                entries += param.data_ptr(), grad.data_ptr(), exp_avg.data_ptr(), exp_avg_sq.data_ptr()
                entries += param.numel(), number
        if entries == self._entries:
            return
        table = torch.tensor(entries, dtype=torch.int64, device="cpu").view(-1, 6)
        if entries[4::6] != self._sizes:
            counts = (table[:, 4] + CHUNK - 1) // CHUNK
            owner = torch.repeat_interleave(counts)
            position = torch.arange(len(owner), device="cpu") - (counts.cumsum(0) - counts)[owner]
            self._chunks = _upload(torch.stack([owner, position], dim=1).int(), device)
        self._aligned = not (table[:, :4] % 16).any()
        self._table, self._entries, self._sizes = _upload(table, device), entries, entries[4::6]


def _upload(tensor: Tensor, device: torch.device) -> Tensor:
    # A copy from pageable memory would make the host wait for the whole backward pass.
    return tensor if tensor.device == device else tensor.pin_memory().to(device, non_blocking=True)
