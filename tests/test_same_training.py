"""Each script in cases/ holds a trap for mixed precision. Converted, it must give the original's figures."""

import shutil

import pytest

from helpers import DTYPES, ROOT, convert, figures, original_figures, run

CASES = sorted((ROOT / "tests" / "cases").glob("*.py"))


# O3 in bf16 has all of O2's casts, and test_fast_paths.py runs every case with it too.
IN_TURN = [pytest.param(*recipe, marks=pytest.mark.slow) for recipe in [("O1", "fp16"), ("O3", "bf16")]]


@pytest.mark.parametrize(("level", "dtype"), [("O1", "bf16"), ("O2", "fp16"), *IN_TURN])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.stem)
def test_converted_script_trains_the_same(case, level, dtype, project):
    shutil.copy(case, "train.py")
    convert(level=level, dtype=dtype)
    outcome = run()
    found = figures(outcome)
    for name, expected in original_figures(case).items():
        assert abs(found[name] - expected) <= 0.05 * abs(expected) + 1e-3, name
    assert outcome.products.get(DTYPES[dtype], 0) >= max(1, sum(outcome.products.values()) / 4)


@pytest.mark.parametrize("case", CASES[::4], ids=lambda case: case.stem)
def test_switched_off_it_computes_as_the_original(case, project):
    shutil.copy(case, "train.py")
    convert(level="O2", dtype="fp16")
    outcome = run(AUTOHALF="off")
    assert figures(outcome) == pytest.approx(original_figures(case), rel=1e-4, abs=1e-6)
    assert DTYPES["fp16"] not in outcome.products
