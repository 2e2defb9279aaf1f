"""Runs many scripts in one set of processes, which costs less than starting ranks for each."""

import json
import shutil
import zlib
from pathlib import Path

import torch

from helpers import convert, run, run_ranks, with_graphs, with_quick_compiler

SCRIPTS = Path(__file__).parent / "runtime" / "distributed" / "scripts"
DRIVER = """
import json, os, runpy, sys, traceback, torch, autohalf
out, found, top = sys.stdout, {}, os.getcwd()
def flat(values):
    return [number for value in values for number in torch.as_tensor(value).detach().flatten().tolist()]
for name in sys.argv[1:]:
    os.chdir(os.path.join(top, name))
    figures = {key: flat(values) for key, values in runpy.run_path("train.py", run_name="__main__")["RESULT"].items()}
    found[name] = {"figures": figures, **autohalf.report()}
    os.environ.pop("AUTOHALF_RANK_JOINED", None)
    autohalf.reset()
print(json.dumps(found), file=out)
"""


def prepare(folder, name, script, *edits, **settings):
    """`edits` are pairs of old and new text. Without settings, the script stays as it is."""
    text = (SCRIPTS / f"{script}.py").read_text()
    for old, new in edits:
        assert old in text
        text = text.replace(old, new)
    shutil.rmtree(folder / name, ignore_errors=True)
    (folder / name).mkdir()
    (folder / name / "train.py").write_text(text)
    return convert(str(folder / name / "train.py"), **settings) if settings else None


def run_all(folder, names, count, **options):
    """For each rank, what each script has found. A count of 0 stands for plain python."""
    if not (driver := folder / "driver.py").exists():
        driver.write_text(DRIVER)
    options |= {"counting": False}
    runs = run_ranks(driver, *names, count=count, **options) if count else [run(driver, *names, **options)]
    return [json.loads(each.stdout.splitlines()[-1]) for each in runs]


def assert_same_figures(found, expected, within):
    assert found["figures"].keys() == expected["figures"].keys()
    for key, values in expected["figures"].items():
        wanted = torch.tensor(values)
        error = (torch.tensor(found["figures"][key]) - wanted).norm()
        assert error <= within * wanted.norm(), f"{key} are off by {error / wanted.norm():.1e}\n{told(found)}"


def told(found):
    """All but the many figures, for the message of a test that fails."""
    firsts = {key: values[:20] for key, values in found["figures"].items()}
    return json.dumps(found | {"figures": firsts})


def with_emulated_gpu(monkeypatch):
    with_graphs(monkeypatch)
    with_quick_compiler(monkeypatch)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (8, 0))  # a broadcast asks


def with_small_buckets(monkeypatch):
    """Some of the tests' small weights then fill one."""
    monkeypatch.setattr("autohalf.runtime.distributed.replayed.BUCKET_ELEMENTS", 512)


def outcomes(folder, cases, count=2, **options):
    """Each case's original in one process, and then its ranks."""
    originals = {name: f"{script} {zlib.crc32(repr(edits).encode())}" for name, (script, _, *edits) in cases.items()}
    for name, (script, _, *edits) in cases.items():
        prepare(folder, originals[name], script, *edits)
    cards = options.get("CUDA_VISIBLE_DEVICES", "")
    (expected,) = run_all(folder, set(originals.values()), 0, CUDA_VISIBLE_DEVICES=cards)
    for name, (script, settings, *edits) in cases.items():
        prepare(folder, name, script, *edits, **{"ddp": True} | settings)
    ranks = run_all(folder, cases, count, **options)
    return {name: (expected[originals[name]], *(rank[name] for rank in ranks)) for name in cases}


def start_side_by_side(folder, cases, pool, **options):
    """As `outcomes`, with ranks of its own for each case, so that one fails alone. Each case has its own options.

    The result waits for a case's outcome.
    """
    for name, ((script, settings, *edits), _) in cases.items():
        prepare(folder, f"{name} before", script, *edits)
        prepare(folder, name, script, *edits, **{"ddp": True} | settings)
    (folder / "driver.py").write_text(DRIVER)
    originals = pool.submit(run_all, folder, [f"{name} before" for name in cases], 0, **options)
    ranks = {name: pool.submit(run_all, folder, [name], **options | own) for name, (_, own) in cases.items()}
    return lambda name: (originals.result()[0][f"{name} before"], *(rank[name] for rank in ranks[name].result()))


def assert_trains_the_same(outcome, settings):
    expected, first, *others = outcome
    are_equal = all(other["figures"] == first["figures"] for other in others)
    assert are_equal, "\n".join(["the ranks differ", *map(told, outcome)])
    assert_same_figures(first, expected, {None: 1e-5, "fp16": 3e-3, "bf16": 2e-2}[settings.get("dtype")])
