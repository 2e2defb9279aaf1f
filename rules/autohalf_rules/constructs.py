"""What each of the runtime's names stands for in a converted script.

A name that is not listed here is a wrapper: `autohalf.NAME(value, ...)` stands where `value` stood.
"""

# `autohalf.backward(loss, ...)` was `loss.backward(...)`.
METHODS = {"backward": "backward", "zero_grad": "zero_grad", "async_item": "item"}
# These are called in place of one of torch's functions, with its arguments.
FUNCTIONS = {
    "grad": "torch.autograd.grad",
    "backward_all": "torch.autograd.backward",
    "clip_grad_norm_": "torch.nn.utils.clip_grad_norm_",
}
_DECORATORS = ("layer_norm", "rms_norm", "whole_step", "graphed", "grad_norm")
_STATEMENTS = ("autocast", "configure", "sync_items")
# No rule writes these, so they are the user's own.
HAND_WRITTEN = ("attach", "inference_state_dict", "report", "reset")

_OTHERS = frozenset([*METHODS, *FUNCTIONS, *_DECORATORS, *_STATEMENTS, *HAND_WRITTEN])


def is_wrapper(name: str) -> bool:
    return name not in _OTHERS
