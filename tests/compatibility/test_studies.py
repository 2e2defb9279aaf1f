"""Studies that earlier versions wrote open and resume."""

import gzip
import html
import json
import shutil
from pathlib import Path

import optuna
import pytest

from autohalf import cli
from autohalf.tuning.search import study
from compatibility.stored import RELEASED

STUDIES = RELEASED / "studies"
IDENTITY = json.loads((STUDIES / "format_2" / "identity.json").read_text())["identity"]
OF_THE_INSTALLATION = ("processor", "torch", "python", "autohalf")


def install(name):
    return shutil.copytree(STUDIES / name, Path(".autohalf/studies", name))


@pytest.mark.parametrize("name", ["format_1", "format_2"])
def test_a_report_shows_the_whole_study(name, project, capfd):
    record = json.loads(((folder := install(name)) / "study.json").read_text())
    assert cli.main(["report"]) == 0
    out, err = capfd.readouterr()
    page = html.unescape((folder / "report.html").read_text())
    assert out == (folder / "best.diff").read_text() and "+import autohalf" in out and "+import autohalf" in page
    assert err.count("ok, best") == 1 and len(record["trials"]) == 3
    for trial in record["trials"]:
        cells = (trial["recipe"] or {"level": "original"})["level"], f"{trial['step_ms']:.2f}", trial["status"]
        assert any(all(cell in row for cell in cells) for row in err.splitlines())
        assert any(all(cell in row for cell in cells) for row in page.split("<tr"))


@pytest.fixture
def resume(tune, monkeypatch):
    """Asks for one more trial. A study goes on only where it began, so this installation passes for that one."""
    found, old = study.identity_of, {part: IDENTITY[part] for part in OF_THE_INSTALLATION}
    monkeypatch.setattr(study, "identity_of", lambda *given: found(*given) | old)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    shutil.copy(STUDIES / "train.py", "train.py")

    def run(*options):
        done = tune("--trials", "3", "--dtype", "bf16", "--select", ",".join(IDENTITY["rules"]), *options)
        assert [f"trial {number} of 3" in done.stderr for number in (1, 2, 3)] == [False, False, True]
        assert len({trial["summary"] for trial in done.trials}) == 4
        return [trial["timings_ms"][0] for trial in done.trials[1:3]]

    return run


def test_a_folder_resumes(resume):
    folder = install("format_2")
    stored = [json.loads((folder / number / "trial.json").read_text()) for number in "12"]
    assert resume() == [trial["timings_ms"][0] for trial in stored]
    assert list(folder.parent.iterdir()) == [folder]


def test_a_database_resumes(resume):
    Path("shared.db").write_bytes(gzip.decompress((STUDIES / "format_2.db.gz").read_bytes()))
    stored = optuna.load_study(study_name=None, storage=(url := "sqlite:///shared.db")).trials
    assert resume("--storage", url) == [trial.user_attrs["result"]["timings_ms"][0] for trial in stored]
    assert len(optuna.load_study(study_name=None, storage=url).trials) == 3
    assert cli.main(["report"]) == 0
