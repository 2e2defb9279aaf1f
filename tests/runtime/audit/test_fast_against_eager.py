import weakref

import torch
from torch import nn

from autohalf.runtime.audit import fast_against_eager
from autohalf.runtime.regions.call import Call


def test_the_results_are_freed_before_their_gradient_is_made():
    layer, x, were_alive = nn.Linear(4, 3), torch.randn(5, 4), []

    def run(call):
        logits = layer(x)
        memory = weakref.ref(logits.untyped_storage())
        logits.grad_fn.register_prehook(lambda _: were_alive.append(memory() is not None))
        return logits

    call = Call(layer, (layer,), (x,), {}, [layer], [], [])
    first, second = (fast_against_eager.with_gradients(run, call, {0}) for _ in range(2))
    assert were_alive == [False, False] and layer.bias.grad is None
    torch.testing.assert_close(first, second)
    assert len(set(first["gradient", "Linear.bias"].tolist())) == 3  # of noise, and not of the sum's ones
