"""Other threads, Ctrl-C, recomputation and masks: where the runtime's state could reach what it should not."""

import concurrent.futures
import contextlib
import copy
import functools
import gc
import io
import random
import sys
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import autohalf
from autohalf.runtime.core import torch_private
from autohalf.runtime.core.patches import SharedSwitch
from autohalf.runtime.core.thread_state import thread
from autohalf.runtime.entry.models import call_model
from autohalf.runtime.executors.graph_pool import GraphPool
from autohalf.runtime.python_state.watcher import Watcher
from helpers import events, notes, with_quick_compiler

STEPS, REPLAYS = 10, 5


def small_net(device):
    return nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 4)).to(device)


def train(model, batches, weight=1.0, in_between=lambda: None, run=lambda model, x: model(x)):
    optimizer, losses = autohalf.fuse(torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-3 * weight)), []
    for x in batches:
        with autohalf.autocast():
            loss = run(model, x).sin().mean()
        in_between()
        autohalf.backward(weight * loss)
        in_between()
        autohalf.clip_grad_norm_(model.parameters(), 0.5 * weight)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, model.state_dict()


def assert_same(found, expected, tolerance=1e-4):
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("recipe", [{"dtype": "fp16"}, {"level": "O3"}, {"level": "O3", "graphs": True}], ids=str)
def test_threads_train_side_by_side(recipe, graph_device):
    """In step with each other, and with losses that need other scales."""
    recipe = {"level": "O2", "dtype": "bf16"} | recipe
    autohalf.configure(**recipe | {"graphs": False})
    jobs = [(small_net(graph_device), torch.randn(STEPS, 16, 8, device=graph_device), weight) for weight in (1, 1e-8)]
    expected = [train(*job) for job in copy.deepcopy(jobs)]
    autohalf.reset()
    autohalf.configure(**recipe)
    barrier = threading.Barrier(len(jobs), timeout=30)

    def work(job):
        try:
            return train(*job, barrier.wait)
        except BaseException:
            barrier.abort()
            raise

    with concurrent.futures.ThreadPoolExecutor(len(jobs)) as pool:
        assert_same(list(pool.map(work, jobs)), expected)
    assert events()["audits"] == 2 * len(jobs) and not events()["skipped steps"]
    assert ("several threads train at once" in notes()) == ("graphs" in recipe)


@pytest.fixture
def beside():
    """Runs a job in another thread, which lives all along, and waits for it."""
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        yield lambda job: pool.submit(job).result(timeout=30)


def during_each_capture(monkeypatch, job):
    capturing = GraphPool.capturing

    @contextlib.contextmanager
    def interrupted(*args, **kwargs):
        with capturing(*args, **kwargs):
            job()
            yield

    monkeypatch.setattr(GraphPool, "capturing", interrupted)


def test_another_thread_reads_a_number_during_a_capture(beside, graph_device, monkeypatch):
    modes, set_mode = [0], torch.cuda.set_sync_debug_mode  # the emulation would not raise under it
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", lambda mode: modes.append(mode) or set_mode(mode))
    total, logged = torch.full((1,), 3.0, device=graph_device), []
    during_each_capture(monkeypatch, lambda: logged.append((beside(total.item), modes[-1])))
    autohalf.configure(level="O3", dtype="bf16", graphs=True)
    train(small_net(graph_device), torch.randn(STEPS, 16, 8, device=graph_device))
    assert logged == [(3, 0), (3, 0)] and (events()["CUDA graph replays"], notes()) == (REPLAYS, "")


def test_another_thread_saves_the_true_weights_during_a_capture(beside, graph_device, monkeypatch):
    model, saved = small_net(graph_device), []
    weights = dict(model.named_parameters())

    def save():
        torch.save(
            (model.state_dict(), {name: w.detach().clone() for name, w in weights.items()}), file := io.BytesIO()
        )
        saved.append(file.getvalue())

    during_each_capture(monkeypatch, lambda: beside(save))
    autohalf.configure(level="O3", dtype="bf16", graphs=True, kernels="autohalf")
    train(model, torch.randn(STEPS, 16, 8, device=graph_device))
    assert len(saved) == 2 and events()["weights stored in 16 bits"] and events()["CUDA graph replays"] == REPLAYS
    for content in saved:
        assert_same(*torch.load(io.BytesIO(content)), tolerance=0)


@pytest.mark.parametrize("recipe", [{"level": "O3", "dtype": "bf16"}, {"level": "O2", "dtype": "fp16"}], ids=str)
def test_another_thread_logs_gradients_and_evaluates_in_between(recipe, beside, graph_device):
    start, batches, results = small_net(graph_device), torch.randn(STEPS, 16, 8, device=graph_device), []
    for graphs in (False, True):
        autohalf.configure(**recipe, graphs=graphs, kernels="autohalf")
        model, logged = copy.deepcopy(start), []

        @torch.no_grad()
        def log(model=model, logged=logged):
            logged.append([weight.grad.norm().item() for weight in model.parameters() if weight.grad is not None])
            logged.append(model(batches[0]))

        results.append((train(model, batches, in_between=lambda log=log: beside(log)), logged))
    assert_same(*results)
    assert (events()["CUDA graph replays"], notes()) == (REPLAYS, "")


