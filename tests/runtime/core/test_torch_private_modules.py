"""What the runtime assumes of the private tables of a module: its parameters, buffers and hooks."""

import inspect
import itertools

import pytest
import torch
from torch import nn

from autohalf.runtime.core import torch_private


@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"])
def test_hooks_are_seen(kind):
    assert not torch_private.has_hooks(module := nn.ReLU())
    getattr(module, f"register_{kind}")(lambda *_: None)
    assert torch_private.has_hooks(module) and torch_private.has_output_hooks(module) == (kind == "forward_hook")


def test_compiled_modules_and_replicas_are_told_apart():
    assert not torch_private.is_compiled(module := nn.ReLU()) and not torch_private.is_replica(module)
    assert torch_private.is_compiled(torch.compile(module)) and torch_private.is_replica(
        module._replicate_for_data_parallel()
    )
    module.compile()
    assert torch_private.is_compiled(module)


def test_the_op_of_sync_batch_norm_takes_its_operands_in_our_order(monkeypatch):
    op, ours = (
        nn.modules._functions.SyncBatchNorm,
        ["input", "weight", "bias", "running_mean", "running_var", "eps", "momentum"],
    )
    monkeypatch.setattr(op, "apply", lambda *given: inspect.signature(op.forward).bind(None, *given).arguments)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    found = torch_private.sync_batch_norm(*ours)
    assert [found[name] for name in ours] == ours and found["world_size"] == 2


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


def test_hooks_on_saved_tensors_and_on_inputs_are_seen():
    with torch.autograd.graph.save_on_cpu():
        assert torch_private.has_saved_tensor_hooks()
    layer = nn.BatchNorm1d(2)
    assert not torch_private.has_saved_tensor_hooks() and not torch_private.has_input_hooks(layer)
    layer.register_forward_pre_hook(print)
    assert torch_private.has_input_hooks(layer) and torch_private.buffer_table(layer) == dict(layer.named_buffers())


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


def test_only_new_hooks_are_wrapped():
    module, seen = nn.ReLU(), []
    module.register_forward_hook(lambda *_: seen.append("old"))
    with torch_private.wrapping_new_hooks(module, lambda hook: lambda *_: seen.append("wrapped")):
        module.register_forward_pre_hook(print)
        module.register_forward_hook(print)
    module(torch.ones(1))
    assert seen == ["wrapped", "old", "wrapped"]
