"""Learns about the models that a script calls in its first step, and rounds their weights if the plan says so."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from ...common.after_import import after_import
from ...runtime.casting.lists import live_modules
from ...runtime.core import torch_private
from ...runtime.core.batch_statistics import is_batch_norm
from ..measurement import Measurement


class Models:
    def __init__(self, found: Measurement, *, disturb: bool, before_forward: Callable[[], None]) -> None:
        self._found, self._disturb, self._before_forward = found, disturb, before_forward
        self._has_reseeded = False
        self._disturbed: set[int] = set()
        self._traced: set[tuple] = set()
        self._live: list[nn.Module] = []
        self.weight_names: dict[int, str] = {}
        self._hook = nn.modules.module.register_module_forward_pre_hook(self._new_hook())

    def stop_watching(self) -> None:
        self._hook.remove()
        self._live.clear()

    def _new_hook(self) -> Callable[[nn.Module, tuple], None]:
        """It must not break a graph: a model that the script compiles would stay in pieces for the whole run."""
        see = self._see

        def while_tracing(kind: type, size: int | None) -> bool:
            self._see_all_of(kind, size)
            return True

        def hook(module: nn.Module, args: tuple) -> None:
            sizes = [arg.size(0) for arg in args if isinstance(arg, Tensor) and arg.dim()]
            if torch.compiler.is_compiling():
                is_known = len(sizes) > 0 and torch.fx.experimental.symbolic_shapes.has_static_value(sizes[0])
                while_tracing(type(module), sizes[0] if is_known else None)
            else:
                see(module, int(sizes[0]) if sizes else None)

        def hide_from_the_compiler(_: object) -> None:
            nonlocal see
            see = torch.compiler.disable(see)
            torch.compiler.assume_constant_result(while_tracing)  # called for real, and nothing of it is in the graph
            torch_private.never_compile_on_its_own(hook.__code__)

        after_import(torch_private.COMPILER_PACKAGE, hide_from_the_compiler)
        return hook

    def _see_all_of(self, kind: type, size: int | None) -> None:
        """Asking the compiler which module it means would tie its code to that one."""
        if (key := (kind, torch.is_grad_enabled(), size is None)) in self._traced:
            return
        self._traced.add(key)
        if kind not in map(type, self._live):
            self._live = live_modules()
        of_this_kind = [module for module in self._live if type(module) is kind]
        for module in sorted(of_this_kind, key=lambda module: len(list(module.modules())), reverse=True):
            self._see(module, size)

    def _see(self, module: nn.Module, size: int | None) -> None:
        found, first_weight = self._found, next(module.parameters(), None)
        self._before_forward()
        if id(first_weight) not in self.weight_names:
            self.weight_names |= {id(weight): name for name, weight in module.named_parameters()}
        found.has_convolutions |= isinstance(module, nn.Conv2d | nn.Conv3d | nn.ConvTranspose2d)
        found.has_batch_statistics |= module.training and is_batch_norm(module)
        if torch.is_grad_enabled() and found.batch_size is None and first_weight is not None:
            layers = [path for path, part in module.named_modules() if isinstance(part, nn.Linear | nn.Conv2d)]
            found.batch_size, found.last_layer = size, found.last_layer or (layers[-1] if layers else None)
        if self._disturb and first_weight is not None:
            self._round_weights(module)

    def _round_weights(self, module: nn.Module) -> None:
        if not self._has_reseeded and torch.cuda.is_initialized():
            self._has_reseeded = True
            torch.cuda.manual_seed(1)  # fused dropout draws other masks in 16 bits
        for weight in module.parameters(recurse=False):
            is_trained = weight.is_floating_point() and weight.requires_grad
            if is_trained and id(weight) not in self._disturbed and not nn.parameter.is_lazy(weight):
                self._disturbed.add(id(weight))
                weight.data.copy_(weight.data.bfloat16())
