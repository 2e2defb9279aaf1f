"""A large project is converted in one pass."""

from pathlib import Path

import pytest

from autohalf.convert.conversion import Converter
from autohalf.recipe import Recipe

SAMPLES = Path(__file__).parents[2] / "samples"


@pytest.mark.parametrize("script", ["bert_mrpc.py", "actor_critic.py", "lora_trainer.py"])
def test_one_pass_gives_the_same_conversion(script, monkeypatch):
    monkeypatch.chdir(SAMPLES)
    converter, recipe = Converter(script), Recipe("O3", "bf16", graphs=True, whole_step=True, overlap=True)
    confirmed = converter.convert(recipe)
    monkeypatch.setattr("autohalf_rules.engine.MOST_CONFIRMED_LINES", 0)
    assert confirmed.changes and converter.convert(recipe) == confirmed
