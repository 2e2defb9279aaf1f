import re
import shutil

import pytest
import torch

from helpers import ROOT, convert, run

SHORT_RUNS = {
    "bert_mrpc": ["--epochs", "1", "--batch-size", "256"],
    "bert_squad": ["--epochs", "1", "--examples", "240"],
    "gpt2": ["--steps", "20", "--batch-size", "2"],
    "translation": ["--epochs", "1", "--pairs", "200", "--batch-size", "4"],
    "resnet": ["--epochs", "1", "--pictures", "200", "--batch-size", "4", "--workers", "0", "--lr", "0.001"],
}


@pytest.mark.parametrize("name", SHORT_RUNS)
def test_converted_sample_gives_the_same_losses_and_checkpoint_layout(name, project):
    for path in (ROOT / "samples").glob("*.py"):
        shutil.copy(path, ".")

    def train():
        outcome = run(f"{name}.py", "--small", "--save", "weights.pt", *SHORT_RUNS[name])
        layout = {key: (value.dtype, value.shape) for key, value in torch.load("weights.pt").items()}
        return [float(loss) for loss in re.findall(r"loss ([\d.]+)", outcome.stdout)], layout, outcome.products

    expected, layout, _ = train()
    convert(f"{name}.py", level="O2", dtype="bf16")
    found, converted_layout, products = train()
    assert expected and found == pytest.approx(expected, rel=0.03)
    assert converted_layout == layout and products[torch.bfloat16] > products.get(torch.float32, 0)
