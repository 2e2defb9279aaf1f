"""What the kernels' tests against float64 share."""

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# One unit in the last place of the stored type: the interpreter truncates to bf16 where the GPU rounds.
TOLERANCE = {torch.float32: 2e-5, torch.bfloat16: 2**-7, torch.float16: 2**-10}
LAYOUTS = {
    "dense": lambda x: x,
    "padded rows": lambda x: torch.cat([x, x[..., :3]], -1)[..., : x.shape[-1]],
    "column-major": lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
    "every other": lambda x: x.repeat_interleave(2, -1)[..., ::2],
}


def relative_error(found, expected):
    return ((found.double() - expected).norm() / expected.norm().clamp(min=1e-3)).item()
