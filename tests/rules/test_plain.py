"""`--plain` either trains the same under stock PyTorch, or says why not."""

import shutil
from pathlib import Path

import pytest
import torch

from autohalf.common.errors import UnusableInput
from helpers import DTYPES, ROOT, convert, declined, figures, run, write
from test_same_training import CASES, original_figures


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.stem)
def test_a_trap_is_passed_or_declined(case, dtype, project):
    shutil.copy(case, "train.py")
    conversion, text = convert(plain=True, dtype=dtype), Path("train.py").read_text()
    assert "autohalf" not in text and not convert(plain=True, dtype=dtype).changes
    if "autocast(" not in text:
        assert "stays" in declined(conversion)
        return
    outcome = run()
    for name, expected in original_figures(case).items():
        assert abs(figures(outcome)[name] - expected) <= 0.05 * abs(expected) + 1e-3, name
    assert outcome.products[DTYPES[dtype]]


@pytest.mark.parametrize(
    ("sample", "flags"), [("bert_mrpc", "--epochs 1 --batch-size 256"), ("gpt2", "--steps 20 --batch-size 2")]
)
def test_a_sample_gets_every_plain_rewrite(sample, flags, project):
    for path in (ROOT / "samples").glob("*.py"):
        shutil.copy(path, ".")

    def losses():
        words = run(f"{sample}.py", "--small", *flags.split()).stdout.split()
        return [float(value) for name, value in zip(words, words[1:], strict=False) if name == "loss"]

    expected = losses()
    text = b"".join(change.after for change in convert(f"{sample}.py", plain=True, tf32=True).changes).decode()
    wanted = (
        "autocast(",
        "GradScaler(",
        "unscale_(",
        "fused=True",
        "scaled_dot_product_attention(",
        "matmul_precision",
    )
    assert [part for part in wanted if part not in text] == [] and "autohalf" not in text
    assert expected and losses() == pytest.approx(expected, rel=0.02)


