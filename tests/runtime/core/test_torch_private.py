"""What the runtime assumes of torch's private API, beyond what the other tests show through its behaviour."""

import re

import pytest
import torch
from torch import nn

from autohalf.runtime.core import torch_private
from helpers import ROOT


def test_private_torch_names_are_used_in_one_place():
    sources = [*(ROOT / "autohalf").rglob("*.py"), *(ROOT / "kernels").rglob("*.py")]
    assert {path.name for path in sources if re.search(r"\btorch(\.\w+)*\._[a-zA-Z]", path.read_text())} == {
        "torch_private.py"
    }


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


def test_several_tensors_are_summed_over_ranks_in_place():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        torch_private.sum_over_ranks_(tensors := [torch.ones(2, 3), torch.full((), 2.0)])
    finally:
        torch.distributed.destroy_process_group()
    assert [tensor.sum() for tensor in tensors] == [6, 2]


def test_the_compiler_lives_in_its_package():
    assert type(torch.compile(nn.Linear(2, 2))).__module__.startswith(f"{torch_private.COMPILER_PACKAGE}.")
