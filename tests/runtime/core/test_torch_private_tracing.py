"""What unpadding assumes of torch's private API."""

import contextlib
import logging

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from autohalf.runtime.core import torch_private
from autohalf.runtime.core.patches import Patcher
from padded_models import varlen_reference


def test_a_transformer_is_traced_without_reading_its_mask():
    encoder = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(4, 2, 4, 0.0, batch_first=True), 1)
    x, mask = torch.randn(1, 3, 4), torch.nn.Transformer.generate_square_subsequent_mask(3)
    with contextlib.ExitStack() as undo:
        torch_private.trace_without_causal_test(Patcher(undo), [encoder])
        found = torch.compile(lambda: encoder(x, mask), backend="eager", fullgraph=True)()
    torch.testing.assert_close(found, encoder(x, mask))


def test_a_warning_that_is_given_once_is_traced_through(monkeypatch):
    complaints = []
    monkeypatch.setattr(logging.getLogger("torch._dynamo.metrics_context"), "filters", [complaints.append])
    monkeypatch.setattr(logging.Logger, "warning_once", lambda self, text: self.warning(text), raising=False)
    logger = logging.getLogger(__name__)
    with torch_private.warnings_afterwards():
        assert torch.compile(lambda x: logger.warning_once("") or x + 1, backend="eager", fullgraph=True)(
            torch.ones(())
        )
    assert not complaints


def test_a_backend_can_run_ops_on_fake_tensors_with_symbolic_sizes():
    seen = []

    def backend(graph, inputs):
        example = next(torch_private.example_value(n) for n in graph.graph.nodes if n.name == "l_x_")
        with torch_private.faking():
            size = torch.empty(example.shape).repeat(2).shape[0]
            with torch_private.outside_all_modes():
                seen.extend(map(torch_private.is_fake, (example, torch.ones(1))))
        expression = torch_private.expression_of(size)
        seen.extend([torch_private.hint_of(size), expression.subs(dict.fromkeys(expression.free_symbols, 7))])
        return graph.forward

    torch.compile(lambda x: x + 1, backend=backend, dynamic=True, fullgraph=True)(torch.ones(5))
    assert seen == [True, False, 10, 14]


def test_higher_order_ops_are_told_from_others():
    assert torch_private.is_higher_order(torch.ops.higher_order.cond)
    assert not torch_private.is_higher_order(torch.ops.aten.add.Tensor)


def test_an_assertion_on_the_device_has_its_message():
    torch_private.assert_on_device(torch.tensor(True), "too many")
    with pytest.raises(RuntimeError, match="too many"):
        torch_private.assert_on_device(torch.tensor(False), "too many")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("of_queries", "of_keys", "is_causal"),
    [([0, 5, 5, 16, 16], [0, 5, 5, 16, 16], True), ([0, 5, 9, 9, 16], [0, 3, 3, 10, 16], False)],
)
def test_variable_length_attention_writes_every_row_also_of_empty_sequences(of_queries, of_keys, is_causal):
    starts = tuple(torch.tensor(bounds, dtype=torch.int32, device="cuda") for bounds in (of_queries, of_keys))
    operands = [torch.randn(16, heads, 32, device="cuda").bfloat16().requires_grad_() for heads in (4, 2, 2)]
    seed, results = torch.randn(16, 4, 32, device="cuda"), []
    for attention, dtype in ((torch_private.varlen_attention, torch.bfloat16), (varlen_reference, torch.float64)):
        result = attention(tuple(x.to(dtype) for x in operands), starts, (12, 12), 0.0, is_causal, 0.2).float()
        results.append((result, *torch.autograd.grad(result, operands, seed)))
    torch.testing.assert_close(*results, rtol=0.03, atol=0.03)


def test_tracing_marks_the_roundings_that_inductor_is_to_keep():
    def marks():
        graph = make_fx(lambda x: x * 2 + 1)(torch.ones(2, dtype=torch.bfloat16)).graph
        return sum(bool(node.meta.get("low_precision_pointwise_barrier")) for node in graph.nodes)

    with torch_private.eager_roundings():
        assert marks() == 2
    assert not marks()
