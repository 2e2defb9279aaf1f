import subprocess
import sys

from helpers import user_environment

SCRIPT = """
import sys
sys.modules["triton"] = None
import torch
from autohalf_kernels import *
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
assert not triton_runs_on(device)
x = torch.randn(4, 9, device=device)
torch.testing.assert_close(normalize(x, None, None, 1e-5), torch.nn.functional.layer_norm(x, [9]))
param, grad, *moments = (torch.full((3,), value, device=device) for value in (1.0, 2.0, 0.0, 0.0))
MultiTensorAdam().step([AdamBatch(AdamSettings(1, 0.25, 0.9, 0.999, 0, 0, True), [param], [grad], *([m] for m in moments))])
torch.testing.assert_close(param, torch.full_like(param, 0.75))
"""


def test_torch_takes_over():
    subprocess.run([sys.executable, "-c", SCRIPT], env=user_environment(TRITON_INTERPRET="1"), check=True)
