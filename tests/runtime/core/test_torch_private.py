"""What the runtime assumes of torch's private API, beyond what the other tests show through its behaviour."""

import contextlib
import inspect
import itertools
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


@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"])
def test_hooks_are_seen(kind):
    assert not torch_private.has_hooks(module := nn.ReLU())
    getattr(module, f"register_{kind}")(lambda *_: None)
    assert torch_private.has_hooks(module) and torch_private.has_output_hooks(module) == (kind == "forward_hook")


def test_accumulation_hooks_are_seen():
    assert not torch_private.has_accumulation_hooks(weight := nn.Parameter(torch.ones(1)))
    weight.register_post_accumulate_grad_hook(print)
    assert torch_private.has_accumulation_hooks(weight)


def test_compiled_modules_and_replicas_are_told_apart():
    assert not torch_private.is_compiled(module := nn.ReLU()) and not torch_private.is_replica(module)
    assert torch_private.is_compiled(torch.compile(module)) and torch_private.is_replica(
        module._replicate_for_data_parallel()
    )
    module.compile()
    assert torch_private.is_compiled(module)


def test_multi_tensor_ops(device):
    tensors = [torch.tensor([2.0, 4.0], device=device)]
    assert not torch_private.unscale_(tensors, 0.5)
    torch_private.multiply_(copies := torch_private.copies(tensors), 3)
    assert tensors[0].tolist() == [1, 2] and copies[0].tolist() == [3, 6]
    torch_private.copy_(tensors, [copies[0] / 0])
    assert torch_private.unscale_(tensors, 0.5)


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


def test_the_op_of_sync_batch_norm_takes_its_operands_in_our_order(monkeypatch):
    op, ours = (
        nn.modules._functions.SyncBatchNorm,
        ["input", "weight", "bias", "running_mean", "running_var", "eps", "momentum"],
    )
    monkeypatch.setattr(op, "apply", lambda *given: inspect.signature(op.forward).bind(None, *given).arguments)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    found = torch_private.sync_batch_norm(*ours)
    assert [found[name] for name in ours] == ours and found["world_size"] == 2


@pytest.mark.gpu
def test_the_driver_counts_the_cards():
    assert torch_private.cards_of_the_driver() == torch.cuda.device_count()


def test_the_compiler_lives_in_its_package():
    assert type(torch.compile(nn.Linear(2, 2))).__module__.startswith(f"{torch_private.COMPILER_PACKAGE}.")


@pytest.fixture
def patcher():
    with contextlib.ExitStack() as undo:
        yield Patcher(undo)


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


def test_where_a_module_keeps_things():
    layer = nn.BatchNorm1d(2)
    parameters, buffers, children = (vars(layer)[name] for name in torch_private.MODULE_TABLES)
    layer.child, layer.note = nn.ReLU(), 1
    assert parameters is torch_private.parameter_table(layer) and list(parameters) == ["weight", "bias"]
    assert "running_mean" in buffers and list(children) == ["child"]
    stores = {name: store[name] for store, name in torch_private.attribute_stores(layer)}
    assert stores["note"] == 1 and stores["running_mean"] is layer.running_mean and "_modules" not in stores


def test_hooks_of_one_module_and_of_all(patcher):
    (layer := nn.ReLU()).register_full_backward_hook(print)
    layer.register_full_backward_pre_hook(repr)
    assert [list(hooks.values()) for hooks in torch_private.backward_hooks(layer)] == [[print], [repr]]
    assert torch_private.has_own_hooks(layer) and not any(torch_private.global_hooks())
    patcher.hook(nn.modules.module.register_module_forward_pre_hook(print))
    assert torch_private.has_hooks(other := nn.ReLU()) and not torch_private.has_own_hooks(other)


def test_an_rnn_follows_swapped_weights_without_moving_them(device):
    layer = nn.GRU(2, 2).to(device)
    before, table = [vars(layer)[name] for name in torch_private.FLAT_WEIGHTS], torch_private.parameter_table(layer)
    originals = dict(table)
    table.update({name: nn.Parameter(weight.detach()) for name, weight in originals.items()})
    with torch_private.following_its_weights(layer):
        layer(torch.ones(1, 2, device=device))[0].sum().backward()
    assert all(table[name].grad is not None and table[name].data_ptr() == w.data_ptr() for name, w in originals.items())
    assert all(vars(layer)[name] is old for name, old in zip(torch_private.FLAT_WEIGHTS, before, strict=True))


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


def test_a_grad_scalers_unscaling_can_be_wrapped(patcher):
    def unscale(plain, optimizer, factor, found_inf):
        assert factor == 0.25 and not plain()[factor.device]
        return {factor.device: found_inf.fill_(1)}

    torch_private.wrap_unscaling(patcher, unscale)
    weight, scaler = nn.Parameter(torch.ones(1)), torch.amp.GradScaler("cpu", init_scale=4)
    scaler.scale(weight.sum()).backward()
    scaler.step(torch.optim.SGD([weight]))
    scaler.update()
    assert weight == 1 and weight.grad == 1 and torch_private.loss_scale_of(scaler) == 2


def test_the_depth_of_autocast_counts_blocks_that_are_off():
    with torch.autocast("cpu"), torch.autocast("cpu", enabled=False):
        with torch_private.at_autocast_depth(1):
            assert torch_private.autocast_depth() == 1
        assert torch_private.autocast_depth() == 2
    assert torch_private.autocast_depth() == 0


