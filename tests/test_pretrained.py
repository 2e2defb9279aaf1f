"""Pretrained weights have outliers that random ones lack. This is the smallest model of benchmarks/pretrained.py."""

import json
import subprocess
import sys

import pytest

from helpers import ROOT, user_environment

MODEL = "timm/resnet18.a1_in1k"


def test_a_pretrained_resnet_fine_tunes_the_same_at_o3(tmp_path):
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download(MODEL, "model.safetensors")
    except Exception as error:  # its kind depends on the hub's version and on what stands in the way
        pytest.skip(f"{MODEL} cannot be loaded: {type(error).__name__}: {error}")

    options = ["resnet18", "--runs", "original", "O3-bf16", "--steps", "8", "--output", tmp_path / "figures.json"]
    command = [sys.executable, ROOT / "benchmarks" / "pretrained.py", *options]
    table = subprocess.check_output(command, env=user_environment(), text=True)

    original, converted = json.loads((tmp_path / "figures.json").read_text())["resnet18"].values()
    assert original["error"] is None and converted["error"] is None
    assert len(original["losses"]) == 8 and converted["losses"] == pytest.approx(original["losses"], rel=0.03)
    assert original["share_in_16_bits"] == 0 and converted["share_in_16_bits"] > 0.5
    assert converted["report"]["events"]["weights stored in 16 bits"]
    assert not converted["report"].get("audit", [])
    assert "| resnet18 | O3-bf16 |" in table
