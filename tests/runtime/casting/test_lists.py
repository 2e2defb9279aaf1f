import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import autohalf
from helpers import ProductCounter


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(8, 8)

    def forward(self, x):
        return self.proj(x)


class Net(nn.Module):
    """Returns how many bytes its activations have, which survives compilation."""

    def __init__(self, reentrant=None):
        super().__init__()
        self.reentrant = reentrant
        self.stem = nn.Linear(8, 8)
        self.blocks = nn.ModuleList([Gate(), Gate()])
        self.norm = nn.LayerNorm(8)

    def body(self, x):
        h = self.stem(x)
        found = {"stem": h, "tanh": h.tanh(), "sigmoid": h.sigmoid(), "matmul": h @ h.T, "norm": self.norm(h)}
        found |= {"first": self.blocks[0](h), "second": self.blocks[1](h)}
        return sum(value.float().square().mean() for value in found.values()), *(
            torch.tensor(value.element_size()) for value in found.values()
        )

    def forward(self, x):
        loss, *sizes = (
            self.body(x) if self.reentrant is None else checkpoint(self.body, x, use_reentrant=self.reentrant)
        )
        return loss, sizes


def wide_parts(sizes):
    names = ("stem", "tanh", "sigmoid", "matmul", "norm", "first", "second")
    return {name for name, size in zip(names, sizes, strict=True) if size == 4}


LISTS = [
    ({}, {"sigmoid", "norm"}),
    ({"black_list": ["tanh", "torch.matmul"]}, {"sigmoid", "norm", "tanh", "matmul"}),
    ({"black_list": ["Gate"]}, {"sigmoid", "norm", "first", "second"}),
    ({"black_list": ["blocks.1"]}, {"sigmoid", "norm", "second"}),
    ({"black_list": ["blocks.*.proj"]}, {"sigmoid", "norm", "first", "second"}),
    ({"white_list": ["sigmoid", "nn.LayerNorm"]}, set()),
    ({"black_list": ["blocks"], "white_list": ["0.proj"]}, {"sigmoid", "norm", "second"}),
    ({"level": "O2", "black_list": ["module:norm"]}, {"sigmoid", "norm"}),
    ({"level": "O2"}, {"sigmoid"}),
]


@pytest.mark.parametrize("how", ["eager", "compiled model", "compiled in place", "compiled step"])
@pytest.mark.parametrize(("lists", "expected"), LISTS, ids=lambda value: str(sorted(value)))
def test_lists_hold(lists, expected, how, device):
    torch.compiler.reset()
    autohalf.configure(dtype="bf16", **lists)
    model = Net().to(device)
    options = {"backend": "aot_eager", "fullgraph": True}
    if how == "compiled in place":
        model.compile(**options)
    call = torch.compile(model, **options) if how == "compiled model" else model

    def step(x):
        with autohalf.autocast():
            return call(x)

    loss, sizes = (torch.compile(step, **options) if how == "compiled step" else step)(torch.randn(4, 8, device=device))
    autohalf.backward(loss)
    assert wide_parts(sizes) == expected


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("lists", [lists for lists, _ in LISTS], ids=str)
def test_checkpointing_recomputes_as_it_first_computed(lists, reentrant, device):
    autohalf.configure(dtype="bf16", **lists)
    found = []
    for way in (None, reentrant):
        torch.manual_seed(0)
        model = Net(way).to(device)
        with autohalf.autocast():
            loss, _ = model(torch.randn(4, 8).to(device).requires_grad_())
        autohalf.backward(loss)
        found.append([weight.grad for weight in model.parameters()])
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_a_path_holds_for_a_part_that_is_called_directly(device):
    autohalf.configure(dtype="bf16", black_list=["blocks.1"])
    model = Net().to(device)
    for block, dtype in zip(model.blocks, (torch.bfloat16, torch.float32), strict=True):
        with ProductCounter() as products, autohalf.autocast():
            block(torch.randn(4, 8, device=device))
        assert set(products.counts) == {dtype}


def test_linear_is_black_listed_inside_multihead_attention(device):
    autohalf.configure(dtype="bf16", black_list=["linear"])
    x = torch.randn(3, 2, 8, device=device)
    with ProductCounter() as products, autohalf.autocast():
        nn.MultiheadAttention(8, 2).to(device)(x, x, x)
    assert set(products.counts) == {torch.float32}


def test_an_unknown_name_gets_the_nearest_matches(device):
    autohalf.configure(dtype="bf16", black_list=["Gait"])
    model = Net().to(device)
    for _ in range(20):
        with autohalf.autocast():
            model(torch.randn(4, 8, device=device))
    assert "'Gait' on the black list matches no op and no module; nearest:" in (note := autohalf.report()["notes"][0])
    assert "Gate" in note


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, upstream):
        return 2 * upstream


class WrittenNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(8))

    @autohalf.rms_norm(weight="gain", eps=1e-5)
    def forward(self, x):
        return self.gain * x * (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt()


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.gate, self.norm = nn.Embedding(9, 8), Gate(), WrittenNorm()
        self.block = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
        self.conv = nn.Sequential(nn.Conv1d(5, 4, 3), nn.BatchNorm1d(4), nn.ReLU(inplace=True))

    def forward(self, tokens):
        h = self.block(self.norm(self.embed(tokens)))
        h = Doubled.apply(h + checkpoint(self.gate, h, use_reentrant=False))
        scores = (h @ h.mT / 8).masked_fill(tokens[:, None] == 0, -1e9)
        out = torch.zeros_like(h)
        out[:, 1:] = (scores.softmax(-1) @ h)[:, 1:]
        return {"loss": self.conv(out / (out.abs().amax() + 1e-8)).pow(2).mean()}


@pytest.mark.parametrize("whole_step", [False, True])
@pytest.mark.parametrize(("level", "dtype"), [("O1", "bf16"), ("O2", "fp16")])
def test_compiled_in_one_graph_it_computes_what_eager_does(level, dtype, whole_step, device):
    torch.compiler.reset()
    autohalf.configure(level=level, dtype=dtype, black_list=["Gate"], kernels="torch")
    model, tokens = Everything().to(device), torch.randint(9, (3, 5)).to(device)

    def step(call):
        with autohalf.autocast():
            return call(tokens)["loss"]

    options = {"backend": "aot_eager", "fullgraph": True}
    compiled = torch.compile(step, **options)(model) if whole_step else step(torch.compile(model, **options))
    found = [
        torch.cat([g.flatten() for g in torch.autograd.grad(loss, model.parameters())])
        for loss in (compiled, step(model))
    ]
    assert (found[0] - found[1]).norm() < 0.02 * found[1].norm()


@pytest.mark.parametrize("level", ["O1", "O2", "O3"])
def test_a_model_that_the_script_compiles_is_compiled_once(level, device):
    class Attending(Everything):
        def forward(self, tokens):
            h = self.norm(self.embed(tokens))
            return super().forward(tokens)["loss"] + ((autohalf.queries(h) @ h.mT).softmax(-1) @ h).mean()

    torch.compiler.reset()
    autohalf.configure(level=level, dtype="bf16")
    counter, model = CompileCounterWithBackend("aot_eager"), Attending().to(device)
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    optimizer = autohalf.fuse(torch.optim.Adam(model.parameters()))
    for _ in range(5):
        with autohalf.autocast():
            loss = compiled(torch.randint(9, (3, 5)).to(device))
        autohalf.backward(loss)
        optimizer.step()
    assert counter.frame_count == 1


def test_white_listed_batch_norm_keeps_its_running_statistics(device):
    autohalf.configure(dtype="bf16", white_list=["batch_norm"])
    norm = nn.BatchNorm1d(2, momentum=1.0).to(device)
    with autohalf.autocast():
        norm(torch.tensor([[1.0, 2.0], [3.0, 6.0]], device=device))
    assert norm.running_mean.tolist() == [2, 4]


@pytest.mark.gpu
def test_lists_hold_under_inductor_and_its_cache():
    for lists, expected in LISTS[:3]:
        torch.compiler.reset()
        autohalf.configure(dtype="bf16", **lists)
        with autohalf.autocast():
            loss, sizes = torch.compile(Net().cuda())(torch.randn(4, 8, device="cuda"))
        autohalf.backward(loss)
        assert wide_parts(sizes) == expected


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_lists_hold_across_graph_breaks_with_the_whole_step_compiled(dtype, device):
    class Broken(Net):
        def forward(self, x):
            torch._dynamo.graph_break()
            return super().forward(x)

    torch.compiler.reset()
    autohalf.configure(dtype=dtype, black_list=["tanh", "blocks.1"], kernels="torch")
    model = Broken().to(device)
    optimizer = autohalf.fuse(torch.optim.SGD(model.parameters(), lr=0.01))

    @torch.compile(backend="aot_eager")
    def step(x):
        with autohalf.autocast():
            loss, sizes = model(x)
        autohalf.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        return loss, sizes

    x = torch.randn(4, 8, device=device)
    (first, _), _, (last, sizes) = step(x), step(x), step(x)
    assert wide_parts(sizes) == {"sigmoid", "norm", "tanh", "second"} and last < first