def test_sums_and_casts_of_many_tensors(device):
    torch_private.add_(sums := [torch.ones(2, 3, device=device).t()], [torch.ones(3, 2, device=device)])
    (cast,) = torch_private.cast_all(sums, torch.bfloat16)
    assert (cast == 2).all() and (cast.dtype, cast.stride()) == (torch.bfloat16, (1, 3))
    assert torch_private.cast_all([], torch.bfloat16) == torch_private.copies([]) == [] and not torch_private.add_(
        [], []
    )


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


def test_hooks_on_saved_tensors_and_on_inputs_are_seen():
    with torch.autograd.graph.save_on_cpu():
        assert torch_private.has_saved_tensor_hooks()
    layer = nn.BatchNorm1d(2)
    assert not torch_private.has_saved_tensor_hooks() and not torch_private.has_input_hooks(layer)
    layer.register_forward_pre_hook(print)
    assert torch_private.has_input_hooks(layer) and torch_private.buffer_table(layer) == dict(layer.named_buffers())


@pytest.mark.parametrize("name", torch_private.GRADIENT_ATTRIBUTES)
def test_each_name_leads_to_the_gradient(name):
    weight = nn.Parameter(torch.ones(1))
    weight.sum().backward()
    assert getattr(weight, name) is weight.grad


def test_amp_decorators_are_seen():
    class Plain(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x)

    class Decorated(torch.autograd.Function):
        forward = staticmethod(torch.amp.custom_fwd(Plain.forward, device_type="cuda"))

    assert torch_private.has_custom_fwd(Decorated) and not torch_private.has_custom_fwd(Plain)
    forward = torch.no_grad()(torch.autocast("cpu", torch.float16)(nn.Tanh().forward))
    assert [torch_private.autocast_around(forward, kind) for kind in ("cpu", "cuda")] == [torch.float16, None]
    assert torch_private.autocast_around(torch.autocast("cpu", enabled=False)(len), "cpu") is None


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_scripts_compiled_modules_are_seen(mode):
    wrapped = torch.compile(plain := nn.Sequential(), mode=mode)
    (in_place := nn.Tanh()).compile(mode=mode)
    assert [torch_private.before_compiling(module) for module in (wrapped, in_place)] == [plain, in_place]
    assert set(map(torch_private.compiles_to_cuda_graphs, (wrapped, in_place))) == {mode == "reduce-overhead"}


def test_checkpoints_are_intercepted_under_any_name():
    x = torch.ones(1, requires_grad=True)
    with contextlib.ExitStack() as undo:
        torch_private.intercept_checkpoints(Patcher(undo), lambda plain, *args, **options: -plain(*args, **options))
        assert checkpoint(torch.square, x, use_reentrant=False) == -1
    assert checkpoint(torch.square, x, use_reentrant=False) == 1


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


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_each_rnn_calls_its_op_through_the_interception(kind):
    seen = []
    with contextlib.ExitStack() as undo:
        torch_private.intercept_rnns(Patcher(undo), lambda op, *args: seen.append(args[3:6]) or op(*args), lambda: True)
        kind(2, 2, 3, dropout=0.5)(torch.ones(4, 1, 2))
    assert seen == [(True, 3, 0.5)]


def test_compiled_code_can_warn():
    def warning(x):
        warnings.warn("the masks differ in type", stacklevel=2)
        return x + 1

    with torch_private.warnings_afterwards(), pytest.warns(UserWarning, match="masks differ"):
        assert torch.compile(warning, backend="eager", fullgraph=True)(torch.ones(())) == 2


def test_the_check_of_forms_passes_until_one_changes():
    weights = [nn.Parameter(torch.ones(2, 2)), torch.ones(3)]
    check = torch_private.check_of_forms(weights)
    assert check(*weights)
    weights[0].requires_grad_(False)
    assert not check(*weights)


def test_parameters_are_listed_as_torch_lists_them():
    class Hiding(nn.Sequential):
        def named_parameters(self, *args, **kwargs):
            return itertools.islice(super().named_parameters(*args, **kwargs), 1)

    shared, tied = nn.Linear(1, 1, bias=False), nn.Linear(1, 1)
    tied.weight = shared.weight
    model = nn.Sequential(nn.Sequential(nn.LayerNorm(1), shared), nn.Sequential(), tied, shared)
    model.add_module("absent", None)
    for make in (model.parameters, lambda: model.parameters(recurse=False), Hiding(model).parameters):
        assert list(map(id, torch_private.listed(given := make()))) == list(map(id, make())) and not list(given)
    next(started := model.parameters())
    assert len(torch_private.listed(started)) == 3


def test_a_modules_tables_have_these_names():
    assert {*torch_private.HOOK_TABLES, *torch_private.IDLE_TABLES} <= set(vars(nn.Module()))


def test_an_autocast_block_that_was_never_left_is_forgotten():
    restore = torch_private.thread_settings()
    torch_private.set_autocast_depth(2)
    assert torch_private.autocast_depth() == 2
    restore()
    assert torch_private.autocast_depth() == 0


def test_only_new_hooks_are_wrapped():
    module, seen = nn.ReLU(), []
    module.register_forward_hook(lambda *_: seen.append("old"))
    with torch_private.wrapping_new_hooks(module, lambda hook: lambda *_: seen.append("wrapped")):
        module.register_forward_pre_hook(print)
        module.register_forward_hook(print)
    module(torch.ones(1))
    assert seen == ["wrapped", "old", "wrapped"]


def test_the_compilers_own_code_counts_as_compiling():
    seen = []
    torch.compile(lambda x: x + 1, backend=lambda graph, _: seen.append(torch_private.is_being_compiled()) or graph)(
        torch.ones(1)
    )
    assert seen == [True] and not torch_private.is_being_compiled()
