"""Compiled code with the fused kernels gives the gradients of eager code, and uses them only where they fit."""

import collections

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autohalf
from autohalf.runtime.core import torch_private
from autohalf.runtime.executors.compiled_code import with_inductor
from autohalf.runtime.fused_backward import choice, marks
from helpers import events
from kernel_checks import DEVICE, relative_error

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(torch.__version__ < "2.11", reason="the pass needs torch 2.11")

WIDTH = 16


@pytest.fixture(autouse=True)
def small_tensors_too(monkeypatch):
    monkeypatch.setattr(choice, "SMALLEST_WITHOUT_GRAPHS", 0)
    monkeypatch.setattr(marks, "NARROWEST_NORM", 1)
    autohalf.configure(level="O0")
    yield
    torch.compiler.reset()


def traced_with_kernels(used):
    """Inductor's decompositions and our pass, without the slow generation of code. The joint graph runs op by op."""
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.partitioners import min_cut_rematerialization_partition

    def backend(graph, inputs):
        table, passes = choice.fused_backward_for(inputs).for_inductor()

        def partition(joint, *args, **kwargs):
            passes["joint_custom_pre_pass"](joint.graph)
            joint.graph.lint()
            joint.recompile()
            used.update(str(node.target).split(".")[1] for node in joint.graph.nodes if "autohalf" in str(node.target))
            return min_cut_rematerialization_partition(joint, *args, **kwargs)

        run_as_it_is = torch._dynamo.backends.debugging.boxed_nop
        return aot_autograd(fw_compiler=run_as_it_is, partition_fn=partition, decompositions=table)(graph, inputs)

    return backend


class Block(nn.Module):
    def __init__(self, compute):
        super().__init__()
        self.compute, self.norm, self.other_norm = compute, nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(3 * WIDTH, WIDTH)
        self.same, self.rms = nn.Linear(WIDTH, WIDTH), nn.RMSNorm(WIDTH)
        for weight in self.parameters():
            nn.init.normal_(weight, std=0.4)

    def forward(self, x):
        return self.compute(self, x)

    def mlp(self, x, **options):
        return self.down(F.gelu(self.up(x), **options))


def dropped(x):
    """The op that `F.dropout` is on a GPU."""
    return torch.native_dropout(x, 0.25, True)[0]


def post_norm(m, x):
    x = m.norm(x + dropped(m.same(x)))
    return m.other_norm(x + dropped(m.mlp(x)))


def pre_norm(m, x):
    x = x + dropped(m.same(m.norm(x)))
    return x + dropped(m.mlp(m.other_norm(x), approximate="tanh"))


def merged_layers(m, x):
    query, key, value = m.up(x).split(WIDTH, -1)
    return query * key.sin() + value.cos()


def unequal_layers(m, x):
    query, key = m.up(x).split([2 * WIDTH, WIDTH], -1)
    return query[..., :WIDTH] * key


def shared_mask(m, x):
    """Two dropouts and a plain sum all read the norm's gradient."""
    return m.norm(dropped(m.same(x)) + dropped(m.mlp(x)) + m.same(x.sin()))


def weight_from_the_input(m, x):
    """The gradient of the norm's weight flows on into its input, so the skip connection has to wait for the kernel."""
    x = m.same(x)
    return F.layer_norm(x, (WIDTH,), x.mean((0, 1)).cos(), m.norm.bias)


def bias_from_a_layer(m, x):
    """The second GELU's bias gradient flows on into the first's."""
    return F.gelu(x + F.gelu(m.same(x)).mean((0, 1)))


def in_16_bit_branches(m, x):
    with torch.autocast(x.device.type, torch.bfloat16):
        return pre_norm(m, x)


def with_sum_over_other_rows(m, x):
    return F.gelu((x.flatten(1) + m.up.bias.repeat(4)[: x[0].numel()]).view(x.shape))


def with_inner_gradient(m, x):
    slope = torch.func.grad(lambda bias: F.gelu(x.detach() + bias).square().sum())(m.same.bias.detach())
    return m.norm(x + slope)


