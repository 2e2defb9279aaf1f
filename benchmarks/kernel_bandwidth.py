"""Sets autohalf's kernels beside torch, torch.compile and Liger (`pip install liger-kernel`), on a GPU.

Each figure is the fewest bytes that the work has to move, over its time, as a share of what a plain copy reaches.
"""

import argparse
import json
import statistics
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from liger_kernel.ops.cross_entropy import LigerCrossEntropyFunction
from liger_kernel.ops.layer_norm import LigerLayerNormFunction

from autohalf_kernels import AdamBatch, AdamSettings, MultiTensorAdam, cross_entropy, normalize, split
from autohalf_kernels.aligned_linear import empty_aligned

ELEMENTS = 1 << 25
WIDTHS = (768, 1024, 1536, 2048, 2560, 3072, 4096, 5120, 6144, 8192)


def gpu_ms(work: Callable[[], object], repeats: int = 10) -> float:
    """The calls are queued behind a long product, so that the time is the GPU's and not the host's."""
    ballast, times = torch.randn(16384, 16384, device="cuda", dtype=torch.bfloat16), []
    for _ in range(6):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        ballast @ ballast
        start.record()
        for _ in range(repeats):
            work()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / repeats)
    return statistics.median(times[1:])


def there_and_back(function: Callable[..., torch.Tensor], inputs: list[torch.Tensor], upstream: torch.Tensor) -> float:
    return gpu_ms(lambda: torch.autograd.grad(function(*inputs), inputs, upstream))


def layer_norm(width: int) -> tuple[int, dict[str, float]]:
    shapes = (ELEMENTS // width, width), width, width
    inputs = [torch.randn(shape, device="cuda", dtype=torch.bfloat16, requires_grad=True) for shape in shapes]

    def plain(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        return F.layer_norm(x, (width,), weight, bias)

    torch.compiler.reset()
    peers = {
        "autohalf": lambda *tensors: normalize(*tensors, 1e-5),
        "torch": plain,
        "torch.compile": torch.compile(plain, dynamic=False),
        "Liger": lambda *tensors: LigerLayerNormFunction.apply(*tensors, 1e-5),
    }
    upstream = torch.randn_like(inputs[0])
    return 5 * inputs[0].nbytes, {name: there_and_back(peer, inputs, upstream) for name, peer in peers.items()}


def loss() -> tuple[int, dict[str, float]]:
    like = torch.empty(0, device="cuda", dtype=torch.bfloat16)
    logits, target = empty_aligned(like, (4096, 50257)).normal_(), torch.randint(50257, (4096,), device="cuda")

    def plain(x: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(x.float(), target)

    peers = {
        "autohalf": lambda x: cross_entropy(x, target),
        "torch": plain,
        "torch.compile": torch.compile(plain),
        "Liger": lambda x: LigerCrossEntropyFunction.apply(x, target, None)[0].float(),
    }
    inputs, one = [logits.requires_grad_()], torch.ones((), device="cuda")
    return 6 * logits.numel(), {name: there_and_back(peer, inputs, one) for name, peer in peers.items()}


def adam(halves: bool) -> tuple[int, dict[str, float]]:
    """BERT-base's tensors. Liger has no Adam, and only autohalf has one for 16-bit weights."""
    sizes = [30522 * 768, *[*[768 * 768] * 4, *[768 * 3072] * 2, 3072, *[768] * 9] * 12]
    params, grads, first, second = ([torch.rand(size, device="cuda") for size in sizes] for _ in range(4))
    batch = AdamBatch(AdamSettings(9, 1e-4, 0.9, 0.999, 1e-8, 0.01, True), params, grads, first, second)
    if halves:
        batch.params, batch.lows = map(list, zip(*map(split, params), strict=True))
        batch.grads = [grad.bfloat16() for grad in grads]
    kernel = MultiTensorAdam()
    times = {"autohalf": gpu_ms(lambda: kernel.step([batch]))}
    if not halves:
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad
        times["torch"] = gpu_ms(torch.optim.AdamW(params, fused=True).step)
        times["torch.compile"] = gpu_ms(torch.compile(torch.optim.AdamW(params).step))
    return (26 if halves else 28) * sum(sizes), times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path(__file__).with_name("results") / "kernels.json")
    output = parser.parse_args().output
    source = torch.randn(1 << 28, device="cuda")
    target = torch.empty_like(source)
    copy_rate = 2 * source.nbytes / gpu_ms(lambda: target.copy_(source))
    figures: dict = {"device": torch.cuda.get_device_name(), "copy_tb_per_s": copy_rate / 1e9, "shares": {}}
    cases = {f"LayerNorm {width}": (layer_norm, width) for width in WIDTHS}
    cases |= {"Cross-entropy": (loss,), "AdamW, 16-bit weights": (adam, True), "AdamW": (adam, False)}
    for name, (case, *arguments) in cases.items():
        moved, times = case(*arguments)
        figures["shares"][name] = {peer: round(moved / ms / copy_rate, 3) for peer, ms in times.items()}
        print(name, figures["shares"][name], flush=True)
        output.write_text(json.dumps(figures, indent=1) + "\n")


if __name__ == "__main__":
    main()
