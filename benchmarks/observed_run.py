"""Runs a fine-tuning script, and records its losses, its matrix products and autohalf's report."""

import collections
import contextlib
import io
import os
import re
import runpy
import sys
import time
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import autohalf

HALVES = (torch.bfloat16, torch.float16)
PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "convolution", "convolution_backward"}


class Products(TorchDispatchMode):
    """Counts matrix products by dtype, and on a CPU computes the 16-bit ones as tensor cores do.

    That is with 16-bit operands, sums in fp32 and one rounding of the result. Torch's own loops for a CPU without
    16-bit arithmetic take up to 40 times as long.
    """

    def __init__(self) -> None:
        super().__init__()
        self.counts: collections.Counter[torch.dtype] = collections.Counter()

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if op.overloadpacket.__name__ not in PRODUCTS:
            return op(*args, **kwargs)
        self.counts[dtype := args[0].dtype] += 1
        # Mixed operands have to fail here as they would elsewhere.
        is_uniform = all(given.dtype == dtype for given in args if isinstance(given, torch.Tensor))
        if dtype not in HALVES or not args[0].is_cpu or not is_uniform or op._overloadname != "default":
            return op(*args, **kwargs)
        result = op(*tree_map_only(torch.Tensor, torch.Tensor.float, args), **kwargs)
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to(dtype), result)


def renew_trained_weights(perturbation: float) -> None:
    """Copies each as the script hands it to its optimizer, off by a random share of itself of at most `perturbation`.

    On a CPU, transformers leaves weights in the memory of their file, which O3 takes for another process's. A move to a
    GPU copies them too.
    """
    add_param_group, generator = torch.optim.Optimizer.add_param_group, torch.Generator().manual_seed(0)

    def add_renewed(optimizer: torch.optim.Optimizer, group: dict[str, Any]) -> None:
        add_param_group(optimizer, group)
        for weight in optimizer.param_groups[-1]["params"]:
            weight.data = weight.data.clone()
            if perturbation:
                factors = torch.empty(weight.shape).uniform_(1 - perturbation, 1 + perturbation, generator=generator)
                weight.data.mul_(factors.to(weight.device))

    torch.optim.Optimizer.add_param_group = add_renewed


def observe(folder: Path, command: list[str], perturbation: float) -> dict[str, Any]:
    """Needs a process of its own."""
    os.chdir(folder)
    sys.argv, sys.path[:0] = command, [str(folder)]
    renew_trained_weights(perturbation)
    started, error = time.process_time(), None
    with contextlib.redirect_stdout(io.StringIO()) as output, Products() as products:
        try:
            runpy.run_path(command[0], run_name="__main__")
        except Exception as failure:
            error = f"{type(failure).__name__}: {failure}"
            sys.excepthook(*sys.exc_info())
    return {
        "command": " ".join(command),
        "device": torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU",
        "torch": str(torch.__version__),
        "cpu_seconds": round(time.process_time() - started, 1),
        "error": error,
        "losses": [float(loss) for loss in re.findall(r"^step \d+ loss (\S+)$", output.getvalue(), re.MULTILINE)],
        "share_in_16_bits": sum(products.counts[dtype] for dtype in HALVES) / max(1, products.counts.total()),
        "report": autohalf.report(),
    }
