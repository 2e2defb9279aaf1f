import subprocess
import tempfile
from pathlib import Path

from hypothesis import assume, given, settings
from hypothesis import strategies as st

from autohalf.convert.output.diffs import Change, unified_diff

LINES = st.lists(
    st.sampled_from([b"\n", b"same\n", b"same\r\n", b"\xe9\n", *(b"%d\n" % n for n in range(25))]),
    min_size=1,
    max_size=40,
)
FILES = st.builds(lambda lines, tail: b"".join(lines) + tail, LINES, st.sampled_from([b"", b"no newline"]))


@settings(max_examples=100)
@given(FILES, FILES, st.sampled_from(["a.py", "two words.py", 'quote"tab\t.py', "é.py"]))
def test_git_applies_any_diff(before, after, name):
    assume(before != after)
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, name)).write_bytes(before)
        diff = unified_diff([Change(path, name, before, after, "latin-1")])
        subprocess.run(["git", "apply", "--whitespace=nowarn", "-"], input=diff, cwd=folder, check=True)
        assert path.read_bytes() == after
