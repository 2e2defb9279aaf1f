"""A stand-in for real trials on a GPU."""

import dataclasses

from autohalf.tuning.candidates.trials import Trial
from autohalf.tuning.measurement import Measurement
from autohalf.tuning.search.runner import TrialRunner

SCRIPT = "import torch\nfor x in loader:\n    model(x).softmax(0).backward()\n"
ORIGINAL = Measurement(
    losses=[[2.0 - step / 20] for step in range(20)],
    learning_rates=[0.1] * 20,
    passes=[6] * 20,
    gradients={"0 weight": [1.0, -2.0]},
    steps=60,
    step_ms=100.0,
    data_share=0.01,
    gpu_ms=10.0,
    peak_memory=20_000_000_000,
    batch_size=4,
    loader_batch_sizes=[4],
    flags={"--batch-size": 4, "--accum": 6, "--eval-batch-size": 4},
    device="GPU",
    native_bf16=True,
)
FAULTS = {}  # what a diagnosis finds, by dtype


def like_original(**changes):
    return dataclasses.replace(ORIGINAL, **changes)


def modelled(candidate, name):
    recipe = candidate.recipe
    ms = {"O0": 70, "O1": 40, "O2": 30}[recipe.level] * (0.5 if recipe.graphs else 1)
    return like_original(step_ms=ms * (0.8 if "1" in candidate.batching.arguments else 1))


def runner_of(outcome, runs):
    class ModelledRunner(TrialRunner):
        def run(self, name, candidate, **plan):
            runs.append(name)
            is_exact = candidate.recipe is None or plan.get("without_dropout")
            found = like_original() if is_exact else outcome(candidate, name)
            if plan.get("diagnose") and "module:first" not in candidate.recipe.black_list:
                found.faults = FAULTS.get(candidate.recipe.dtype, [])
            arguments = (*self.request.script_arguments, *candidate.batching.arguments)
            if isinstance(found, str):
                return Trial(candidate, arguments, found)
            if (steps := plan.get("compared_steps") or 0) > len(found.losses):
                found.losses = [[2 - step / 150] for step in range(steps)]
            trial = Trial(candidate, arguments, "ok", "", found, None, [found.step_ms], startup_s=found.startup_s)
            trial.diff_lines = 7 * candidate.recipe.whole_step + 2 * candidate.recipe.overlap if candidate.recipe else 0
            return trial

    return ModelledRunner
