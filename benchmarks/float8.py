"""Trains samples/llama.py at 1.7 billion weights with the tuned recipe, in bf16 and with --float8, on the same batches.

Each run takes most of an 80 GB card, so they start together and get the card in turn.
"""

import argparse
import functools
import json
import os
import re
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from side_by_side import autohalf
from workloads import HERE, copy_scripts

RECIPE = ("--level", "O3", "--dtype", "bf16", "--graphs", "--compile", "blocks")
RUNS = {"bf16": (), "float8": ("--float8",)}
# By width: the blocks of Llama 3 8B, 3B and 1B, as many of each as make about 1.5 billion weights.
MODELS = {
    4096: {"hidden_dim": 14336, "n_heads": 32, "n_kv_heads": 8, "n_layers": 7},
    3072: {"hidden_dim": 8192, "n_heads": 24, "n_kv_heads": 8, "n_layers": 15},
    2048: {"hidden_dim": 8192, "n_heads": 32, "n_kv_heads": 8, "n_layers": 24},
}
WARM_UP = 35  # steps, which outlast compiling, the capture and the early audits
PEAK_FLOPS = {"bf16": 989e12, "float8": 1979e12}  # of an H100 SXM and an H200, without sparsity
LAST_STEPS = 30


def train(options: argparse.Namespace) -> None:
    """In a converted copy's folder. It takes the GPU after a line on standard input, and ends the process."""
    sys.path[0] = os.getcwd()
    import llama_model
    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook

    import autohalf as runtime
    from autohalf.runtime.fused_ops import float8

    on_gpu, figures, losses, marks = torch.cuda.is_available(), {}, [], {}
    if options.small:
        float8.obstacle_of = lambda device: None
        float8.NARROWEST = float8.FEW_INPUTS = float8.FEW_OUTPUTS = float8.FEWEST_ROWS = 32
    else:
        llama_model.LlamaConfig = functools.partial(llama_model.LlamaConfig, dim=options.width, **MODELS[options.width])
    plain_init, plain_backward = llama_model.Llama.__init__, torch.autograd.backward

    def init(model, config) -> None:
        sys.stdin.readline()
        marks[0] = time.perf_counter()
        with torch.device("cuda" if on_gpu else "cpu"):  # the CPU would take half a minute
            plain_init(model, config)
        weights, tokens = sum(w.numel() for w in model.parameters()), options.batch_size * config.max_seq_len
        attention = 6 * config.n_layers * config.dim * config.max_seq_len  # causal, so half of the scores
        figures.update(model=vars(config), weights=weights, tokens=tokens, flops=tokens * (6 * weights + attention))

    def backward(loss, *args, **kwargs) -> None:
        losses.append(loss.detach().clone())
        plain_backward(loss, *args, **kwargs)

    def after_update(*_: object) -> None:
        if len(losses) in (WARM_UP, options.steps):
            if on_gpu:
                torch.cuda.synchronize()
            marks[len(losses)] = time.perf_counter()

    llama_model.Llama.__init__, torch.autograd.backward = init, backward
    register_optimizer_step_post_hook(after_update)
    sys.argv = ["llama.py", "--grad-accum", "1", "--warmup", "30", "--lr", "2e-4", *["--small"] * options.small]
    sys.argv += [f"--batch-size={options.batch_size}", f"--steps={options.steps}", f"--seed={options.seed}"]
    sys.argv += [f"--eval-every={options.steps}"]
    runpy.run_path("llama.py", run_name="__main__")
    step_s, report = (marks[options.steps] - marks[WARM_UP]) / (options.steps - WARM_UP), runtime.report()
    figures |= {
        "step_ms": 1000 * step_s,
        "share_of_peak": {name: figures["flops"] / step_s / peak for name, peak in PEAK_FLOPS.items()},
        "startup_s": marks[WARM_UP] - marks[0] - WARM_UP * step_s,
        "peak_allocated": torch.cuda.max_memory_allocated() if on_gpu else 0,
        "losses": [round(float(loss), 4) for loss in losses],
        "events": report["events"],
        "device": torch.cuda.get_device_name() if on_gpu else "cpu",
        "torch": torch.__version__,
        "torchao": getattr(sys.modules.get("torchao"), "__version__", None),
    }
    Path("figures.json").write_text(json.dumps(figures))
    sys.stdout.flush()
    os._exit(0)


