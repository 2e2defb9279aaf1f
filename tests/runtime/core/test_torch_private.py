"""What the runtime assumes of torch's private API, beyond what the other tests show through its behaviour."""

import contextlib
import inspect
import warnings

import pytest
import torch
from torch import nn
from torch.overrides import BaseTorchFunctionMode
from torch.utils.checkpoint import checkpoint

from autohalf.runtime.core import torch_private
from autohalf.runtime.core.patches import Patcher
from autohalf_kernels import AdamBatch, AdamSettings


def test_in_backward():
    x, seen = torch.ones(1, requires_grad=True), []
    x.register_hook(lambda _: seen.append(torch_private.in_backward()))
    x.sum().backward()
    assert seen == [True] and not torch_private.in_backward() and len(torch_private.tensor_hooks(x)) == 1


def test_in_function_transform():
    assert torch.func.vmap(lambda x: x + torch_private.in_function_transform())(torch.zeros(1)) == 1
    assert not torch_private.in_function_transform()


def test_accumulation_hooks_are_seen():
    assert not torch_private.has_accumulation_hooks(weight := nn.Parameter(torch.ones(1)))
    weight.register_post_accumulate_grad_hook(print)
    assert torch_private.has_accumulation_hooks(weight)


def test_aliases_are_seen():
    assert not torch_private.is_aliased(weight := nn.Parameter(torch.ones(4)))
    part = weight.detach()[1:]
    assert torch_private.is_aliased(weight) and torch_private.is_aliased(part)


def test_backward_passes_are_told_apart():
    x, seen = torch.ones(1, requires_grad=True), []
    y = 2 * x
    y.register_hook(lambda _: seen.append((torch_private.accumulates_all_grads(), torch_private.backward_pass_id())))
    y.backward(retain_graph=True)
    torch.autograd.grad(y, x)
    assert [accumulates for accumulates, _ in seen] == [True, False] and seen[0][1] != seen[1][1]


def test_inductor_takes_the_settings_for_sizes_that_are_sums(device):
    compiled = torch.compile(lambda x: x[1:].t(), backend=torch_private.inductor, dynamic=True)
    assert torch.equal(compiled(x := torch.rand(5, 3, device=device)), x[1:].t())


@pytest.mark.gpu
def test_the_driver_counts_the_cards():
    assert torch_private.cards_of_the_driver() == torch.cuda.device_count()


def test_the_compiler_lives_in_its_package():
    assert type(torch.compile(nn.Linear(2, 2))).__module__.startswith(f"{torch_private.COMPILER_PACKAGE}.")


def test_trees():
    leaves, structure = torch_private.tree_flatten(tree := {"a": (1, [2]), "b": None})
    assert leaves == torch_private.tree_leaves(tree) == [1, 2, None] and hash(structure)
    assert torch_private.tree_unflatten([3, 4, 5], structure) == {"a": (3, [4]), "b": 5}


def test_modes_and_subclasses_can_be_passed_by():
    class Marked(torch.Tensor):
        pass

    class Counting(BaseTorchFunctionMode):
        def __torch_function__(self, *args):
            seen.append(args[0])
            return super().__torch_function__(*args)

    x, seen = torch.ones(1).as_subclass(Marked), []
    with Counting() as mode:
        assert torch_private.innermost_mode() is mode and torch_private.is_only_mode(mode)
        with torch_private.unobserved():
            assert type(x.neg()) is torch.Tensor and not seen
        with torch_private.without_innermost_mode():
            assert type(x.neg()) is Marked and not seen and torch_private.innermost_mode() is None
        with torch_private.subclasses_unobserved():
            assert type(x.neg()) is torch.Tensor and seen
            with torch_private.observed():
                assert type(x.neg()) is Marked
        with BaseTorchFunctionMode() as inner:
            assert not torch_private.is_only_mode(mode) and not torch_private.is_only_mode(inner)


