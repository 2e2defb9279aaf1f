import html.parser
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from autohalf import cli
from helpers import write
from tuning.model import SCRIPT, like_original, modelled

HOSTILE = "</pre><script>document.title='ran'</script>\x1b[2J"


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def count(self, name):
        return sum(tag == name for tag, _ in self.tags)


@pytest.fixture
def finished(study):
    def outcome(candidate, name):
        if candidate.recipe.dtype == "fp16":
            return like_original(losses=[[float("nan")]] * 20, runtime={"notes": [HOSTILE]})
        return modelled(candidate, name)

    write({"train.py": f"{SCRIPT}print({HOSTILE!r})\n"})
    return study(outcome, "--trials", "12", "--", HOSTILE)


def test_a_report_shows_what_tune_showed(finished, capfd):
    assert cli.main(["report", "-o", "page.html"]) == 0
    out, err = capfd.readouterr()
    assert out == finished.diff and "Best: " in err and "its loss is not finite" in err and "\x1b" not in err
    page = Page(Path("page.html").read_text())
    assert (page.count("tr"), page.count("svg"), page.count("script")) == (14 + len(finished.fast_paths), 2, 0)
    assert page.count("circle") == 13 and page.count("polyline") >= 10
    assert not any({"src", "href"} & attributes.keys() for _, attributes in page.tags)
    assert "+import autohalf" in page.text and "</pre><script>" in page.text


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_page_in_a_browser(finished, tmp_path):
    cli.main(["report", "-o", "page.html"])
    quiet = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update disable-sync dump-dom"
    flags = [*quiet.split(), f"user-data-dir={tmp_path}/browser", *["no-sandbox"] * (os.geteuid() == 0)]
    shown = subprocess.check_output(
        ["chromium", *(f"--{flag}" for flag in flags), Path("page.html").resolve().as_uri()], text=True
    )
    assert "<title>train.py: 8.33x as fast</title>" in shown and Page(shown).count("svg") == 2


def test_a_study_in_the_first_format_opens(project, capfd):
    original = {"recipe": None, "args": [], "status": "ok", "reason": "", "step_ms": 9.0, "timings_ms": [9.0]}
    original |= {"samples_per_second": 4.0, "peak_memory": 10**9, "runtime_notes": []}
    trials = [original, original | {"recipe": {"level": "O2"}, "args": ["--accum", "1"], "step_ms": 3.0}]
    record = {"format": 1, "script": "t.py", "args": [], "device": "cpu", "torch": "2.11", "trials": trials, "best": 1}
    write({".autohalf/studies/old/study.json": json.dumps(record), ".autohalf/studies/old/best.diff": "+new\n"})
    assert cli.main(["report", "old"]) == 0
    assert "O2 auto --accum 1" in capfd.readouterr().err
    assert "3.00x as fast" in Path(".autohalf/studies/old/report.html").read_text()


@pytest.mark.parametrize(
    ("text", "arguments", "status", "message"),
    [
        ('{"format": 2, "tri', [], 1, "no finished study"),
        ('{"format": 99, "trials": [1]}', [], 1, "needs a newer autohalf"),
        ("", ["other"], 2, "there is no study other"),
    ],
)
def test_an_unusable_study_is_named(text, arguments, status, message, project, capfd):
    write({".autohalf/studies/one/study.json": text})
    assert cli.main(["report", *arguments]) == status and message in capfd.readouterr().err