def start(folder: Path, flags: tuple[str, ...]) -> subprocess.Popen:
    autohalf(copy_scripts(folder), "convert", "llama.py", *RECIPE, *flags)
    command = [sys.executable, HERE / "float8.py", "--train", *sys.argv[1:]]
    environment = os.environ | {"PYTHONUNBUFFERED": "1"}
    with (folder / "output.txt").open("w") as log:
        return subprocess.Popen(command, cwd=folder, env=environment, stdin=subprocess.PIPE, stdout=log, stderr=log)


def finish(process: subprocess.Popen, folder: Path) -> dict:
    process.communicate(b"\n")
    output = (folder / "output.txt").read_text()
    notes = {"notes": [line for line in output.splitlines() if line.startswith("autohalf:")]}
    if not (folder / "figures.json").exists():
        return notes | {"error": output.splitlines()[-30:]}
    validation = float(re.findall(r"validation loss (\S+)", output)[-1])
    return json.loads((folder / "figures.json").read_text()) | {"validation_loss": validation} | notes


def describe(run: dict) -> str:
    if "error" in run:
        return "\n".join(["failed", *run["notes"], *run["error"]])
    return "\n  ".join([
        f"{run['step_ms']:.1f} ms a step, {run['share_of_peak']['bf16']:.0%} of an H100's bf16 peak, "
        f"{run['peak_allocated'] / 1e9:.1f} GB, {run['startup_s']:.0f} s start-up",
        f"loss {statistics.fmean(run['losses'][-LAST_STEPS:]):.4f} in the last steps, "
        f"{run['validation_loss']:.4f} in validation",
        str(run["events"]),
        *run["notes"],
    ])  # fmt: skip


def compared(bf16: dict, float8: dict) -> dict:
    gaps = [ours / theirs - 1 for ours, theirs in zip(float8["losses"], bf16["losses"], strict=True)]
    return {
        "ran_in_float8": "models in float8" in float8["events"] and "An audit found" not in str(float8["notes"]),
        "speedup": bf16["step_ms"] / float8["step_ms"],
        "mean_loss_gap": statistics.fmean(map(abs, gaps)),
        "last_losses_higher_by": statistics.fmean(gaps[-LAST_STEPS:]),
        "validation_loss_higher_by": float8["validation_loss"] / bf16["validation_loss"] - 1,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, choices=MODELS, default=4096)
    parser.add_argument("--batch-size", type=int, default=8, help="sequences of 1024 tokens")
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--seed", type=int, default=1337)
    parser.add_argument("--small", action="store_true", help="try the benchmark itself on a CPU")
    parser.add_argument("--output", type=Path, default=HERE / "results" / "float8.json")
    parser.add_argument("--train", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.steps <= WARM_UP:
        parser.error(f"the first {WARM_UP} steps are not timed, so --steps has to be more")
    if options.train:
        train(options)
    figures, processes = {}, {}
    with tempfile.TemporaryDirectory() as scratch:
        try:
            for name, flags in RUNS.items():
                processes[name] = start(Path(scratch, name), flags)
            for name in reversed(RUNS):  # if float8 fails, the other run has no use
                figures[name] = finish(processes[name], Path(scratch, name))
                options.output.write_text(json.dumps(figures) + "\n")
                print(f"{name}: {describe(figures[name])}", flush=True)
                if "error" in figures[name]:
                    sys.exit(1)
        finally:
            for process in processes.values():
                process.kill()
    print(json.dumps(comparison := compared(**figures)))
    options.output.write_text(json.dumps(figures | comparison) + "\n")


if __name__ == "__main__":
    main()
