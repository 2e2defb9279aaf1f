import copy
import pickle
import threading

import pytest
import torch
from torch import nn

import autohalf
from helpers import ProductCounter


class Recorder(nn.Module):
    """Notes the dtype of the activation that passes through."""

    def forward(self, x):
        self.seen = x.dtype
        return x


def stack():
    return nn.Sequential(nn.Embedding(9, 8), Recorder(), nn.LayerNorm(8), Recorder(), nn.Linear(8, 8), Recorder())


@pytest.mark.parametrize("kernels", ["torch", "autohalf"])
@pytest.mark.parametrize(
    ("level", "expected"),
    [("O0", [torch.float32] * 3), ("O1", [torch.float32, torch.float32, torch.bfloat16]), ("O2", [torch.bfloat16] * 3)],
)
def test_levels(level, expected, kernels, device):
    autohalf.configure(level=level, dtype="bf16", kernels=kernels)
    model = stack().to(device)
    with autohalf.autocast():
        out = model(torch.arange(9, device=device))
    assert [part.seen for part in model[1::2]] == expected
    assert out.dtype == torch.float32
    assert all(weight.dtype == torch.float32 for weight in model.parameters())


def test_auto_is_fp32_on_a_cpu():
    autohalf.configure()
    with ProductCounter() as products, autohalf.autocast():
        nn.Linear(4, 4)(torch.randn(2, 4))
    assert set(products.counts) == {torch.float32}


def test_only_models_in_the_block_and_on_its_thread_are_cast(device):
    autohalf.configure(dtype="bf16")
    model, tokens = stack().to(device), torch.arange(9, device=device)
    with autohalf.autocast():
        out = model(tokens)
        assert (out @ out.T).dtype == torch.float32
        (thread := threading.Thread(target=model, args=(tokens,))).start()
        thread.join()
        assert model[5].seen == torch.float32
    model(tokens)
    assert model[5].seen == torch.float32


def test_an_error_in_the_model_leaves_nothing_switched_on(device):
    autohalf.configure(dtype="bf16")
    model = nn.Linear(4, 4).to(device)
    with pytest.raises(RuntimeError, match="shapes"), autohalf.autocast():
        model(torch.randn(2, 5, device=device))
    assert model(torch.randn(2, 4, device=device)).dtype == torch.float32 and not torch.is_autocast_enabled(device)


def test_nothing_is_left_on_the_model(device):
    autohalf.configure(level="O2", dtype="bf16", black_list=["LayerNorm"])
    model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)).to(device)
    before = [set(vars(part)) for part in model.modules()]
    with autohalf.autocast():
        model(torch.randn(2, 4, device=device))
        twin = copy.deepcopy(model)
    assert [set(vars(part)) for part in twin.modules()] == before
    assert b"autohalf" not in pickle.dumps(model)


def test_unconfigured_blocks_do_nothing(device):
    model = stack().to(device)
    with autohalf.autocast():
        model(torch.arange(9, device=device))
    assert model[5].seen == torch.float32


def test_a_float64_model_keeps_its_precision(device):
    autohalf.configure(level="O2", dtype="bf16")
    model = stack().to(device).double()
    with autohalf.autocast():
        assert model(torch.arange(9, device=device)).dtype == torch.float64
    assert "keeps its own precision" in autohalf.report()["notes"][0]


def test_a_weight_written_between_two_uses_is_seen(device):
    class Twice(nn.Linear):
        def forward(self, x):
            first = super().forward(x)
            self.weight.data.mul_(2)
            return first, super().forward(x)

    autohalf.configure(dtype="bf16")
    with torch.no_grad(), autohalf.autocast():
        first, second = Twice(4, 4, bias=False).to(device)(torch.randn(8, 4, device=device))
    torch.testing.assert_close(second, 2 * first)


def test_gradient_with_respect_to_a_returned_activation(device):
    class TwoResults(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = nn.Linear(4, 4), nn.Linear(4, 1)

        def forward(self, x):
            return self.head(features := self.body(x)), features

    autohalf.configure(dtype="fp16")
    model = TwoResults().to(device)
    with autohalf.autocast():
        score, features = model(torch.randn(3, 4, device=device))
    (slope,) = autohalf.grad(score.sum(), features)
    torch.testing.assert_close(slope, model.head.weight.expand(3, 4), rtol=2e-3, atol=1e-4)


def test_data_parallel_casts_the_model_inside(device):
    autohalf.configure(dtype="bf16")
    model = nn.DataParallel(stack().to(device), device_ids=[0] if device == "cuda" else None)
    with autohalf.autocast():
        assert model(torch.arange(9, device=device)).dtype == torch.float32
    assert model.module[5].seen == torch.bfloat16


def test_a_buffer_that_the_script_keeps_in_16_bits_stays_so(device):
    autohalf.configure(dtype="fp16")
    model = stack()
    model[1].register_buffer("bank", torch.zeros(4).half())
    with autohalf.autocast():
        model.to(device)(torch.arange(9, device=device))
    assert model[1].bank.dtype == torch.float16


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("graphs", [False, True])
def test_a_torchscript_part_runs_in_fp32(graphs, graph_device):
    device = graph_device
    autohalf.configure(dtype="fp16", graphs=graphs, black_list=["Recorder"])
    model = nn.Sequential(nn.Linear(4, 4), torch.jit.script(nn.Linear(4, 4)), Recorder()).to(device)
    for _ in range(7):
        with autohalf.autocast():
            loss = model(torch.randn(2, 4, device=device)).sum()
        autohalf.backward(loss)
    assert model[1].weight.grad.isfinite().all() and "TorchScript" in autohalf.report()["notes"][0]


@pytest.mark.gpu
def test_attention_gets_the_right_gradient_in_any_layout():
    class Attend(nn.Linear):
        def forward(self, x):
            h = super().forward(x).view(3, 64, 2, 16).transpose(1, 2)
            return nn.functional.scaled_dot_product_attention(h, h, h)

    model, x = Attend(32, 32).cuda(), torch.randn(3, 64, 32, device="cuda")
    upstreams = torch.randn(3, 2, 64, 16, device="cuda"), torch.randn(3, 64, 2, 16, device="cuda").transpose(1, 2)
    expected = [torch.autograd.grad(model(x), model.weight, upstream)[0] for upstream in upstreams]
    autohalf.configure(dtype="bf16", graphs=True)  # which lets cuDNN in at any size
    for upstream, wanted in zip(upstreams, expected, strict=True):
        with autohalf.autocast():
            (found,) = torch.autograd.grad(model(x), model.weight, upstream)
        assert (found - wanted).norm() < 0.02 * wanted.norm()


def test_attention_over_many_shapes_stays_away_from_cudnn(device, monkeypatch):
    class Attend(nn.Linear):
        def forward(self, x):
            h = super().forward(x)
            return nn.functional.scaled_dot_product_attention(h, h, h)

    class Observer(ProductCounter):
        def __torch_dispatch__(self, func, *rest, **options):
            if "attention" in func.__name__:
                allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
            return super().__torch_dispatch__(func, *rest, **options)

    monkeypatch.setattr("autohalf.runtime.casting.sdpa_backend.LARGE_QUERIES", 8 * 16)
    autohalf.configure(dtype="bf16", audit=False)
    model, allowed = Attend(16, 16).to(device), []
    for length in (7, 8, 9, 10, 11, 12, 8, 12):
        with Observer(), autohalf.autocast():
            model(torch.randn(1, 1, length, 16, device=device))
    assert allowed == [False, True, True, True, True, False, True, False] and torch.backends.cuda.cudnn_sdp_enabled()
