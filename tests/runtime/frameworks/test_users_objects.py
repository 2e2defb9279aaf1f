"""The frameworks' objects keep the user's values, subclasses and checkpoint keys.

Importing these packages is slow, so each script in `scripts/` holds many cases, and runs each as converted and with
autohalf off.
"""

import shutil
from pathlib import Path

import pytest

from helpers import convert, figures, run

SCRIPTS = Path(__file__).parent / "scripts"


def outcomes(script, **recipe):
    for name in (script, "cases.py"):
        shutil.copy(SCRIPTS / name, name)
    conversion = convert(script, dtype="bf16", **recipe)
    assert (conversion.recipe.level, conversion.recipe.compile) == ("O1", "whole")
    return figures(run(script))


def check(found, expected):
    """`expected` gives for each case the precision of the converted run, and part of a note."""
    assert found.keys() == expected.keys()
    for name, (precision, note) in expected.items():
        converted, original = found[name]["converted"], found[name]["original"]
        assert converted["precision"] == precision, name
        assert note in converted["notes"], name
        assert converted["kept"] == original["kept"], name
        assert converted["loss"] == pytest.approx(original["loss"], rel=0.03), name


def test_the_trainer_trl_and_accelerate(project):
    pytest.importorskip("trl")
    found = outcomes("hugging_face.py", compile="whole", workers=1)
    check(
        found,
        {
            "arguments_with_own_init": ("bf16", ""),
            "arguments_that_scale_the_rate": ("bf16", ""),
            "subclass_that_builds_its_arguments": ("bf16", ""),
            "subclass_that_calls_its_base_by_name": ("bf16", ""),
            "subclass_that_hides_its_arguments": ("no", "gets no TrainingArguments"),
            "names_seen_in_a_training_step": ("bf16", ""),
            "iterable_evaluation_set": ("bf16", "iterable dataset"),
            "sft_from_a_name": ("bf16", ""),
            "padding_collator": ("bf16", ""),
            "collator_with_state": ("bf16", "state changes"),
            "dpo_by_position": ("bf16", ""),
            "grpo": ("bf16", ""),
            "accelerator_by_position": ("bf16", "replaces the precision"),
            "accelerator_subclass": ("bf16", ""),
            "accelerator_after_another": ("no", "an earlier Accelerator"),
        },
    )
    for name in ("names_seen_in_a_training_step", "accelerator_by_position"):
        assert found[name]["converted"]["compiled"] and not found[name]["original"]["compiled"]
    workers = {name: sides["converted"].get("workers") for name, sides in found.items()}
    assert (workers["accelerator_by_position"], workers["padding_collator"], workers["collator_with_state"]) == (
        1,
        1,
        0,
    )


def test_lightning_and_fabric(project):
    pytest.importorskip("lightning")
    found = outcomes("lightning_objects.py", compile="whole")
    expected = {
        "subclass_without_precision": ("bf16-mixed", ""),
        "subclass_with_its_own_precision": ("64-true", "64-true, stays"),
        "subclass_that_uses_its_class": ("32-true", "takes no precision"),
        "precision_plugin": ("32-true", "precision plugin"),
        "plugin_in_a_strategy": ("32-true", "precision plugin"),
        "own_fused_optimizer_with_clipping": ("bf16-mixed", ""),
        "made_by_hydra": ("bf16-mixed", ""),
        "subclass_made_by_hydra": ("64-true", "takes no precision"),
        "subclass_that_calls_its_base_by_name": ("bf16-mixed", ""),
        "plugin_made_by_hydra": ("32-true", "precision plugin"),
        "fabric_subclass": ("bf16-mixed", "no torch.compile"),
        "fabric_plugin": ("32-true", "precision plugin"),
    }
    if "command_line" in found:  # LightningCLI needs jsonargparse
        expected["command_line"] = ("bf16-mixed", "")
        expected["command_line_with_fp32"] = ("32-true", "asks for 32-true")
        expected["command_line_with_a_plugin"] = ("32-true", "precision plugin")
    check(found, expected)
    assert found["subclass_without_precision"]["converted"]["compiled"]
