"""Learns about the models that a script calls in its first step, and rounds their weights if the plan says so."""

import os
from collections.abc import Callable

import torch
from torch import Tensor, nn

from ...common.after_import import after_import, patch
from ...runtime.casting.lists import live_modules
from ...runtime.core import torch_private
from ...runtime.core.batch_statistics import is_batch_norm
from ...runtime.core.state import runtime
from ..measurement import Measurement
from .frames import stack
from .traits.batch_size import Sizes, batch_size, is_sequence_first

DTYPE_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16"}
FEW_CALLS = 4
_CHECKPOINTING = os.path.join("torch", "utils", "checkpoint.py")


class Models:
    def __init__(self, found: Measurement, *, disturb: bool, before_forward: Callable[[], None]) -> None:
        self._found, self._disturb, self._before_forward = found, disturb, before_forward
        self._has_reseeded = False
        self._disturbed: set[int] = set()
        self._traced: set[tuple] = set()
        self._live: list[nn.Module] = []
        self._input: Sizes = ()  # of the first model
        self._sequence: Sizes = ()  # the input of the first layer that expects the sequence before the batch
        self.weight_names: dict[int, str] = {}
        self.device_type = ""
        self._hook = nn.modules.module.register_module_forward_pre_hook(self._new_hook())
        self._is_watching, self._eager_calls = True, 0
        patch(torch_private, "global_hooks", self._without_ours)

    def _without_ours(self, original: Callable[[], tuple[dict, ...]]) -> tuple[dict, ...]:
        """The runtime would refuse graphs for good to a model that is called often in the first step."""
        return tuple(hooks for hooks in original() if hooks.keys() != {self._hook.id})

    def stop_watching(self) -> None:
        """Taking the hook away has compiled code traced again. Where few calls would still meet it, it stays."""
        if not self._is_watching:
            return
        self._is_watching = False
        if not self._found.is_compiled or runtime.recipe or self._eager_calls > FEW_CALLS:
            self._hook.remove()
        self._live.clear()
        self._found.batch_size = batch_size(self._input, self._sequence, self._found)

    def _new_hook(self) -> Callable[[nn.Module, tuple], None]:
        """It must not break a graph: a model that the script compiles would stay in pieces for the whole run."""
        see = self._see

        def while_tracing(kind: type, first: int | None, second: int | None) -> bool:
            self._found.is_compiled = True
            if self._is_watching:
                self._see_all_of(kind, () if first is None else (first,) if second is None else (first, second))
            return True

        def hook(module: nn.Module, args: tuple) -> None:
            tensors = [arg for arg in args if isinstance(arg, Tensor) and arg.dim()]
            sizes = [tensors[0].size(0)] if tensors else []
            sizes += [tensors[0].size(1)] if tensors and tensors[0].dim() > 1 and not tensors[0].is_nested else []
            if torch.compiler.is_compiling():
                is_static = torch.fx.experimental.symbolic_shapes.has_static_value
                known = [size if is_static(size) else None for size in sizes] + [None, None]
                while_tracing(type(module), known[0], known[1])
            elif self._is_watching:
                self._eager_calls += 1
                see(module, tuple(map(int, sizes)))

        def hide_from_the_compiler(_: object) -> None:
            nonlocal see
            see = torch.compiler.disable(see)
            torch.compiler.assume_constant_result(while_tracing)  # called for real, and nothing of it is in the graph
            torch_private.never_compile_on_its_own(hook.__code__)

        after_import(torch_private.COMPILER_PACKAGE, hide_from_the_compiler)
        return hook

    def _see_all_of(self, kind: type, sizes: Sizes) -> None:
        """Asking the compiler which module it means would tie its code to that one."""
        if (key := (kind, torch.is_grad_enabled(), not sizes)) in self._traced:
            return
        self._traced.add(key)
        if kind not in map(type, self._live):
            self._live = live_modules()
        of_this_kind = [module for module in self._live if type(module) is kind]
        for module in sorted(of_this_kind, key=lambda module: len(list(module.modules())), reverse=True):
            self._see(module, sizes)

    def _see(self, module: nn.Module, sizes: Sizes) -> None:
        found, first_weight = self._found, next(module.parameters(), None)
        self._before_forward()
        if id(first_weight) not in self.weight_names:
            self.weight_names |= {id(weight): name for name, weight in module.named_parameters()}
        found.has_convolutions |= isinstance(module, nn.Conv2d | nn.Conv3d | nn.ConvTranspose2d)
        found.has_embeddings |= isinstance(module, nn.Embedding)
        found.has_batch_statistics |= module.training and is_batch_norm(module)
        if first_weight is not None:
            self._note_arithmetic(module, first_weight)
        if torch.is_grad_enabled() and not self._sequence and is_sequence_first(module):
            self._sequence = sizes
        if torch.is_grad_enabled() and not self._input and first_weight is not None:
            layers = [path for path, part in module.named_modules() if isinstance(part, nn.Linear | nn.Conv2d)]
            self._input, found.last_layer = sizes, found.last_layer or (layers[-1] if layers else None)
            found.batch_size = sizes[0] if sizes else None  # for a run that fails within its first step
        if self._disturb and first_weight is not None:
            self._round_weights(module)

    def _note_arithmetic(self, module: nn.Module, weight: Tensor) -> None:
        found, device = self._found, weight.device.type
        self.device_type = device if self.device_type in ("", "cpu") else self.device_type
        if not found.has_checkpointing and module.training:
            found.has_checkpointing = getattr(module, "gradient_checkpointing", False) is True or any(
                frame.f_code.co_filename.endswith(_CHECKPOINTING) for frame in stack()
            )
        if not found.own_dtype and (torch.is_grad_enabled() or found.has_checkpointing):
            is_autocast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
            found.own_dtype = DTYPE_NAMES.get(torch.get_autocast_dtype(device) if is_autocast else weight.dtype, "")

    def _round_weights(self, module: nn.Module) -> None:
        if not self._has_reseeded and torch.cuda.is_initialized():
            self._has_reseeded = True
            torch.cuda.manual_seed(1)  # fused dropout draws other masks in 16 bits
        for weight in module.parameters(recurse=False):
            is_trained = weight.is_floating_point() and weight.requires_grad
            if is_trained and id(weight) not in self._disturbed and not nn.parameter.is_lazy(weight):
                self._disturbed.add(id(weight))
                weight.data.copy_(weight.data.bfloat16())
