"""The parts of NVIDIA's apex that training scripts use, on stock PyTorch. Other names come from apex itself."""

from . import amp, fp16_utils, normalization, optimizers, parallel
from .fallback import from_apex

__all__ = ["amp", "fp16_utils", "normalization", "optimizers", "parallel"]
__getattr__ = from_apex(__name__)