# Each with its launches for norms and for biases.
CASES = {
    "post-norm": (post_norm, 2, 1),
    "pre-norm": (pre_norm, 2, 2),
    "fp32 stream, 16-bit branches": (in_16_bit_branches, 2, 2),
    "no dropout": (lambda m, x: m.norm(x + m.mlp(x)), 1, 1),
    "dropout after GELU": (lambda m, x: m.down(dropped(F.gelu(m.up(x)))), 0, 1),
    "merged layers": (merged_layers, 0, 1),
    "unequal layers": (unequal_layers, 0, 0),
    "one norm twice": (lambda m, x: m.norm(m.norm(x) + x.sin()), 2, 0),
    "several branches": (shared_mask, 1, 2),
    "a scaled skip connection": (lambda m, x: torch.add(m.same(m.norm(x)), x, alpha=0.5), 1, 0),
    "a skip connection that broadcasts": (lambda m, x: m.norm(x + dropped(m.same(x[:1]))), 1, 1),
    "a weight from the input": (weight_from_the_input, 1, 0),
    "a bias from a layer": (bias_from_a_layer, 0, 2),
    "a bias for each position": (lambda m, x: F.gelu(x + m.up.weight[: x.shape[1]]), 0, 0),
    "a sum over other rows": (with_sum_over_other_rows, 0, 0),
    "a transposed norm": (lambda m, x: m.norm(x.transpose(0, 1)), 0, 0),
    "no affine norm": (lambda m, x: F.layer_norm(m.same(x), (WIDTH,)), 0, 0),
    "a frozen norm": (lambda m, x: F.layer_norm(m.same(x), (WIDTH,), m.norm.weight.detach()), 0, 0),
    "a norm without bias": (lambda m, x: F.layer_norm(m.same(x), (WIDTH,), m.norm.weight), 1, 0),
    "a norm over two dimensions": (lambda m, x: F.layer_norm(x, x.shape[1:], m.up.weight[: x.shape[1]]), 0, 0),
    "a sum in the forward pass": (lambda m, x: torch.cat([m.same(m.norm(x)), x], -1).sum((0, 1)).sin(), 1, 0),
    "a gradient in the forward pass": (with_inner_gradient, 1, 0),
    "GELU after a norm": (lambda m, x: F.gelu(m.norm(x)), 1, 0),
    "dropout after a norm": (lambda m, x: dropped(m.norm(x)), 1, 0),
    "float64": (lambda m, x: F.gelu(x.double() + m.same.bias.double()), 0, 0),
}


def gradients(model, x):
    torch.manual_seed(1)
    result = model(x)
    upstream = torch.randn(result.shape, generator=torch.Generator().manual_seed(2)).to(result)
    return [
        g for g in torch.autograd.grad(result, [x, *model.parameters()], upstream, allow_unused=True) if g is not None
    ]


def assert_same_gradients(compiled, reference, shape, tolerance=2e-5):
    x = torch.randn(shape, device=DEVICE, requires_grad=True)
    for found, expected in zip(gradients(compiled, x), gradients(reference, x), strict=True):
        assert found.dtype == expected.dtype and relative_error(found, expected.double()) < tolerance


@pytest.mark.parametrize("name", CASES)
def test_the_gradients_are_those_without_the_kernels(name):
    compute, norms, biases = CASES[name]
    model, used = Block(compute).to(DEVICE), collections.Counter()
    with torch._inductor.config.patch(fallback_random=True):
        compiled = torch.compile(model, backend=traced_with_kernels(used), fullgraph=True)
        with_same_draws = torch.compile(lambda x: model(x), backend=decomposed_only, fullgraph=True)
        with_same_draws.parameters = model.parameters
        assert_same_gradients(compiled, with_same_draws, (3, 5, WIDTH), 2**-5 if "16-bit" in name else 2e-5)
    assert (used["norm_backward"], used["bias_backward"], used["mark"]) == (norms, biases, 0)
    assert events()["fused backward kernels"] == used.total()


def decomposed_only(graph, inputs):
    from torch._dynamo.backends.common import aot_autograd
    from torch._inductor.decomposition import select_decomp_table

    run_as_it_is = torch._dynamo.backends.debugging.boxed_nop
    return aot_autograd(fw_compiler=run_as_it_is, decompositions=select_decomp_table())(graph, inputs)


