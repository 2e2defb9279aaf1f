"""Which statements get a block. Lines marked `# cast` must be inside one, and no others."""

import ast
from pathlib import Path

import pytest

from helpers import convert, write

HEAD = "import torch\nfrom torch import nn\nmodel = nn.Linear(1, 1)\n"
SHAPES = {
    "textbook": """
criterion = nn.MSELoss()
for x, y in data:
    x = x.float().view(-1, 1)
    out = model(x)  # cast
    loss = criterion(out, y)
    model.zero_grad()
    loss.backward()
""",
    "helper": """
def compute(net, batch):
    return net(batch).sum(), 0
def prepare(batch):
    return batch.float()
for batch in data:
    batch = prepare(batch)
    loss, _ = compute(model, batch)  # cast
    loss.backward()
""",
    "loss handed to another function": """
def update(loss):
    loss.backward()
for x in data:
    terms = {}
    terms["main"] = model(x).sum()  # cast
    update(sum(terms.values()))
""",
    "losses from a generator": """
def terms(x):
    hidden = model(x)  # cast
    yield hidden.sum()
for term in terms(x):
    term.backward()
""",
    "side effect": """
class Wrapper:
    def __init__(self):
        self.net = nn.Linear(1, 1)
    def run(self, x):
        self.out = self.net(x)  # cast
    def learn(self):
        self.out.sum().backward()
""",
    "called for its hooks": """
for x in data:
    model(x)  # cast
    captured[0].sum().backward()
""",
    "named method": """
class Agent(nn.Module):
    def act(self, x):
        return self.policy(x)
    def __init__(self):
        self.policy = nn.Linear(1, 1)
agent = Agent()
for x in data:
    action = agent.act(x)  # cast
    action.sum().backward()
""",
    "evaluation": """
model(x).sum().backward()  # cast
@torch.inference_mode()
def score(net, meter):
    out = net(x)  # cast
    meter.add(out)
score(model, None)
model.eval()
held_out = model(x)  # cast
model.train()
unrelated = model(x)
""",
    "inference only": """
def predict(x):
    return model(x).argmax()  # cast
print(predict(1))
""",
    "sampled after the step": """
for x in data:
    fake = model(x)  # cast
    fake.sum().backward()
    fake = model(fixed)
""",
    "no block across a yield or around a loop": """
@torch.no_grad()
def stream():
    yield model(x)
    for row in model(x):
        print(row)
""",
    "comments": """
for x in data:
    a = model(x)  # autohalf: ignore
    b = model(x)  # autohalf: ignore[fused-norm]  # cast
    if x:  # autohalf: ignore[cast-training]
        c = model(x)
    (a + b + c).backward()
""",
    "torch.amp is already there": """
with torch.autocast("cuda"):
    loss = model(x)
loss.backward()
""",
}


def lines_in_blocks(text):
    blocks = [n for n in ast.walk(ast.parse(text)) if isinstance(n, ast.With) and "autohalf" in ast.unparse(n.items[0])]
    return [text.splitlines()[statement.lineno - 1] for block in blocks for statement in block.body]


@pytest.mark.parametrize("shape", SHAPES)
def test_blocks(shape, project):
    write({"train.py": HEAD + SHAPES[shape]})
    convert()
    text = Path("train.py").read_text()
    assert sorted(lines_in_blocks(text)) == sorted(line for line in text.splitlines() if line.endswith("# cast"))


def test_a_backward_that_is_not_scaled_keeps_its_forward_out_of_fp16(project):
    script = HEAD + "loss = model(x)\noptimizer.backward(loss)\noptimizer.step()\n"
    write({"train.py": script})
    conversion = convert(dtype="fp16")
    assert not conversion.changes and any("needs loss scaling" in note.message for note in conversion.notes)
    convert(dtype="bf16")
    text = Path("train.py").read_text()
    assert len(lines_in_blocks(text)) == 1 and "optimizer.backward(loss)" in text


def test_imported_files_are_edited_only_where_the_script_reaches(project):
    library = HEAD + "def fit():\n    model(x).backward()\ndef other():\n    model(y).backward()\n"
    write(
        {
            "src/pkg/__init__.py": "from .engine import *",
            "src/pkg/engine.py": library,
            "train.py": "from pkg import fit as go\ngo()\n",
        }
    )
    convert()
    assert [line.strip() for line in lines_in_blocks(Path("src/pkg/engine.py").read_text())] == [
        "autohalf.backward(model(x))"
    ]
    assert "autohalf.configure" in Path("train.py").read_text()


def test_settings_come_before_an_import_that_trains(project):
    write({"job.py": HEAD + "model(x).backward()\n", "train.py": "import os\nimport job\n"})
    convert()
    text = Path("train.py").read_text()
    assert text.index("autohalf.configure") < text.index("import job")


def test_files_outside_the_folder_and_unreadable_ones_get_a_note(project):
    write(
        {
            "../elsewhere.py": HEAD,
            "old.py": "print 'x'\n",
            "train.py": f"import old, linked\n{HEAD}model(x).backward()\n",
        }
    )
    Path("linked.py").symlink_to("../elsewhere.py")
    conversion = convert()
    messages = " ".join(note.message for note in conversion.notes if not note.applied)
    assert [change.name for change in conversion.changes] == ["train.py"]
    assert "outside the current folder" in messages and "Python 2" in messages
