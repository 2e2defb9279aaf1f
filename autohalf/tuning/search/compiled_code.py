"""Hands what torch.compile made for the winner to the user's own run."""

import subprocess
import sys
import tempfile
from pathlib import Path

from ..sandbox.preloaded import Launcher
from . import runner

_LOAD = "import sys, torch; sys.exit(not torch.compiler.load_cache_artifacts(open(sys.argv[1], 'rb').read()))"


def hand_over(saved: Path, trials: runner.TrialRunner) -> bool:
    """Fills torch's own cache, as the first real run would. False if there was nothing, or torch did not take it."""
    if not saved.exists():
        return False
    if trials.is_warm:
        return Launcher.of(runner.trial_environment()).load_compiled_code(saved).wait() == 0
    python = trials.request.launch.python if trials.request.launch else sys.executable
    with tempfile.TemporaryDirectory() as empty:  # the project may hold a file that shadows a library
        done = subprocess.run([python, "-c", _LOAD, saved], cwd=empty, stdin=subprocess.DEVNULL, capture_output=True)
    return done.returncode == 0
