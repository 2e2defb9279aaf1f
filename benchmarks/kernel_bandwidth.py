"""Sets autohalf's kernels beside torch, torch.compile and Liger (`pip install liger-kernel`), on a GPU.

Each figure is the fewest bytes that the work has to move, over its time, as a share of what a plain copy reaches.
Tensors of BERT's size partly stay in the GPU's cache, as they do in training, so their shares can pass 100%.

A quick look: --only layer_norm loss adam --widths 768 4096 --peers autohalf
"""

import argparse
import importlib.util
import json
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

import autohalf
from autohalf.runtime.executors.compiled_code import with_inductor
from autohalf_kernels import AdamBatch, AdamSettings, MultiTensorAdam, cross_entropy, normalize, split
from autohalf_kernels.aligned_linear import empty_aligned
from autohalf_kernels.cross_entropy_triton import row_losses

ELEMENTS = 1 << 25
WIDTHS = (768, 1024, 1536, 2048, 2560, 3072, 4096, 5120, 6144, 8192)
BLOCK_WIDTHS = (256, 768, 1024, 2560, 4096)
TOKENS = 4096
SPIN_CYCLES = 30_000_000  # some 15 ms. A second product in their place would lower the card's clock
PEERS = ("autohalf", "torch", "torch.compile", "Liger")

Work = Callable[[], object]
Case = tuple[int, dict[str, Work]]  # the fewest bytes, and each peer's way to do the work


def gpu_ms(work: Work, repeats: int = 10) -> float:
    """The calls are queued behind a wait and a long product, so that the time is the GPU's and not the host's."""
    ballast, times = torch.randn(16384, 16384, device="cuda", dtype=torch.bfloat16), []
    for _ in range(6):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda._sleep(SPIN_CYCLES)
        ballast @ ballast
        start.record()
        for _ in range(repeats):
            work()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / repeats)
    return statistics.median(times[1:])


def liger(function: str, *arguments: object) -> Any:
    return getattr(importlib.import_module("liger_kernel.ops"), function).apply(*arguments)


def random_inputs(*shapes: int | tuple[int, int]) -> list[torch.Tensor]:
    return [torch.randn(shape, device="cuda", dtype=torch.bfloat16, requires_grad=True) for shape in shapes]


def there_and_back(
    plain: Callable[..., Any], inputs: list[torch.Tensor], upstream: Any, **others: Callable[..., Any]
) -> dict[str, Work]:
    """The forward and backward passes of `plain` as it is, of `plain` compiled, and of the other peers."""

    def passes(function: Callable[..., Any]) -> object:
        return torch.autograd.grad(function(*inputs), inputs, upstream)

    torch.compiler.reset()
    peers = {"torch": plain, "torch.compile": torch.compile(plain, dynamic=False), **others}
    return {name: partial(passes, function) for name, function in peers.items()}


def in_compiled_code(
    plain: Callable[..., Any], inputs: list[torch.Tensor], upstream: Any, **others: Callable[..., Any]
) -> dict[str, Work]:
    """autohalf compiles `plain` too, with its own kernels in the backward pass."""
    autohalf.configure(level="O0", graphs=True)
    ours = torch.compile(plain, backend=with_inductor, dynamic=False)
    return there_and_back(plain, inputs, upstream, autohalf=ours, **others)


