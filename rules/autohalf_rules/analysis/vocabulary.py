"""The names of torch's ops and modules, known without importing torch. tests/rules keeps the list complete."""

from pathlib import Path

_NAMES = Path(__file__).with_name("torch_names.txt").read_text(encoding="ascii").split()

OPS = frozenset(name for name in _NAMES if not name[0].isupper())
MODULE_CLASSES = frozenset(name for name in _NAMES if name[0].isupper())

_LIBRARY_METHODS = """
    parameters named_parameters buffers named_buffers modules named_modules children named_children train eval apply
    state_dict load_state_dict zero_grad step register_buffer register_forward_hook save_pretrained get_last_lr
    sample rsample log_prob entropy flatten_parameters reset_parameters astype write flush close scale get_scale
"""

# Methods of tensors, containers, strings, optimizers, scalers and distributions, and those of modules that run nothing.
PLAIN_METHODS = OPS.union(
    [f"{name}_" for name in OPS], _LIBRARY_METHODS.split(), *(dir(kind) for kind in (list, dict, set, str))
)
