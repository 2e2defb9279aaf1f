"""Adam and AdamW over any number of tensors and parameter groups, in one launch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from .halves import join, split
from .support import launching_on, triton_runs_on

CHUNK, WARPS = 2048, 8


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
    """Tensors that share their settings and dtypes. The tensors of one parameter are dense and have equal strides."""

    settings: AdamSettings
    params: list[Tensor] = field(default_factory=list)
    grads: list[Tensor] = field(default_factory=list)
    exp_avgs: list[Tensor] = field(default_factory=list)
    exp_avg_sqs: list[Tensor] = field(default_factory=list)
    lows: list[Tensor] = field(default_factory=list)  # if there are any, `params` are the bf16 halves that go with them

    def quadruples(self) -> "zip[tuple[Tensor, Tensor, Tensor, Tensor]]":
        return zip(self.params, self.grads, self.exp_avgs, self.exp_avg_sqs, strict=True)


@torch.no_grad()
def adam_reference(batch: AdamBatch, grad_factor: Tensor | None = None) -> None:
    sign, l2, shrink, new1, beta2, new2, step_size, correction, eps = batch.settings.coefficients()
    for index, (stored, grad, exp_avg, exp_avg_sq) in enumerate(batch.quadruples()):
        param = join(stored, batch.lows[index]) if batch.lows else stored
        grad = grad.to(param.dtype) * (sign if grad_factor is None else sign * grad_factor)
        grad = grad + l2 * param if l2 else grad
        exp_avg.lerp_(grad, new1)
        exp_avg_sq.mul_(beta2).addcmul_(grad, grad, value=new2)
        param.mul_(shrink).addcdiv_(exp_avg, exp_avg_sq.sqrt() * correction + eps, value=-step_size)
        if batch.lows:
            high, low = split(param)
            stored.copy_(high)
            batch.lows[index].copy_(low)


class MultiTensorAdam:
    """Keeps the kernel's tables on the device from step to step. One serves one device and one set of dtypes."""

    def __init__(self) -> None:
        self._sizes: list[int] = []
        self._columns: list[list[int]] = []
        self._chunks = self._table = torch.empty(0)
        self._aligned = False

    def step(self, batches: Sequence[AdamBatch], grad_factor: Tensor | None = None) -> None:
        """`grad_factor` is an fp32 number on the device that the gradients are multiplied by, as in clipping."""
        params = [param for batch in batches for param in batch.params]
        if not params:
            return
        device, first = params[0].device, next(batch for batch in batches if batch.params)
        if not triton_runs_on(device) or first.exp_avgs[0].dtype != torch.float32:
            for batch in batches:
                adam_reference(batch, grad_factor)
            return
        from .adam_triton import adam_kernel

        self._refresh_tables(batches, params)
        coefficients = _upload(torch.tensor([b.settings.coefficients() for b in batches], dtype=torch.float32), device)
        if len(self._chunks):
            with launching_on(device):
                adam_kernel[(len(self._chunks),)](
                    self._chunks, self._table, coefficients, grad_factor,
                    CHUNK, self._aligned, bool(first.lows), first.grads[0].dtype == torch.bfloat16, num_warps=WARPS,
                )  # fmt: skip
        torch.autograd.graph.increment_version(params)  # so that autograd still notices a stale graph

    def _refresh_tables(self, batches: Sequence[AdamBatch], params: list[Tensor]) -> None:
        columns: list[list[int]] = [[] for _ in range(5)]
        for batch in batches:
            lists = batch.params, batch.grads, batch.exp_avgs, batch.exp_avg_sqs, batch.lows or batch.params
            for column, tensors in zip(columns, lists, strict=True):
                column += map(Tensor.data_ptr, tensors)
        sizes = list(map(Tensor.numel, params))
        columns += sizes, [number for number, batch in enumerate(batches) for _ in batch.params]
        if columns == self._columns:
            return
        table, device = torch.tensor(columns, dtype=torch.int64, device="cpu").t().contiguous(), params[0].device
        if sizes != self._sizes:
            counts = (table[:, 5] + CHUNK - 1) // CHUNK
            owner = torch.repeat_interleave(counts)
            position = torch.arange(len(owner), device="cpu") - (counts.cumsum(0) - counts)[owner]
            self._chunks = _upload(torch.stack([owner, position], dim=1).int(), device)
        self._aligned = not (table[:, :5] % 16).any()
        self._table, self._columns, self._sizes = _upload(table, device), columns, sizes


def _upload(tensor: Tensor, device: torch.device) -> Tensor:
    # A copy from pageable memory would make the host wait for the whole backward pass.
    return tensor if tensor.device == device else tensor.pin_memory().to(device, non_blocking=True)