def test_a_dispatch_mode_sees_ops_with_their_schemas():
    class Noting(torch_private.DispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(torch_private.schema_of(op).name)
            return op(*args, **kwargs or {})

    seen = []
    with Noting():
        torch.ones(1).neg_()
    assert seen == ["aten::ones", "aten::neg_"] and torch_private.schema_of(torch.ops.higher_order.cond) is None
    assert not hasattr(Noting.__torch_dispatch__, "__wrapped__")


def test_thread_settings_are_put_back():
    restore, dtype = torch_private.thread_settings(), torch.get_autocast_dtype("cpu")
    BaseTorchFunctionMode().__enter__()
    torch.set_autocast_enabled("cpu", True)
    torch.set_autocast_dtype("cpu", torch.float16)
    torch.set_grad_enabled(False)
    torch._C._set_torch_function_state(torch._C._TorchFunctionState.ALL_DISABLED)
    restore()
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") == dtype
    assert torch_private.innermost_mode() is None and torch._C._is_torch_function_enabled()


def traced(function, *calls):
    graphs = []
    torch.compiler.reset()
    compiled = torch.compile(function, backend=lambda graph, inputs: graphs.append(graph.graph) or graph)
    return [compiled(*arguments) for arguments in calls], graphs


def test_what_the_compiler_is_kept_from():
    @torch_private.outside_the_compiler
    def is_traced():
        return torch.compiler.is_dynamo_compiling()

    @torch_private.runs_while_tracing
    def once():
        return runs.append(None) or len(runs)

    def skipped(x):
        return (lambda: x.sin())()

    runs, x = [], torch.zeros(())
    torch_private.never_compile_on_its_own(skipped.__code__)
    assert traced(lambda x: x + is_traced(), [x])[0] == [0] and traced(lambda x: x + once(), [x], [x])[0] == [1, 1]
    assert not traced(skipped, [x])[1] and traced(lambda x: skipped(x), [x])[1]


def test_floats_stay_constants_and_a_marked_size_varies():
    with torch_private.exact_floats():
        _, graphs = traced(lambda x, factor: x * factor, *((torch.ones(2), factor) for factor in (0.1, 0.2, 0.3)))
    assert [len(graph.find_nodes(op="placeholder")) for graph in graphs] == [1, 1, 1]
    torch_private.mark_as_varying(marked := torch.ones(3, 2), 0)
    assert len(traced(lambda x: x.sin(), [marked], [torch.ones(4, 2)])[1]) == 1


def test_an_input_can_be_retyped_and_the_compiled_function_is_known():
    def backend(graph, inputs):
        (node,) = graph.graph.find_nodes(op="placeholder")
        assert torch_private.example_value(node).shape == (2,)
        example = torch_private.retype_input(node, inputs[0], torch.bfloat16)
        assert torch_private.example_value(node) is example and example.requires_grad
        compiled = torch._dynamo.lookup_backend("aot_eager")(graph, [example])
        return lambda x: compiled(x.bfloat16())

    result = torch.compile(lambda x: x.sin(), backend=backend)(torch.ones(2, requires_grad=True))
    assert result.dtype == torch.bfloat16 and torch_private.is_compiled_function(
        torch_private.function_of(result.grad_fn)
    )


def test_custom_functions_are_intercepted(patcher):
    class Double(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: 2 * x)

    def around(cls, apply, args, kwargs):
        return seen.append(cls) or apply(*args, **kwargs)

    x, seen, bound_earlier = torch.ones(1, requires_grad=True), [], Double.apply
    reaches_earlier = torch_private.intercept_custom_functions(patcher, around)
    result = bound_earlier(Double.apply(x))
    assert result == 4 and seen == [Double] * (1 + reaches_earlier)
    assert torch_private.function_of(result.grad_fn) is Double and not torch_private.is_compiled_function(Double)


def test_recomputation_is_intercepted(patcher):
    x, seen = torch.zeros(1, requires_grad=True), []
    torch_private.intercept_recomputation(
        patcher, lambda run: seen.append("wrapped") or (lambda *args: seen.append("run") or run(*args))
    )
    result = checkpoint(torch.sin, x, use_reentrant=False)
    assert seen == ["wrapped"]
    result.backward()
    assert seen == ["wrapped", "run"] and x.grad == 1


def test_leaves_and_callbacks_of_a_backward_pass():
    x, seen = torch.ones(1, requires_grad=True), []
    node = (y := 2 * x).grad_fn
    assert torch_private.leaf_of(node.next_functions[0][0]) is x
    assert torch_private.leaf_of(node) is torch_private.function_of(node) is None
    y.register_hook(lambda _: torch_private.after_this_backward(lambda: seen.append(x.grad.item())))
    y.backward()
    assert seen == [2] and not torch_private.has_gradient_hooks(x) and torch_private.has_gradient_hooks(x, y)
    x.register_post_accumulate_grad_hook(print)
    assert torch_private.has_gradient_hooks(x)


def test_storages_and_versions():
    weight, sparse = torch.ones(4), torch.ones(2).to_sparse()
    assert torch_private.base_of(weight[1:][1:]) is torch_private.base_of(weight) is weight
    keys = list(map(torch_private.storage_key, [weight, weight.detach()[1:], weight.clone(), sparse]))
    assert keys[0] == keys[1] and len(set(keys)) == 3
    torch_private.without_version(weight).add_(1)
    assert weight[0] == 2 and torch_private.version_of(weight) == 0
    assert list(torch_private.versions_of_weights([weight.add_(1)])) == [torch_private.version_of(weight)] == [1]
    with torch.inference_mode():
        assert torch_private.version_of(torch.ones(1).add_(1)) == 0
    torch_private.stored_values(doubled := torch.cat([sparse]) + sparse).mul_(3)
    assert doubled.to_dense().tolist() == [6, 6]


def test_the_functions_of_torchs_that_act_are_known():
    lazy, cuda = nn.UninitializedParameter.materialize, torch.cuda
    lasting = [torch.autograd.backward, torch.save, torch.random.manual_seed, lazy]
    for function in [*lasting, torch.Tensor.register_hook, cuda.synchronize, cuda.Stream.synchronize]:
        assert torch_private.action_of(inspect.unwrap(function).__code__)[1] == (function in lasting), function
    assert torch_private.action_of(nn.Linear.forward.__code__) is None


def test_a_wrapped_step_runs_between_its_hooks_and_may_unscale(patcher):
    class Still(torch.optim.SGD):
        def step(self):
            seen.append(("step", float(getattr(self, "grad_scale", 1))))

    seen, weight, scaler = [], nn.Parameter(torch.ones(1)), torch.amp.GradScaler("cpu", init_scale=4)
    (optimizer := Still([weight])).register_step_pre_hook(lambda *_: seen.append("hook"))
    torch_private.wrap_step(patcher, Still, lambda step: lambda self: seen.append("wrapper") or step(self))
    Still([weight])  # torch would add its hooks again
    torch_private.let_step_unscale(optimizer)
    scaler.scale(weight.sum()).backward()
    scaler.step(optimizer)
    assert seen == ["hook", "wrapper", ("step", 4)] and weight.grad == 4


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
def test_torchs_fused_adam_takes_the_optimizers_step(kind, device):
    twin = (weight := torch.randn(5, device=device)).clone()
    twin.grad, moments = torch.randn_like(twin), [[torch.zeros_like(twin)] for _ in range(2)]
    optimizer = kind([twin], lr=0.1, weight_decay=0.5)
    for step in (1, 2):
        settings = AdamSettings(step, 0.1, 0.9, 0.999, 1e-8, 0.5, kind is torch.optim.AdamW)
        torch_private.fused_adam_(AdamBatch(settings, [weight], [twin.grad], *moments))
        optimizer.step()
    torch.testing.assert_close(weight, twin)
    assert torch_private.version_of(weight) >= 2


def test_rebinding_swaps_the_memory_and_shape_of_a_tensor():
    tensor, memory = torch.zeros(2), torch.ones(3)
    torch_private.rebind(tensor, memory)
    assert (tensor.data_ptr(), tensor.shape) == (memory.data_ptr(), (3,))
    assert torch_private.has_storage(tensor) and not torch_private.has_storage(tensor.to_sparse())
    assert torch_private.tree_map(len, [tensor, {"key": memory}]) == [3, {"key": 3}]


@pytest.mark.parametrize("name", torch_private.GRADIENT_ATTRIBUTES)
def test_each_name_leads_to_the_gradient(name):
    weight = nn.Parameter(torch.ones(1))
    weight.sum().backward()
    assert getattr(weight, name) is weight.grad


class Seeing(torch_private.DispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.append(op.overloadpacket.__name__)
        return op(*args, **kwargs or {})


@pytest.mark.gpu
def test_a_copy_of_python_numbers_to_the_gpu_can_be_seen():
    with Seeing() as seeing:
        with torch_private.visible_uploads():
            torch.tensor([1, 2], device="cuda")
        torch.tensor([1, 2], device="cuda")
    assert seeing.names == ["lift_fresh", "_to_copy", "lift_fresh"]


def test_a_dispatch_mode_can_be_paused():
    with Seeing() as seeing:
        with torch_private.without_dispatch_mode():
            torch.ones(1)
        torch.zeros(1)
    assert seeing.names == ["zeros"]


def test_a_distribution_reads_its_check_straight_after_making_it():
    with Seeing() as seeing:
        torch.distributions.Exponential(torch.ones(2), validate_args=True)
    assert seeing.names[-2:] == [torch_private.ARGUMENT_CHECK, "_local_scalar_dense"]


@pytest.mark.parametrize("layer", [nn.TransformerEncoderLayer, type("Own", (nn.TransformerEncoderLayer,), {})])
def test_the_causal_test_is_skipped_for_stock_layers(layer):
    encoder = nn.TransformerEncoder(layer(4, 2, 4, dropout=0.0, batch_first=True), 1)
    x, mask = torch.randn(2, 3, 4), nn.Transformer.generate_square_subsequent_mask(3)
    expected = encoder(x, mask)
    with contextlib.ExitStack() as undo, Seeing() as seeing:
        torch_private.intercept_causal_test(Patcher(undo), lambda: True)
        found = encoder(x, mask)
    torch.testing.assert_close(found, expected)
    assert ("_local_scalar_dense" in seeing.names) == (layer is not nn.TransformerEncoderLayer)


def test_compiled_code_can_warn():
    def warning(x):
        warnings.warn("the masks differ in type", stacklevel=2)
        return x + 1

    with torch_private.warnings_afterwards(), pytest.warns(UserWarning, match="masks differ"):
        assert torch.compile(warning, backend="eager", fullgraph=True)(torch.ones(())) == 2


def test_the_compilers_own_code_counts_as_compiling():
    seen = []
    torch.compile(lambda x: x + 1, backend=lambda graph, _: seen.append(torch_private.is_being_compiled()) or graph)(
        torch.ones(1)
    )
    assert seen == [True] and not torch_private.is_being_compiled()
