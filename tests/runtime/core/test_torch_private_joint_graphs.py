"""What the fused backward pass assumes of torch's private API."""

import operator
import uuid

import pytest
import torch
from torch import fx

from autohalf.runtime.core import torch_private

aten = torch.ops.aten


@pytest.mark.skipif(torch.__version__ < "2.11", reason="no joint graph is rewritten there")
def test_inductor_uses_the_decomposition_and_the_pass_and_caches_by_their_identity():
    assert torch_private.may_rewrite_joint_graphs()
    seen, x = [], torch.randn(4, requires_grad=True)
    (plain,) = torch.autograd.grad(torch.nn.functional.gelu(x).sum(), x)

    def note_backward_ops(graph):
        seen.append({node.target for node in torch_private.backward_nodes(graph)})

    def slope_with(factor, identity):
        decompositions = {aten.gelu_backward.default: lambda usual, *args, **kwargs: factor * usual(*args, **kwargs)}
        rewrite = torch_private.JointRewrite(decompositions, note_backward_ops, identity)
        torch.compiler.reset()
        gelu = torch.compile(torch.nn.functional.gelu, backend=lambda *given: torch_private.inductor(*given, rewrite))
        return torch.autograd.grad(gelu(x).sum(), x)[0]

    for factor in (2, 3):
        torch.testing.assert_close(slope_with(factor, uuid.uuid4().hex), factor * plain)
    assert len(seen) == 2 and aten.mul.Tensor in seen[0] and aten.erf.default not in seen[0]
    assert not torch._inductor.config.joint_custom_pre_pass
    torch.compiler.reset()


def test_a_node_is_moved_behind_its_input():
    graph = fx.Graph()
    early = graph.call_function(operator.neg, (x := graph.placeholder("x"),))
    late = graph.call_function(operator.abs, (x,))
    graph.output(early)
    early.args = (late,)
    torch_private.sort_topologically(graph)
    assert list(graph.nodes)[1:3] == [late, early]


def test_the_private_ops_take_the_arguments_that_the_marks_read():
    arguments = [argument.name for argument in torch_private.rms_norm_backward_op()._schema.arguments]
    assert arguments == ["grad_out", "input", "normalized_shape", "rstd", "weight", "output_mask"]
    assert torch_private.unchecked_view_op()(torch.arange(6), [2, 3]).tolist() == [[0, 1, 2], [3, 4, 5]]


@pytest.mark.gpu
def test_a_graph_without_draws_can_replay_beside_one_with_them():
    if not torch_private.replays_leave_generators_alone():
        pytest.skip("it is not assumed of this torch")
    drawing, plain, x = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph(), torch.ones(64, device="cuda")
    with torch.cuda.graph(plain):
        x.add_(1)
    with torch.cuda.graph(drawing):
        torch.cuda._sleep(10**8)
        drawn = torch.rand(64, device="cuda")

    def draw(beside):
        torch.manual_seed(0)
        drawing.replay()
        with torch.cuda.stream(torch.cuda.Stream()):
            beside()
        torch.cuda.synchronize()
        return drawn.clone()

    assert torch.equal(draw(plain.replay), draw(tuple))