def test_a_blocks_sums_are_finished_in_one_launch():
    used = collections.Counter()
    model = torch.compile(Block(post_norm).to(DEVICE, torch.bfloat16), backend=traced_with_kernels(used))
    gradients(model, torch.randn(3, 5, WIDTH, device=DEVICE, dtype=torch.bfloat16, requires_grad=True))
    assert used["add_shares"] == 1


@pytest.mark.slow
def test_inductor_calls_the_kernels_for_any_number_of_rows():
    model = Block(lambda m, x: m.norm(x + m.mlp(x))).to(DEVICE)
    compiled = torch.compile(model, backend=with_inductor, dynamic=True, fullgraph=True)
    with torch_private.exact_floats():
        for rows in (5, 37):
            assert_same_gradients(compiled, model, (3, rows, WIDTH))
    assert (events()["fused backward kernels"], events()["graphs compiled"]) == (6, 1)


@pytest.mark.parametrize(
    "compute",
    [
        post_norm,
        pytest.param(pre_norm, marks=pytest.mark.gpu),
        pytest.param(lambda m, x: x + m.mlp(m.rms(x + dropped(m.same(x)))), marks=pytest.mark.gpu),
    ],
)
def test_the_dropout_masks_are_those_of_eager_code(compute):
    model, used = Block(compute).to(DEVICE), collections.Counter()
    assert_same_gradients(torch.compile(model, backend=with_inductor), model, (3, 37, WIDTH))
    torch.compiler.reset()
    gradients(
        torch.compile(model, backend=traced_with_kernels(used)),
        torch.randn(3, 37, WIDTH, device=DEVICE, requires_grad=True),
    )
    assert used["norm_backward"] and events()["fused backward kernels"] == 2 * used.total()


def test_a_bias_whose_own_shape_varies():
    def shifted(x, bias):
        return F.gelu(x + bias.flatten())

    used, x = collections.Counter(), torch.randn(5, 24, device=DEVICE)
    torch._dynamo.mark_static(x, 1)
    compiled = torch.compile(shifted, backend=traced_with_kernels(used), dynamic=True)
    for shape in ((4, 6), (3, 8)):
        bias = torch.randn(shape, device=DEVICE, requires_grad=True)
        torch.testing.assert_close(*(torch.autograd.grad(way(x, bias).sum(), bias) for way in (compiled, shifted)))
    assert used["bias_backward"]


def test_small_tensors_and_a_size_that_depends_on_data_are_left_to_inductor(monkeypatch):
    used = collections.Counter()
    model = Block(lambda m, x: m.norm(F.gelu(m.same(x[x[..., 0] > 0])))).to(DEVICE)
    assert_same_gradients(torch.compile(model, backend=traced_with_kernels(used), fullgraph=True), model, (3, 5, WIDTH))
    monkeypatch.setattr(choice, "SMALLEST_WITHOUT_GRAPHS", 1 << 12)
    model = Block(lambda m, x: m.norm(m.mlp(x) + merged_layers(m, x))).to(DEVICE)
    assert_same_gradients(torch.compile(model, backend=traced_with_kernels(used), fullgraph=True), model, (3, 5, WIDTH))
    assert not used


@pytest.mark.parametrize("settings", [{"fuse_backward": False}, {"kernels": "torch"}])
def test_it_can_be_switched_off(settings):
    inputs = [torch.ones(1, device=DEVICE, requires_grad=True)]
    assert choice.fused_backward_for(inputs) is not None
    autohalf.reset()
    autohalf.configure(**settings)
    assert choice.fused_backward_for(inputs) is None


def test_a_pass_of_the_scripts_own_keeps_its_place():
    with torch._inductor.config.patch(joint_custom_pre_pass=print):
        assert not torch_private.may_rewrite_joint_graphs()
        assert choice.fused_backward_for([torch.ones(1, device=DEVICE, requires_grad=True)]) is None
    assert [refusal["path"] for refusal in autohalf.report()["refusals"]] == ["fused_backward"]
