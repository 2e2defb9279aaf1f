"""apex's data parallelism as torch's."""

import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist

from .fallback import from_apex
from .unused_parameters import UnusedParameters

__all__ = ["DistributedDataParallel", "SyncBatchNorm", "convert_syncbn_model"]
__getattr__ = from_apex(__name__)


class DistributedDataParallel(nn.parallel.DistributedDataParallel):
    _unused: UnusedParameters | None = None

    def __init__(
        self,
        module: nn.Module,
        message_size: int = 0,
        delay_allreduce: bool = False,
        shared_param: Any = None,
        allreduce_trigger_params: Any = None,
        retain_allreduce_buffers: bool = False,
        allreduce_always_fp32: bool = False,
        num_allreduce_streams: int = 1,
        allreduce_communicators: Any = None,
        gradient_average: bool = True,
        gradient_predivide_factor: float = 1.0,
        *more: Any,
        **options: Any,
    ) -> None:
        # apex never shares buffers as it trains. Its delayed exchange lets the parameters in use change at each step.
        super().__init__(module, broadcast_buffers=False, find_unused_parameters=delay_allreduce)
        self._unused = None if delay_allreduce else UnusedParameters(module)
        if not gradient_average:
            self.register_comm_hook(gradient_predivide_factor, _add_up)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        result = super().forward(*args, **kwargs)
        if self._unused and self.require_backward_grad_sync and torch.is_grad_enabled():
            self._unused.watch(result)
        return result

    def disable_allreduce(self) -> None:
        self.require_backward_grad_sync = False

    def enable_allreduce(self) -> None:
        self.require_backward_grad_sync = True


def _add_up(divisor: Any, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    exchange = dist.all_reduce(bucket.buffer().div_(divisor), async_op=True)
    return exchange.get_future().then(lambda done: done.value()[0])


class SyncBatchNorm(nn.SyncBatchNorm):
    channel_last = fuse_relu = False

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        channel_last: bool = False,
        fuse_relu: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, process_group, **options)
        self.channel_last, self.fuse_relu = channel_last, fuse_relu

    def forward(self, input: Tensor, z: Tensor | None = None) -> Tensor:
        """`channel_last` is about the shape, not the strides. Only apex's kernel for it adds `z` and applies ReLU."""
        if not self.channel_last and input.dim() != 2:
            return super().forward(input)
        output = super().forward(input.movedim(-1, 1)).movedim(1, -1).contiguous()
        output = output if z is None else output + z
        return output.relu() if self.fuse_relu else output


def convert_syncbn_model(module: nn.Module, process_group: Any = None, channel_last: bool = False) -> nn.Module:
    converted = nn.SyncBatchNorm.convert_sync_batchnorm(module, process_group)
    for part in converted.modules():
        if type(part) is nn.SyncBatchNorm:
            part.__class__ = SyncBatchNorm
            part.channel_last = channel_last  # type: ignore[assignment]
    return converted


distributed = sys.modules[f"{__name__}.distributed"] = sys.modules[__name__]
