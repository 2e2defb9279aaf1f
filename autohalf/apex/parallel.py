"""apex's data parallelism as torch's."""

import sys
from typing import Any

from torch import nn
from torch.nn import SyncBatchNorm

from .fallback import from_apex

__all__ = ["DistributedDataParallel", "SyncBatchNorm", "convert_syncbn_model"]
__getattr__ = from_apex(__name__)


class DistributedDataParallel(nn.parallel.DistributedDataParallel):
    def __init__(self, module: nn.Module, message_size: int = 0, delay_allreduce: bool = False, **options: Any) -> None:
        if not options.get("gradient_average", True):
            raise ValueError("gradient_average=False has no replacement; multiply the loss by the number of ranks")
        # apex shares buffers once, at the start, and its delayed exchange allows unused parameters.
        super().__init__(module, broadcast_buffers=False, find_unused_parameters=delay_allreduce)

    def disable_allreduce(self) -> None:
        self.require_backward_grad_sync = False

    def enable_allreduce(self) -> None:
        self.require_backward_grad_sync = True


def convert_syncbn_model(module: nn.Module, process_group: Any = None, channel_last: bool = False) -> nn.Module:
    return SyncBatchNorm.convert_sync_batchnorm(module, process_group)


distributed = sys.modules[f"{__name__}.distributed"] = sys.modules[__name__]
