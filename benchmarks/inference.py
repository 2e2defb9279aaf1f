"""GPT-2's inference speed and checkpoint size, before and after: `inference.py RESULT [--small]`."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from side_by_side import autohalf as command
from workloads import copy_scripts

import autohalf


def main() -> None:
    result, extra, figures = Path(sys.argv[1]), sys.argv[2:], {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = copy_scripts(Path(scratch))
        sys.path.insert(0, scratch)
        from gpt2_model import GPT2

        model = GPT2(1001, 64, 2, 64, 1) if extra else GPT2()
        for name, state in (("before", model.state_dict()), ("after", autohalf.inference_state_dict(model))):
            torch.save(state, checkpoint := folder / f"{name}.pt")
            if name == "after":
                command(folder, "convert", "gpt2_scoring.py", "--level", "O2")
            printed = subprocess.check_output([sys.executable, "gpt2_scoring.py", checkpoint, *extra], cwd=folder)
            figures[name] = json.loads(printed) | {"checkpoint_bytes": checkpoint.stat().st_size}
    result.write_text(json.dumps(figures, indent=1) + "\n")
    print(figures)


if __name__ == "__main__":
    main()
