"""Every case again with the fast paths on, which may refuse a script but not change its figures."""

import shutil

import pytest

from helpers import ROOT, convert, figures, original_figures, run, with_graphs, with_quick_compiler

FAST_CASES = sorted((ROOT / "tests" / "fast_cases").glob("*.py"))
ALL_CASES = [*sorted((ROOT / "tests" / "cases").glob("*.py")), *FAST_CASES]
FASTEST = {"level": "O3", "dtype": "bf16", "kernels": "autohalf", "graphs": True, "whole_step": True, "overlap": True}


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.stem)


def named(*stems):
    return [ROOT / "tests" / "fast_cases" / f"{stem}.py" for stem in stems]


def converted_run(case, recipe, *prepare):
    shutil.copy(case, "train.py")
    convert(**recipe)
    return run(prepare=prepare)


def check(case, recipe, *prepare):
    outcome = converted_run(case, recipe, *prepare)
    found = figures(outcome)
    for name, expected in original_figures(case).items():
        assert abs(found[name] - expected) <= 0.05 * abs(expected) + 1e-3, (name, outcome.stderr)
    return outcome.report


def refusals(report, path):
    return [refusal for refusal in report["refusals"] if refusal["path"] == path]


@each(FAST_CASES)
def test_with_no_flag(case, project):
    check(case, {"dtype": "bf16"})


@each(ALL_CASES)
def test_with_graphs(case, project):
    report = check(case, FASTEST | {"channels_last": True}, with_graphs)
    print(case.stem, report["events"].get("CUDA graph replays"), report["notes"], file=open("/tmp/graphs.log", "a"))