ATTENTION = """
import math, torch, torch.nn.functional as F
class Head(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.drop, self.scale = torch.nn.Dropout(0.1), 8 ** -0.5
        self.register_buffer("causal", torch.tril(torch.ones(5, 5)))
    def forward(self, q, k, v, mask=None):
{}
def train(head):
    head(q, q, q).sum().backward()
"""
SPELLINGS = {
    "one line": ["return F.softmax(q @ k.transpose(-2, -1) * self.scale, dim=-1) @ v"],
    "optional mask": [
        "s = torch.matmul(q, k.transpose(-1, -2)) / math.sqrt(q.size(-1))",
        "if mask is not None:",
        "    s = s.masked_fill(mask == 0, float('-inf'))",
        "w = self.drop(s.softmax(-1))",
        "return torch.matmul(w, v).sum(1)",
    ],
    "causal fill": [
        "s = q @ k.mT",
        "s /= 3",
        "s.masked_fill_(self.causal == 0, -1e9)",
        "return s.softmax(dim=-1).matmul(v)",
    ],
    "additive": [
        "s = (q @ k.mT) * 0.5 + mask.float()",
        "w = F.dropout(torch.softmax(s, -1), training=self.training, p=0.2)",
        "return w @ v",
    ],
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_attention_gives_the_same_result(spelling, project):
    write({"train.py": ATTENTION.format("\n".join(f"        {line}" for line in SPELLINGS[spelling]))})
    inputs = *torch.randn(3, 2, 4, 5, 8), torch.rand(2, 1, 5, 5).round() + torch.eye(5)

    def result():
        exec(Path("train.py").read_text(), names := {})
        return names["Head"]().eval()(*inputs)

    expected = result()
    conversion = convert(plain=True, level="O0")
    assert "softmax" not in Path("train.py").read_text(), declined(conversion)
    torch.testing.assert_close(result(), expected)


def test_a_mask_that_names_the_scores_is_declined(project):
    lines = ["s = q @ k.mT", "s += mask.type_as(s) * s.new_tensor(-1e4)", "return s.softmax(-1) @ v"]
    write({"train.py": ATTENTION.format("\n".join(f"        {line}" for line in lines))})
    assert "named elsewhere" in declined(convert(plain=True, level="O0"))


def test_a_finite_fill_of_a_padding_mask_is_declined(project):
    write({"train.py": ATTENTION.format("        return (q @ k.mT).masked_fill(mask == 0, -1e9).softmax(-1) @ v")})
    assert "masked whole" in declined(convert(plain=True, level="O0"))


LOADING = """
import torch
class Pictures(torch.utils.data.Dataset):
    def __len__(self): return 8
    def __getitem__(self, index):
        {}
        return torch.ones(3) * index
def main():
    net = torch.nn.Linear(3, 1)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    for x in torch.utils.data.DataLoader(
        Pictures(), batch_size=2,  # small
    ):
        optimizer.zero_grad()
        loss = net(x).square().mean()
        loss.backward()
        optimizer.step()
        print(loss.item())
if __name__ == "__main__":
    main()
"""


@pytest.mark.parametrize(("inside", "gets_workers"), [("pass", True), ("self.last = index", False)])
def test_workers_and_compiling(inside, gets_workers, project):
    write({"train.py": LOADING.format(inside)})
    convert(level="O2", graphs=True, whole_step=True)
    conversion = convert(plain=True, level="O0", workers=1, compile="whole", graphs=True)
    text = Path("train.py").read_text()
    assert ("num_workers=1" in text) == gets_workers and "# small" in text and "autohalf" not in text
    assert '    net.compile(mode="reduce-overhead")\n    for x' in text and "graphs" not in declined(conversion)


TRANSFORMED = """
import torch
from torchvision import datasets, transforms
def double(x): return 2 * x
def pipeline(): return transforms.Compose([transforms.Lambda(lambda x: 2 * x)])
class Pictures(torch.utils.data.Dataset):
    def __init__(self, transform=None):
        self.transform, self.order = transform, sorted(range(8), key=lambda index: -index)
    def __getitem__(self, index):
        return self.transform(torch.ones(3)) * SIZE
SIZE = 1
if __name__ == "__main__":
    {}
    for x in torch.utils.data.DataLoader(data):
        torch.nn.Linear(3, 1)(x).sum().backward()
"""


@pytest.mark.parametrize(
    ("making", "reason"),
    [
        ("data = datasets.MNIST('.', transform=transforms.Lambda(double))", None),
        ("data = Pictures(double)", None),
        ("data = datasets.MNIST('.', transform=transforms.Lambda(lambda x: 2 * x))", "holds a lambda"),
        ("data = torch.utils.data.Subset(Pictures(pipeline()), [0])", "holds a lambda"),
        ("data = Pictures(); data.transform = lambda x: x", "holds a lambda"),
        ("steps = []; steps.insert(0, lambda x: x); data = Pictures(transforms.Compose(steps))", "holds a lambda"),
        ("def halve(x): return x / 2\n    data = Pictures(halve)", "holds halve"),
        ("SIZE = 2; data = Pictures(double)", "reads the global SIZE"),
    ],
)
def test_workers_are_added_only_if_they_could_be_spawned(making, reason, project):
    write({"train.py": TRANSFORMED.format(making)})
    conversion = convert(plain=True, level="O0", workers=1)
    assert ("num_workers" in Path("train.py").read_text()) == (reason is None), declined(conversion)
    assert (reason or "") in declined(conversion)


LIGHTNING = """
import lightning as L, torch, yaml
from lightning.pytorch.cli import LightningCLI
class Task(L.LightningModule):
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())
{}
"""


@pytest.mark.parametrize(
    ("launch", "is_fused"),
    [
        ("L.Trainer(max_epochs=1).fit(Task())", True),
        ("L.Trainer(**yaml.safe_load(open('trainer.yaml'))).fit(Task())", False),
        ("LightningCLI(Task)", False),
        ("import launcher; launcher.fit(Task()); Task()(1).backward()", False),
    ],
)
def test_no_fused_step_where_lightning_may_clip(launch, is_fused, project):
    write({"train.py": LIGHTNING.format(launch)})
    conversion = convert(plain=True, dtype="bf16")
    assert ("fused=True" in Path("train.py").read_text()) == is_fused
    assert is_fused or "does not clip" in declined(conversion)


@pytest.mark.parametrize(
    ("launch", "reason"),
    [
        ("L.Trainer(plugins=[L.pytorch.plugins.Precision()])", "plugins may set the precision"),
        ("class Trainer(L.Trainer):\n    def __init__(self): super().__init__()\nTrainer()", "constructor of its own"),
        ("torch.optim.SGD([], fused=True); L.Trainer(gradient_clip_val=1)", "the script's fused optimizer"),
    ],
)
def test_no_precision_where_lightning_would_raise(launch, reason, project):
    write({"train.py": LIGHTNING.format(launch)})
    assert reason in declined(convert(plain=True, dtype="bf16")) and "mixed" not in Path("train.py").read_text()


@pytest.mark.parametrize(("body", "in_place"), [("pass", False), ("print(dict(model.named_parameters()))", True)])
def test_the_trainer_compiles_in_place_where_the_script_would_see_other_names(body, in_place, project):
    script = f"""
    from transformers import Trainer, TrainingArguments
    class Own(Trainer):
        def training_step(self, model, batch): {body}
    trainer = Own(None, TrainingArguments("out"))
    trainer.train()
    """
    write({"train.py": script})
    convert(plain=True, dtype="bf16", compile="whole")
    text = Path("train.py").read_text()
    assert ("trainer.model.compile()" in text) == in_place != ("torch_compile=True" in text)


PRINTING = """
import torch
net = torch.nn.Linear(3, 1)
optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
for (x,) in torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.ones(2, 3))):
    loss = net(x).square().mean()
    loss.backward()
    print(f"{}")
with torch.no_grad():
    print(f"{}")
"""


@pytest.mark.parametrize(
    ("in_loop", "after"),
    [("{x.cuda()=}", "{net(x)=}"), ("{ (x.cuda()).shape = !s}", "a {net(x).sum().item() = :.2f}")],
)
def test_code_that_an_f_string_prints_is_not_edited(in_loop, after, project):
    write({"train.py": PRINTING.format(in_loop, after)})
    conversion, text = convert(plain=True, dtype="bf16"), Path("train.py").read_text()
    assert in_loop in text and after in text and text.count("autocast(") == 1
    assert declined(conversion).count("an f-string prints") == 2


def test_other_f_strings_are_edited(project):
    write({"train.py": PRINTING.format("", "result={net(x)}")})
    convert(plain=True, dtype="bf16")
    assert Path("train.py").read_text().count("autocast(") == 2


def test_gradients_that_outlive_a_step_get_no_scaler(project):
    write({"train.py": LOADING.format("pass").replace("optimizer.zero_grad()", "pass")})
    assert "does not zero its gradients" in declined(convert(plain=True, dtype="fp16"))


def test_a_list_that_cannot_be_honoured_is_refused(project):
    write({"train.py": LOADING.format("pass")})
    with pytest.raises(UnusableInput, match="cannot be used with --plain"):
        convert(plain=True, black_list=("linear",))


def test_tune_keeps_to_stock_torch(tune):
    write({"train.py": LOADING.format("pass").replace("return 8", "return 200").replace("* index", "* index / 99")})
    done = tune("--plain", "--trials", "3", "--dtype", "fp16", "--run-steps", "1")
    assert any(trial["summary"].startswith("O1 fp16") for trial in done.trials)
    assert all(trial["status"] in ("ok", "pruned") for trial in done.trials), done.stderr
    assert {trial["recipe"]["level"] for trial in done.trials[1:]} == {"O0", "O1"} and "autohalf" not in done.diff