def layer_norm(width: int) -> Case:
    inputs = random_inputs((ELEMENTS // width, width), width, width)
    return 5 * inputs[0].nbytes, there_and_back(
        lambda x, weight, bias: F.layer_norm(x, (width,), weight, bias),
        inputs,
        torch.randn_like(inputs[0]),
        autohalf=lambda *tensors: normalize(*tensors, 1e-5),
        Liger=lambda *tensors: liger("LigerLayerNormFunction", *tensors, 1e-5),
    )


def loss(in_one_pass: bool) -> Case:
    """A loss with a backward pass of its own reads the logits twice and writes their gradient. One pass reads once."""
    like = torch.empty(0, device="cuda", dtype=torch.bfloat16)
    logits, target = empty_aligned(like, (TOKENS, 50257)).normal_(), torch.randint(50257, (TOKENS,), device="cuda")
    one, losses = torch.ones((), device="cuda"), torch.empty(TOKENS, device="cuda")
    peers = there_and_back(
        lambda x: F.cross_entropy(x.float(), target),
        [logits.requires_grad_()],
        one,
        autohalf=lambda x: cross_entropy(x, target),
        Liger=lambda x: liger("LigerCrossEntropyFunction", x, target, None)[0].float(),
    )
    if in_one_pass:  # Liger's forward pass also leaves the gradient in the logits' place
        peers["autohalf"] = lambda: row_losses(logits, target, -100, 0.0, losses, scale=one)
        peers["Liger"] = lambda: liger("LigerCrossEntropyFunction", logits, target, None)
    return (4 if in_one_pass else 6) * logits.numel(), peers


def adam(halves: bool) -> Case:
    """BERT-base's tensors. Liger has no Adam, and only autohalf has one for 16-bit weights."""
    sizes = [30522 * 768, *[*[768 * 768] * 4, *[768 * 3072] * 2, 3072, *[768] * 9] * 12]
    params, grads, first, second = ([torch.rand(size, device="cuda") for size in sizes] for _ in range(4))
    batch = AdamBatch(AdamSettings(9, 1e-4, 0.9, 0.999, 1e-8, 0.01, True), params, grads, first, second)
    if halves:
        batch.params, batch.lows = map(list, zip(*map(split, params), strict=True))
        batch.grads = [grad.bfloat16() for grad in grads]
    kernel = MultiTensorAdam()
    peers: dict[str, Work] = {"autohalf": lambda: kernel.step([batch])}
    if not halves:
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad
        peers["torch"] = torch.optim.AdamW(params, fused=True).step
        peers["torch.compile"] = torch.compile(torch.optim.AdamW(params).step)
    return (26 if halves else 28) * sum(sizes), peers


def bias_gelu() -> Case:
    """BERT-base's. Forward reads one tensor and writes one, and backward reads two and writes one. Liger has none."""
    inputs = random_inputs((TOKENS, 3072), 3072)
    return 5 * inputs[0].nbytes, in_compiled_code(lambda x, bias: F.gelu(x + bias), inputs, torch.randn_like(inputs[0]))


def bias_dropout() -> Case:
    """As at the end of GPT-2's block. Each pass reads one tensor and writes one, if it draws the mask again."""
    inputs = random_inputs((TOKENS, 768), 768)
    upstream = torch.randn_like(inputs[0])
    return 4 * inputs[0].nbytes, in_compiled_code(lambda x, bias: F.dropout(x + bias, 0.1), inputs, upstream)


def merged_biases() -> Case:
    """Of query, key and value in one layer. Each pass reads one tensor and writes one."""
    inputs = random_inputs((TOKENS, 3 * 768), 3 * 768)
    upstream = [part.detach() for part in random_inputs(*[(TOKENS, 768)] * 3)]
    return 4 * inputs[0].nbytes, in_compiled_code(lambda x, bias: (x + bias).split(768, -1), inputs, upstream)


def swiglu() -> Case:
    """Llama 7B's, which has no bias. Forward reads two tensors and writes one; backward reads three and writes two."""
    inputs = random_inputs((TOKENS, 11008), (TOKENS, 11008))
    return 8 * inputs[0].nbytes, there_and_back(
        lambda gate, up: F.silu(gate) * up,
        inputs,
        torch.randn_like(inputs[0]),
        Liger=partial(liger, "LigerSiLUMulFunction"),
    )


def dropout_residual_layer_norm(width: int) -> Case:
    """With a bias. Each pass reads two tensors and writes two, if it keeps the sum and draws the mask again.

    Liger brings only its norm, after torch's dropout and sums.
    """

    def ending_in(norm: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        return lambda x, residual, bias, *affine: norm(F.dropout(x + bias, 0.1) + residual, *affine, 1e-5)

    inputs = random_inputs((TOKENS, width), (TOKENS, width), width, width, width)
    return 8 * inputs[0].nbytes, in_compiled_code(
        ending_in(lambda x, *rest: F.layer_norm(x, (width,), *rest)),
        inputs,
        torch.randn_like(inputs[0]),
        Liger=ending_in(partial(liger, "LigerLayerNormFunction")),
    )


def residual_rms_norm(width: int) -> Case:
    """As in Llama, without dropout. Forward reads two tensors and writes two; backward reads three, writes one."""

    def plain(x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        total = x + residual
        return F.rms_norm(total, (width,), weight, 1e-5), total

    inputs = random_inputs((TOKENS, width), (TOKENS, width), width)
    return 8 * inputs[0].nbytes, in_compiled_code(
        plain,
        inputs,
        [torch.randn_like(tensor) for tensor in inputs[:2]],
        Liger=lambda *tensors: liger("LigerFusedAddRMSNormFunction", *tensors, 1e-5),
    )


def cases(widths: list[int]) -> dict[str, dict[str, Callable[[], Case]]]:
    return {
        "layer_norm": {f"LayerNorm {width}": partial(layer_norm, width) for width in widths},
        "loss": {"Cross-entropy": partial(loss, False), "Cross-entropy in one pass": partial(loss, True)},
        "adam": {"AdamW, 16-bit weights": partial(adam, True), "AdamW": partial(adam, False)},
        "activation": {"Bias and GELU": bias_gelu, "SwiGLU": swiglu},
        "bias": {"Bias and dropout": bias_dropout, "Biases of query, key and value": merged_biases},
        "residual": {
            f"{name} {width}": partial(case, width)
            for name, case in (
                ("Dropout, residual and LayerNorm", dropout_residual_layer_norm),
                ("Residual and RMSNorm", residual_rms_norm),
            )
            for width in BLOCK_WIDTHS
        },
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(cases([])), help="the kinds of kernel to run")
    parser.add_argument("--widths", nargs="+", type=int, help="LayerNorm's widths")
    parser.add_argument("--peers", nargs="+", choices=PEERS, help="whose kernels to run")
    parser.add_argument("--output", type=Path, help="by default results/kernels.json, which only a whole run replaces")
    options = parser.parse_args()
    peers = [peer for peer in options.peers or PEERS if peer != "Liger" or importlib.util.find_spec("liger_kernel")]
    output = options.output
    if output is None and not (options.only or options.widths) and len(peers) == len(PEERS):
        output = Path(__file__).with_name("results") / "kernels.json"
    source = torch.randn(1 << 28, device="cuda")
    target = torch.empty_like(source)
    copy_rate = 2 * source.nbytes / gpu_ms(lambda: target.copy_(source))
    figures: dict = {"device": torch.cuda.get_device_name(), "copy_tb_per_s": copy_rate / 1e9, "shares": {}}
    kinds = cases(options.widths or list(WIDTHS))
    for kind in options.only or kinds:
        for name, case in kinds[kind].items():
            moved, works = case()
            copy_ms = moved / copy_rate
            figures["shares"][name] = {peer: round(copy_ms / gpu_ms(works[peer]), 3) for peer in peers if peer in works}
            print(name, figures["shares"][name], f"where a copy takes {1000 * copy_ms:.0f} us", flush=True)
            if output is not None:
                output.write_text(json.dumps(figures, indent=1) + "\n")


if __name__ == "__main__":
    main()
