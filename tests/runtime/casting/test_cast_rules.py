"""Each expression receives a 16-bit activation `h` and an fp32 tensor `w`, and must give what fp32 gives."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autohalf
from autohalf.runtime.casting import op_tables
from autohalf.runtime.casting.lists import op_spellings

EXPRESSIONS = [
    # equal dtypes
    "torch.lerp(w, h, 0.3)",
    "w.clone().lerp_(h, 0.3)",
    "h.clone().lerp_(w, 0.3)",
    "w.scatter(1, index, h)",
    "h.scatter_add(1, index, w)",
    "w.clone().scatter_reduce_(1, index, h, 'amax')",
    "h.clone().index_add_(0, rows, w)",
    "w.index_copy(0, rows, h)",
    "w.masked_scatter(mask, h)",
    "assigned(w.clone(), mask, h[mask])",
    "assigned(h.clone(), rows, w)",
    "torch.linalg.cross(h[:, :3], w[:, :3])",
    "torch.dot(h[0], w[0])",
    "w.clone().addmm_(h, w)",
    "F.prelu(h, w[0])",
    "F.bilinear(h, w, w.expand(2, 8, 8))",
    "F.grid_sample(h[None, None], w.view(1, 4, 8, 2).tanh())",
    "torch.stack(torch.meshgrid(h[0], w[0], indexing='ij'))",
    "torch.tensordot(h, w, 1)",
    "F.embedding_bag(index, w, per_sample_weights=h, mode='sum')",
    "F.conv1d(h[None], w[:, :, None])",
    "written(w.clone(), lambda out: torch.mm(h.detach(), w, out=out))",
    "written(h.detach().clone(), lambda out: torch.exp(w / 4, out=out))",
    "written(h.clone(), lambda out: F.threshold(out, 0, 1e-9, inplace=True))",
    # constants
    "h.masked_fill(mask, -1e9).softmax(-1)",
    "h.masked_fill(mask, torch.tensor(-1e9, device=h.device)).softmax(-1)",
    "h.masked_fill(mask, torch.finfo(torch.float32).min).softmax(-1)",
    "h.clone().masked_fill_(mask, -1e30).softmax(-1)",
    "assigned(h.clone(), mask, -1e9).softmax(-1)",
    "torch.where(mask, -1e20, h).softmax(-1)",
    "torch.where(mask, torch.full_like(h, -1e9), h).softmax(-1)",
    "torch.where(mask, h.new_tensor(-1e12), h).softmax(-1)",
    "(h + mask.to(h.dtype) * -1e9).softmax(-1)",
    "h.clone().add_(mask * -1e9).softmax(-1)[1:]",
    "F.pad(h, (0, 1), value=-1e9).softmax(-1)",
    "(h * 0) / ((h * 0) + 1e-9)",
    "(h * 0) / (1e-9 + (h * 0))",
    "(h * 0) / (h * 0).clamp_min(1e-12)",
    "(h * 0) / (h * 0).add_(1e-9)",
    "(h * 0) / ((h * 0) + torch.tensor(1e-9, device=h.device))",
    "(h * 0) / torch.maximum(h * 0, torch.tensor(1e-9))",
    "F.normalize(h * 0)",
    "(h * 1e6) / 1e6",
    "(h * 1e-8) * 1e8",
    "(h + 3000) - 3000",
    "(1 - (h * 0 + 1).clamp(max=1 - 1e-6)).log()",
    "torch.arange(3000, 3008, dtype=h.dtype, device=h.device).sin()",
    "F.embedding(rows, 3000 + w).sin()",
    "(3000 + rows).type_as(h).sin()",
    "F.scaled_dot_product_attention(h[None, None], h[None, None], w[None, None], attn_mask=mask * -1e9)[..., 1:, :]",
    # range
    "h.abs().repeat(100, 100).sum() / 1e4",
    "(h * 256).square().mean().sqrt() / 256",
    "((g := h * 256) * g).mean() / 65536",
    "((h * 256) ** 2).sum(-1) / 65536",
    "(h + 16).exp().log()",
    "(h * 0 + 1).repeat(1, 500).cumsum(-1)[:, -3:] - 4000",
    "(g := (h * 4).repeat(1, 1024)) @ g.T / 131072",
    "F.binary_cross_entropy(torch.sigmoid(h + 12), w * 0)",
    # no 16-bit kernel
    "torch.fft.rfft(h[:, :7]).abs()",
    "torch.view_as_complex(h.view(8, 4, 2)).abs()",
    "torch.linalg.svdvals(h)",
    "torch.linalg.inv(h + 8 * torch.eye(8, device=h.device))",
    "torch.sparse.mm(w.to_sparse(), h)",
    "w.to_sparse() @ h",
    "torch.cdist(h, w)",
    "h.quantile(0.3)",
    "torch.from_numpy(h.detach().cpu().numpy())",
    "F.avg_pool3d(h.view(1, 1, 4, 4, 4), 2)",
    "torch.special.bessel_j0(h)",
]


def assigned(target, index, value):
    target[index] = value
    return target


def written(target, write):
    write(target)
    return target


class Probe(nn.Linear):
    def forward(self, x, expression, names):
        return eval(expression, {**globals(), "F": F, "h": super().forward(x), **names})


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_same_result_as_fp32(expression, level, dtype, device):
    probe = Probe(8, 8, bias=False).to(device)
    nn.init.eye_(probe.weight)
    x = (torch.randint(-16, 16, (8, 8)) / 8).to(device)  # exact in both types, so only the expression can go wrong
    mask = torch.rand(8, 8) < 0.4
    mask[0], mask[1:, 0] = True, False
    names = {"w": torch.randn(8, 8), "mask": mask, "rows": torch.randperm(8), "index": torch.rand(8, 8).argsort(1)}
    names = {name: value.to(device) for name, value in names.items()}
    expected = probe(x, expression, names)
    autohalf.configure(level=level, dtype=dtype)
    with autohalf.autocast():
        found = probe(x, expression, names)
    assert found.dtype == torch.float32
    assert (found - expected).norm() <= 0.01 * expected.norm()


def test_every_table_entry_is_an_op_that_torch_reports():
    tables = [value for name, value in vars(op_tables).items() if name.isupper() and isinstance(value, frozenset)]
    tables.remove(op_tables.MASK_MAKING)  # it holds spellings, and those of traced graphs
    assert frozenset().union(*tables) - set(op_spellings().values()) == set()
    assert op_tables.MASK_MAKING - set(op_spellings()) == {"getitem", "invert"}


@pytest.mark.parametrize("value", [True, 3, 2**40, -1e9, 1e300, float("nan"), [1.5, 2]])
@pytest.mark.parametrize("options", [{}, {"dtype": torch.float64, "requires_grad": True}, {"dtype": torch.bool}])
def test_a_number_that_a_forward_makes_a_tensor_is_as_in_the_original(value, options, device):
    class Making(nn.Linear):
        def forward(self, x):
            return torch.tensor(value, device=x.device, **options), super().forward(x).new_tensor(value, **options)

    model, x = Making(2, 2).to(device), torch.ones(2, 2, device=device)
    expected = model(x)
    autohalf.configure(dtype="bf16")
    with autohalf.autocast():
        found = model(x)
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
    assert [tensor.requires_grad for tensor in found] == [tensor.requires_grad for tensor in expected]


def test_instance_norm_keeps_its_running_statistics_in_fp32():
    autohalf.configure(dtype="bf16")
    norm = torch.nn.InstanceNorm1d(4, track_running_stats=True, momentum=0.001)
    with autohalf.autocast():
        torch.nn.Sequential(torch.nn.Conv1d(4, 4, 1), norm)(torch.randn(8, 4, 16))
    assert ((norm.running_var > 0.999) & (norm.running_var < 1)).all()
