"""apex's fused norms as torch's, which autohalf fuses. Their parameters have the same names."""

import sys
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from .fallback import from_apex

__all__ = ["FusedLayerNorm", "FusedRMSNorm", "MixedFusedLayerNorm", "MixedFusedRMSNorm"]
__getattr__ = from_apex(__name__)


class FusedLayerNorm(nn.LayerNorm):
    def __init__(
        self, normalized_shape: Any, eps: float = 1e-5, elementwise_affine: bool = True, memory_efficient: bool = False
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine)


class FusedRMSNorm(nn.RMSNorm):
    def __init__(
        self, normalized_shape: Any, eps: float = 1e-5, elementwise_affine: bool = True, memory_efficient: bool = False
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine)


class MixedFusedLayerNorm(FusedLayerNorm):
    """Takes an input of any dtype, and gives a result in that of its weights."""

    def __init__(
        self, normalized_shape: Any, eps: float = 1e-5, elementwise_affine: bool = True, *more: Any, **options: Any
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine)

    def forward(self, input: Tensor) -> Tensor:
        if self.weight is None or input.dtype == self.weight.dtype:
            return super().forward(input)
        wide = functional.layer_norm(
            input.float(), self.normalized_shape, self.weight.float(), self.bias.float(), self.eps
        )
        return wide.to(self.weight.dtype)


class MixedFusedRMSNorm(FusedRMSNorm):
    """As `MixedFusedLayerNorm`."""

    def __init__(
        self, normalized_shape: Any, eps: float = 1e-5, elementwise_affine: bool = True, *more: Any, **options: Any
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine)

    def forward(self, input: Tensor) -> Tensor:
        if self.weight is None or input.dtype == self.weight.dtype:
            return super().forward(input)
        wide = functional.rms_norm(input.float(), self.normalized_shape, self.weight.float(), self.eps)
        return wide.to(self.weight.dtype)


fused_layer_norm = sys.modules[f"{__name__}.fused_layer_norm"] = sys.modules[__name__]