class Interrupter:
    """Lists the calls and lines that run inside a model, and is Ctrl-C at one of them, given by number or by place."""

    def __init__(self, strikes_at=None):
        self.strikes_at, self.points, self.place, self._is_inside = strikes_at, [], None, False

    def __call__(self, frame, event, _):
        if frame.f_code is call_model.__code__:
            self._is_inside = event != "return"
        if self._is_inside and event in ("call", "line"):
            self.points.append((frame.f_code, frame.f_lineno))
            if self.strikes_at in (len(self.points), self.points[-1]):
                self.place = f"{frame.f_code.co_filename}:{frame.f_lineno}"
                raise KeyboardInterrupt
        return self if self._is_inside else None

    def run(self, model, x):
        before = sys.gettrace()
        try:
            with autohalf.autocast():
                sys.settrace(self)
                return model(x)
        finally:
            sys.settrace(before)


def switches():
    profiler = sys.getprofile()
    sys.setprofile(None)  # one that was left on would end the test in its own way
    return {
        "autocast": [(torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda")],
        "gradients": torch.is_grad_enabled(),
        "function modes": (torch._C._len_torch_function_stack(), torch._C._get_torch_function_state()),
        "dispatch modes": torch._C._len_torch_dispatch_stack(),
        "compiler": torch._dynamo.eval_frame._stance.stance,
        "cuDNN's attention": torch.backends.cuda.cudnn_sdp_enabled(),
        "collector": gc.isenabled(),
        "profiler": profiler,
        **vars(thread),
    }


@pytest.fixture
def switches_put_back():
    """So that a failure stays in its own test."""
    restore, place = torch_private.thread_settings(), dict(vars(thread))
    yield
    sys.setprofile(None)
    gc.enable()
    gc.collect()
    restore()
    vars(thread).update(place)
    torch.compiler.set_stance("default")
    while torch._C._len_torch_dispatch_stack():
        torch._C._pop_torch_dispatch_stack(None)


@pytest.mark.usefixtures("switches_put_back")
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # Ctrl-C in a finalizer is dropped
@pytest.mark.parametrize(("is_audited", "count"), [(False, 200), (True, 12)], ids=["ordinary pass", "audit"])
def test_ctrl_c_inside_a_model_leaves_nothing_switched_on(is_audited, count, graph_device):
    autohalf.configure(level="O3", dtype="bf16", audit=is_audited, kernels="autohalf")
    trained, x = small_net(graph_device), torch.randn(4, 8, device=graph_device)
    train(trained, [x] * 3)
    assert events()["weights stored in 16 bits"]
    before, in_fp32, in_bf16 = switches(), trained(x), Interrupter().run(trained, x)

    def next_model():
        if not is_audited:
            return trained
        with autohalf.autocast():
            (model := copy.deepcopy(trained))(x)  # its second call is audited
        return model

    (whole := Interrupter()).run(next_model(), x)
    switching = (Watcher.run.__code__, SharedSwitch.held.__wrapped__.__code__)  # too short to be hit by chance
    points, interrupted = random.Random(0).sample(range(1, len(whole.points)), count), 0
    for point in [*points, *dict.fromkeys(point for point in whole.points if point[0] in switching)]:
        model, interrupter = next_model(), Interrupter(point)
        try:
            interrupter.run(model, x)
        except KeyboardInterrupt:
            interrupted += 1
            assert switches() == before, f"in the handler, after Ctrl-C at {interrupter.place}"
        assert switches() == before, f"after Ctrl-C at {interrupter.place}"
        assert torch.equal(model(x), in_fp32), interrupter.place
        with autohalf.autocast():
            assert torch.equal(model(x), in_bf16), interrupter.place
    assert interrupted >= 0.8 * count


class InSegments(nn.Module):
    def __init__(self):
        super().__init__()
        blocks = [nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU()) for _ in range(3)]
        self.blocks, self.head, self.segments = nn.Sequential(*blocks), nn.Linear(8, 4), 3

    def forward(self, x):
        return self.head(checkpoint_sequential(self.blocks, self.segments, x, use_reentrant=False))


@pytest.mark.parametrize(
    ("precision", "compiling", "tolerance"),
    [({"level": "O2", "dtype": "fp16"}, "off", 1e-4), ({"level": "O3", "dtype": "bf16"}, "whole", 1e-2)],
    ids=["fp16", "O3 compiled"],
)
def test_checkpointed_segments_train_the_same_in_graphs(precision, compiling, tolerance, graph_device, monkeypatch):
    with_quick_compiler(monkeypatch)
    model, batches = InSegments().to(graph_device), torch.randn(STEPS, 64, 8, device=graph_device)
    (plain := copy.deepcopy(model)).segments = 1  # the last segment is not checkpointed
    autohalf.configure(**precision, kernels="autohalf")
    expected = train(plain, batches)
    autohalf.configure(**precision, kernels="autohalf", graphs=True, compile=compiling)
    found = train(model, batches)
    torch.compiler.reset()
    assert_same(found, expected, tolerance)
    assert events()["CUDA graph replays"] == REPLAYS and not autohalf.report()["audit"]
    assert compiling == "off" or events()["graphs compiled"] or "no torch.compile for InSegments" in notes()


def test_a_model_that_is_checkpointed_whole_trains_the_same_with_graphs(graph_device):
    start, batches, results = small_net(graph_device), torch.randn(STEPS, 16, 8, device=graph_device), []
    for graphs in (False, True):
        autohalf.configure(level="O2", dtype="bf16", graphs=graphs)
        results.append(train(copy.deepcopy(start), batches, run=functools.partial(checkpoint, use_reentrant=False)))
    assert_same(*results)
    assert events()["CUDA graph replays"] or any(r["path"] == "cuda_graphs" for r in autohalf.report()["refusals"])


class Attention(nn.Module):
    def __init__(self, attend, hidden=None):
        super().__init__()
        self.qk, self.attend = nn.Linear(8, 16), attend
        self.register_buffer("hidden", hidden)

    def forward(self, x, hidden=None):
        q, k = (3 * self.qk(x)).chunk(2, -1)
        return self.attend(q, k, x, self.hidden if hidden is None else hidden)


def filled(q, k, v, hidden):
    return (q @ k.transpose(-1, -2)).masked_fill(hidden, -1e9).softmax(-1) @ v


def added(q, k, v, hidden):
    return (q @ k.transpose(-1, -2) + hidden.float() * -1e9).softmax(-1) @ v


def chosen(q, k, v, hidden):
    return torch.where(hidden, -1e9, q @ k.transpose(-1, -2)).softmax(-1) @ v


def in_torchs_kernel(q, k, v, hidden):
    return F.scaled_dot_product_attention(q[:, None], k[:, None], v[:, None], hidden.float() * -1e9)[:, 0]


def fused(attend):
    return lambda q, k, v, hidden: attend(autohalf.attention_query(q, fixed_mask=True), k, v, hidden)


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize(
    ("attend", "is_fused"),
    [(filled, False), (filled, True), (added, False), (added, True), (chosen, False), (in_torchs_kernel, False)],
)
def test_in_fp16_a_row_that_is_masked_whole_gets_equal_weights(attend, is_fused, level, device):
    autohalf.configure(level=level, dtype="fp16", audit=False)
    model, x = Attention(fused(attend) if is_fused else attend).to(device), torch.randn(2, 8, 8, device=device)
    hidden = torch.zeros(8, 8, dtype=torch.bool, device=device)
    hidden[3] = hidden[:, 6:] = True
    for _ in range(3):
        with autohalf.autocast():
            result = model(x, hidden)
        assert_same(result[:, 3], x.mean(1), 2e-3)
    assert events()["fused attention"] == 3 * is_fused


def causal_and_open(device):
    future = torch.ones(8, 8, dtype=torch.bool, device=device).triu(1)
    return future, torch.zeros_like(future)


FUSED = fused(filled)


def check_masks(model, masks_at, device, steps=STEPS):
    """Against the same model in fp32, where the attention runs as written."""
    for step in range(steps):
        x, masks = torch.randn(2, 8, 8, device=device), masks_at(step)
        with autohalf.autocast():
            result = model(x, *masks)
        autohalf.backward(result.sum())
        for layer in model.modules():
            layer.attend = filled
        expected = model(x, *masks)
        for layer in model.modules():
            layer.attend = FUSED
        assert (result - expected).norm() < 0.05 * expected.norm(), step


@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("order", [1, -1], ids=["causal first", "open first"])
def test_two_layers_have_their_own_masks_at_one_line(order, graphs, graph_device):
    autohalf.configure(level="O2", dtype="fp16", graphs=graphs, audit=False)
    layers = [Attention(FUSED, hidden) for hidden in causal_and_open(graph_device)[::order]]
    check_masks(nn.Sequential(*layers).to(graph_device), lambda step: (), graph_device)
    assert events()["fused attention"] == 2 * events()["causal attention"] > 0
    assert events()["CUDA graph replays"] == REPLAYS * graphs


@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("how", ["another argument", "written in place"])
def test_one_layer_gets_another_mask_later(how, graphs, graph_device):
    autohalf.configure(level="O2", dtype="fp16", graphs=graphs, audit=False)
    causal, unmasked = causal_and_open(graph_device)
    model = Attention(FUSED, causal).to(graph_device)

    def masks_at(step):
        if how == "another argument":
            return [causal if step < 8 else unmasked]
        if step == 8:
            model.hidden.copy_(unmasked)
        return []

    check_masks(model, masks_at, graph_device, 12)
    assert events()["causal attention"] and bool(events()["CUDA graph replays"]) == graphs
