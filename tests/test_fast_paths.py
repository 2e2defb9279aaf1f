"""Every case again with the fast paths on, which may refuse a script but not change its figures."""

import shutil

import pytest
import torch

from autohalf.runtime.audit import schedule
from autohalf.runtime.executors.graph_validity import Observation, Validity
from helpers import ROOT, convert, figures, in_turn, original_figures, run, with_graphs, with_quick_compiler

FAST_CASES = sorted((ROOT / "tests" / "fast_cases").glob("*.py"))
PADDED_CASES = {  # each with the work that is skipped, or with the cause that rules it out
    "padding_skipped_until_it_gets_labels": "batches unpadded",
    "padding_absent_but_few_rows_labelled": "batches unpadded",
    "padding_and_a_wide_output_layer_in_chunks": "losses in chunks",
    "padding_read_by_a_softmax_over_positions": "reaches its `cross_entropy_loss`",
    "padding_read_by_unmasked_pooling": "reaches its `mean`",
    "padding_read_by_batch_statistics": "running statistics",
}
ALL_CASES = [*sorted((ROOT / "tests" / "cases").glob("*.py")), *(c for c in FAST_CASES if c.stem not in PADDED_CASES)]
STATE_CASES = [case for case in FAST_CASES if case.stem.startswith("graph_")]
LARGE = ("later_async_download", "large_logits_reused_for_z_loss")
SLOW_TO_COMPILE = ("activation_limit_tightened_each_step", "one_layer_called_for_each_of_many_frames")
FASTEST = {"level": "O3", "dtype": "bf16", "kernels": "autohalf", "graphs": True, "whole_step": True, "overlap": True}
FP16 = {"level": "O2", "dtype": "fp16", "kernels": "autohalf", "graphs": True}


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.stem)


def named(*stems):
    return [ROOT / "tests" / "fast_cases" / f"{stem}.py" for stem in stems]


def converted_run(case, recipe, *prepare):
    shutil.copy(case, "train.py")
    conversion = convert(**recipe)
    return conversion, run(prepare=prepare, counting=False)


def check(case, recipe, *prepare):

    conversion, outcome = converted_run(case, recipe, *prepare)
    found, report = figures(outcome), outcome.report
    for name, expected in original_figures(case).items():
        assert abs(found[name] - expected) <= 0.05 * abs(expected) + 1e-3, (name, outcome.stderr)
    assert "cuda_graphs" not in [finding["path"] for finding in report["audit"]], "the check of state missed it"
    return conversion, report


def ran_or_says_why_not(conversion, report, event, path, rule):
    declined = {note.rule for note in conversion.notes if not note.applied}
    is_refused = any(refusal["path"] == path for refusal in report["refusals"])
    return report["events"].get(event) or is_refused or declined & {rule, "cast-training", "cast-inference"}


@each(ALL_CASES)
def test_with_graphs(case, project):
    if case.stem in LARGE and not torch.cuda.is_available():
        pytest.skip("its sizes are for a GPU")
    outcome = check(case, FASTEST | {"channels_last": True}, with_graphs)
    assert ran_or_says_why_not(*outcome, "CUDA graph replays", "cuda_graphs", "cuda-graphs")


@each(
    named(
        "attention_mask_per_layer",
        "cold_contrastive_scores_in_the_model",
        "labels_corrected_during_the_epoch",
        "later_aliased_list",
        "losses_saved_after_interrupt",
        "ops_called_with_keywords",
        "prototype_distances_by_expansion",
    )
)
def test_with_no_flag(case, project):
    assert check(case, {"dtype": "bf16"})[1]["events"]["audits"]


@each(
    named(
        "alibi_added_by_baddbmm",
        "checkpointed_segments_with_batch_norm_resumed",
        "convolution_with_fixed_point_gradients",
        "folds_trained_in_threads",
        "pressure_and_flow_heads_in_physical_units",
        "taylor_importance_summed_by_activation_hooks",
        "gradient_clipped_by_identity_function",
        "layerwise_clipping_on_accumulator_nodes",
        "nan_gradients_replaced_by_zero",
        "rate_backs_off_on_nonfinite_norm",
        "sample_difficulty_from_retained_logit_gradients",
        "sensor_glitch_before_batch_norm",
    )
)
def test_in_fp16(case, project):
    assert ran_or_says_why_not(*check(case, FP16, with_graphs), "CUDA graph replays", "cuda_graphs", "cuda-graphs")


