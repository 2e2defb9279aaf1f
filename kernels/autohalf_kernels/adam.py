"""Adam and AdamW over any number of tensors and parameter groups, in one launch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from .halves import join, split
from .support import launching_on, triton_runs_on
from .tables import TensorTable, upload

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
    copies: list[Tensor] = field(default_factory=list)  # if there are any, they get the updated `params` in bf16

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
        if batch.copies:
            batch.copies[index].copy_(param)


class MultiTensorAdam:
    """Keeps the kernel's tables on the device from step to step. One serves one device and one set of dtypes."""

    def __init__(self) -> None:
        self._table = TensorTable()

    def step(
        self,
        batches: Sequence[AdamBatch],
        grad_factor: Tensor | None = None,
        *,
        may_have_moved: bool = True,
        go_ahead: Tensor | None = None,
    ) -> None:
        """`grad_factor` is an fp32 number on the device that the gradients are multiplied by, as in clipping.

        `go_ahead` is another. If it is 0, nothing is changed.
        """
        params = [param for batch in batches for param in batch.params]
        if not params:
            return
        device, first = params[0].device, next(batch for batch in batches if batch.params)
        if not triton_runs_on(device) or first.exp_avgs[0].dtype != torch.float32:
            for batch in batches if go_ahead is None or go_ahead else ():
                adam_reference(batch, grad_factor)
            return
        from .adam_triton import adam_kernel

        table = self._table
        if may_have_moved or not len(table.rows):
            self._refresh(batches, params)
        coefficients = upload(torch.tensor([b.settings.coefficients() for b in batches], dtype=torch.float32), device)
        if len(table.chunks):
            with launching_on(device):
                adam_kernel[(len(table.chunks),)](
                    table.chunks, table.rows, coefficients, grad_factor, go_ahead,
                    CHUNK, table.aligned, bool(first.lows), first.grads[0].dtype == torch.bfloat16,
                    bool(first.copies), num_warps=WARPS,
                )  # fmt: skip
        torch.autograd.graph.increment_version(params)  # so that autograd still notices a stale graph

    def _refresh(self, batches: Sequence[AdamBatch], params: list[Tensor]) -> None:
        addresses: list[list[int]] = [[] for _ in range(5)]
        for batch in batches:
            extras = batch.lows or batch.copies or batch.params
            lists = batch.params, batch.grads, batch.exp_avgs, batch.exp_avg_sqs, extras
            for column, tensors in zip(addresses, lists, strict=True):
                column += map(Tensor.data_ptr, tensors)
        numbers = [number for number, batch in enumerate(batches) for _ in batch.params]
        self._table.refresh(addresses, list(map(Tensor.numel, params)), [numbers], CHUNK, params[0].device)
