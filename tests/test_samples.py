import importlib.util
import json
import re
import shutil

import pytest
import torch

from helpers import ROOT, convert, figures, run, with_graphs, write

SHORT_RUNS = {
    "bert_mrpc": ["--epochs", "1", "--batch-size", "256"],
    "bert_squad": ["--epochs", "1", "--examples", "240"],
    "gpt2": ["--steps", "20", "--batch-size", "2"],
    "translation": ["--epochs", "1", "--pairs", "200", "--batch-size", "4"],
    "llama": ["--steps", "4", "--warmup", "1", "--log-every", "2", "--batch-size", "2"],
    "resnet": ["--epochs", "1", "--pictures", "200", "--batch-size", "4", "--workers", "0", "--lr", "0.001"],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SHORT_RUNS)
def test_converted_sample_gives_the_same_losses_and_checkpoint_layout(name, project):
    for path in (ROOT / "samples").glob("*.py"):
        shutil.copy(path, ".")

    def train():
        outcome = run(f"{name}.py", "--small", "--save", "weights.pt", *SHORT_RUNS[name])
        layout = {key: (value.dtype, value.shape) for key, value in torch.load("weights.pt").items()}
        return [float(loss) for loss in re.findall(r"loss ([\d.]+)", outcome.stdout)], layout, outcome.products

    expected, layout, _ = train()
    convert(f"{name}.py", level="O2", dtype="bf16", takeover=True)
    found, converted_layout, products = train()
    assert expected and found == pytest.approx(expected, rel=0.03)
    assert converted_layout == layout and products[torch.bfloat16] > products.get(torch.float32, 0)


@pytest.mark.parametrize("name", ["actor_critic", "burgers_pinn"])
def test_the_samples_with_awkward_steps_are_replayed_and_give_the_same_losses(name, project):
    shutil.copy(ROOT / "samples" / f"{name}.py", ".")
    arguments = f"{name}.py", "--small", "--steps", "20", "--log-every", "4"
    expected = run(*arguments).stdout
    convert(f"{name}.py", level="O0", graphs=True, whole_step=True)
    outcome = run(*arguments, prepare=[with_graphs], counting=False)
    numbers = [[float(number) for number in re.findall(r"\d\.\d+", text)] for text in (outcome.stdout, expected)]
    assert (
        numbers[0] == pytest.approx(numbers[1], abs=2e-4) and outcome.report["events"]["whole updates replayed"] == 15
    )


UNDER_FRAMEWORKS = {
    "lora_trainer": "--examples 40 --lr 0.01",
    "vit_lightning": "--pictures 40 --batch-size 4 --epochs 1 --workers 0",
    "diffusion_accelerate": "--pictures 20 --batch-size 2 --epochs 1 --log-every 10",
}
# In one process, since importing the frameworks takes longer than all the runs.
RUN_ALL = """
import contextlib, io, json, re, runpy, sys, torch, autohalf
from torch.utils._python_dispatch import _disable_current_modes
found = {}
for name, flags in json.loads(sys.argv[1]).items():
    for folder in ("original", "converted"):
        autohalf.reset()
        sys.argv[1:], sys.path[0] = ["--small", "--save", "weights.pt", *flags.split()], folder
        with contextlib.redirect_stdout(io.StringIO()) as printed, _disable_current_modes():
            runpy.run_path(f"{folder}/{name}.py", run_name="__main__")
        found.setdefault(name, {})[folder] = {
            "losses": [float(loss) for loss in re.findall(r" loss ([\\d.]+)", printed.getvalue())],
            "layout": {key: str((value.dtype, value.shape)) for key, value in torch.load("weights.pt").items()},
            "events": autohalf.report()["events"],
        }
print("RESULT", json.dumps(found))
"""


def test_the_samples_under_frameworks_get_o3_and_graphs_and_give_the_same_losses(project):
    if not all(map(importlib.util.find_spec, ("lightning", "peft"))):
        pytest.skip("needs lightning and peft")
    for folder in ("original", "converted"):
        shutil.copytree(ROOT / "samples", folder, ignore=shutil.ignore_patterns(".*", "__pycache__"))
    for name in UNDER_FRAMEWORKS:
        convert(f"converted/{name}.py", level="O3", dtype="bf16", graphs=True, pad_lengths=True, takeover=True)
    write({"run_all.py": RUN_ALL})
    for name, sides in figures(run("run_all.py", json.dumps(UNDER_FRAMEWORKS), prepare=[with_graphs])).items():
        original, converted = sides["original"], sides["converted"]
        assert original["losses"] and converted["losses"] == pytest.approx(original["losses"], rel=0.03), name
        assert converted["layout"] == original["layout"], name
        assert {"CUDA graph replays", "weights stored in 16 bits"} <= converted["events"].keys(), name