@pytest.mark.slow
@each(
    named(
        "activation_limit_tightened_each_step",
        "activations_written_into_the_callers_dict",
        "auxiliary_outputs_cut_off_with_their_moments",
        "class_centres_moved_before_backward",
        "invalid_counts_skipped_on_value_error",
        "membrane_potential_kept_between_time_steps",
        "policy_entropy_returned_only_for_logging",
        "actor_and_critic_backpropagated_in_turn",
        "attention_compiled_window",
        "finished_task_head_left_alone_by_adamw",
        "encoder_behind_an_unused_output_of_a_part",
        "mask_extended_in_place_between_rounds",
        "source_domain_recognised_by_identity",
        "features_recorded_by_a_tap_function",
    )
    + in_turn([case for case in ALL_CASES if case.stem not in (*LARGE, *SLOW_TO_COMPILE)], 2, lambda case: case.stem)
)
def test_compiled(case, project):
    outcome = check(case, FASTEST | {"compile": "whole"}, with_graphs, with_quick_compiler)
    assert ran_or_says_why_not(*outcome, "graphs compiled", "compile", "compile")


@each(named("feature_store_shared_by_blocks", "linear_patched_for_noise_aware_finetuning"))
def test_compiled_blocks_without_graphs(case, project):
    recipe = FASTEST | {"compile": "blocks", "whole_step": False, "graphs": False}
    assert check(case, recipe, with_quick_compiler)[1]["events"]["graphs compiled"]


@each(named("finished_task_head_left_alone_by_adamw"))
def test_compiled_by_inductor(case, project):
    assert check(case, FASTEST | {"graphs": False, "compile": "whole"})[1]["events"]["graphs compiled"]


def with_fused_backward_at_any_size(monkeypatch):
    if not torch.cuda.is_available():
        monkeypatch.setenv("TRITON_INTERPRET", "1")
        monkeypatch.setattr("autohalf.runtime.fused_backward.choice.SMALLEST_WITHOUT_GRAPHS", 0)
        monkeypatch.setattr("autohalf.runtime.fused_backward.marks.NARROWEST_NORM", 1)


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.11", reason="the kernels need torch 2.11")
@each([case for case in FAST_CASES if case.stem.startswith("fused_backward_")])
def test_with_fused_backward(case, project):
    recipe = FASTEST | {"compile": "whole", "graphs": torch.cuda.is_available()}
    report = check(case, recipe, with_fused_backward_at_any_size)[1]
    assert report["events"].get("fused backward kernels") and not report["audit"], report["notes"]
    assert "compile" not in [refusal["path"] for refusal in report["refusals"] if not refusal["quiet"]]


@pytest.mark.slow
@each(named(*PADDED_CASES))
def test_with_unpadding(case, project):
    report = check(case, FASTEST | {"unpad": True, "chunk_loss": True}, with_graphs)[1]
    found, expected = report["events"], PADDED_CASES[case.stem]
    assert found["CUDA graph replays"]
    if case.stem.startswith("padding_read_"):
        assert "batches unpadded" not in found and any(expected in each["cause"] for each in report["refusals"])
    else:
        assert min(found.get("batches unpadded", 0), found.get(expected, 0)) >= 15, report["notes"]


def effects_unseen(observation, before):
    """What a capture leaves behind holds no values, and has to go all the same."""
    before.restore([change for change in before.changes() if isinstance(change.place.target, list)])
    return []


def without_the_check_of_state(monkeypatch):
    """The cases are short, so the audits come more often."""
    monkeypatch.setattr(Validity, "first_change", lambda self, call: None)
    monkeypatch.setattr(Observation, "own_changes", effects_unseen)
    monkeypatch.setattr(schedule, "EARLY_CALLS", (1,))
    monkeypatch.setattr(schedule, "LONGEST_INTERVAL", 3)


@each(STATE_CASES)
def test_the_audit_alone_catches_a_stale_replay(case, project):
    report = converted_run(case, FASTEST, with_graphs, without_the_check_of_state)[1].report
    assert report["events"]["CUDA graph replays"]
    assert "cuda_graphs" in [finding["path"] for finding in report["audit"]]
