"""Under each framework, the fast paths run, and the user's values, subclasses, logs and checkpoints are kept.

Importing these packages is slow, so each script in `scripts/` holds many cases, and runs each as converted and with
autohalf off. Those that save are also resumed in both directions.
"""

import importlib.util
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest

from helpers import convert, figures, run, with_graphs, with_quick_compiler

SCRIPTS = Path(__file__).parent / "scripts"
GRAPHS, COMPILED, O3 = "CUDA graph replays", "graphs compiled", "weights stored in 16 bits"
ADAM, AUDITS = "Adam steps in autohalf's kernel", "audits"
PADDED, RECOMPUTED = "batches padded", "checkpointed segments"
FASTEST = (GRAPHS, O3, ADAM, AUDITS)
REPLACED, KEPT = "replaces the precision that was given", "the precision stays as it is"


class Expected(NamedTuple):
    is_cast: bool = True  # by autohalf
    note: str = ""
    events: tuple[str, ...] = ()


def skip_without(package):
    if importlib.util.find_spec(package) is None:  # importing it here too would double the time
        pytest.skip(f"needs {package}")


def outcomes(script):
    shutil.copytree(SCRIPTS, ".", dirs_exist_ok=True)
    convert(script, dtype="bf16")
    return figures(run(script, prepare=[with_graphs, with_quick_compiler]))


def check(found, expected):
    assert found.keys() == expected.keys()
    for name, sides in found.items():
        for side, outcome in sides.items():
            assert "error" not in outcome, f"{name}, {side}: {outcome['error']}"
            assert outcome["kept"] == sides["original"]["kept"], (name, side)
            for figure in outcome.keys() & {"loss", "logged"}:
                assert outcome[figure] == pytest.approx(sides["original"][figure], rel=0.03, abs=0), (name, side)
        converted, (is_cast, note, events) = sides["converted"], expected[name]
        assert bool(converted["ops_in_16_bits"]) == is_cast, name
        assert note in converted["notes"] and (REPLACED in note or REPLACED not in converted["notes"]), name
        assert set(events) <= converted["events"].keys(), (name, converted["refusals"])
        assert not converted["audit"] and not sides["original"]["events"], name


@pytest.mark.slow
def test_the_trainer_trl_and_accelerate(project):
    skip_without("trl")
    found = outcomes("hugging_face.py")
    usual = (
        "arguments_with_own_init arguments_that_scale_the_rate subclass_that_builds_its_arguments "
        "subclass_that_calls_its_base_by_name subclass_that_hides_its_arguments trainer_with_a_black_list "
        "accelerator_subclass accelerator_after_another accelerate_with_a_model_that_is_never_called"
    )
    expected = dict.fromkeys(usual.split(), Expected()) | {
        "trainer": Expected(events=FASTEST),
        "trainer_whose_step_is_saved_and_patched_twice": Expected(events=FASTEST),
        "trainer_in_our_fp16": Expected(),
        "trainer_with_fp16_taken_over": Expected(True, f"O3 in bf16 {REPLACED} (fp16)", FASTEST),
        "trainer_with_fp16_kept": Expected(False, KEPT, (GRAPHS,)),
        "trainer_launched_in_fp32": Expected(True, f"{REPLACED} (no)"),
        "sft": Expected(True, f"{REPLACED} (bf16)", FASTEST),
        "dpo": Expected(True, f"{REPLACED} (bf16)", FASTEST),
        "lora_on_bf16_weights_with_checkpointing": Expected(False, events=(GRAPHS, COMPILED, PADDED, RECOMPUTED)),
        "lora_with_checkpointing_switched_off": Expected(events=(GRAPHS, PADDED, "segments run without checkpointing")),
        "a_step_that_is_given_a_batch_encoding": Expected(events=(GRAPHS,)),
        "accelerate": Expected(events=(*FASTEST, COMPILED)),
        "accelerate_in_our_fp16": Expected(events=(GRAPHS,)),
        "accelerate_with_fp16_taken_over": Expected(True, f"O2 in fp16 {REPLACED}", (GRAPHS,)),
        "accelerate_with_bf16_kept": Expected(False, KEPT, (GRAPHS,)),
        "names_seen_in_a_training_step": Expected(events=(COMPILED,)),
        "iterable_evaluation_set": Expected(True, "iterable dataset"),
        "sft_from_a_name": Expected(True, f"{REPLACED} (no)"),
        "dpo_by_position": Expected(True, f"{REPLACED} (no)"),
        "grpo": Expected(True, f"{REPLACED} (no)"),
        "padding_collator": Expected(False),
        "collator_with_state": Expected(False, "state changes"),
        "accelerator_by_position": Expected(True, f"{REPLACED} (no)"),
        "sharded_by_the_launch": Expected(False, "the framework's own bf16"),
    }
    check(found, expected)
    converted = {name: sides["converted"] for name, sides in found.items()}
    workers = [converted[n]["workers"] for n in ("accelerator_by_position", "padding_collator", "collator_with_state")]
    assert workers == [1, 1, 0]
    assert converted["trainer_with_a_black_list"]["ops_in_16_bits"] == {"linear": 4}  # the head, once a step
    assert converted["sharded_by_the_launch"]["precision"] == "bf16"


def test_lightning_and_fabric(project):
    skip_without("lightning")
    pytest.importorskip("hydra")
    found = outcomes("lightning_objects.py")
    usual = (
        "subclass_without_precision subclass_that_uses_its_class own_fused_optimizer_with_clipping made_by_hydra "
        "subclass_that_calls_its_base_by_name fabric_subclass"
    )
    in_fp32 = "precision_plugin plugin_in_a_strategy plugin_made_by_hydra fabric_plugin"
    graphed = "trainer_in_our_fp16 trainer_with_manual_optimization trainer_with_ddp fabric_in_our_fp16"
    expected = {
        **dict.fromkeys(usual.split(), Expected()),
        **dict.fromkeys(in_fp32.split(), Expected(False, "asks for 32-true")),
        **dict.fromkeys(graphed.split(), Expected(events=(GRAPHS,))),
        "trainer": Expected(events=(*FASTEST, COMPILED)),
        "trainer_skips_steps_after_an_overflow": Expected(events=("skipped steps",)),
        "trainer_with_fp16_taken_over": Expected(True, f"O3 in bf16 {REPLACED} (16-mixed)", FASTEST),
        "trainer_with_bf16_kept": Expected(False, KEPT, (GRAPHS,)),
        "module_that_is_the_network": Expected(events=FASTEST),
        "module_that_reads_the_trainer": Expected(True, "keeps changing"),
        "fabric": Expected(events=(*FASTEST, COMPILED)),
        "fabric_with_bf16_taken_over": Expected(True, f"{REPLACED} (bf16-mixed)", FASTEST),
        "subclass_with_its_own_precision": Expected(False, "asks for 64-true"),
        "subclass_made_by_hydra": Expected(False, "asks for 64-true"),
    }
    if "command_line" in found:  # LightningCLI needs jsonargparse
        expected["command_line"] = Expected(events=(COMPILED,))
        expected["command_line_with_fp32"] = expected["command_line_with_a_plugin"] = Expected(False, "32-true")
    check(found, expected)
