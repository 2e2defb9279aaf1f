"""CUDA graphs on a CPU: a capture records the ops, and a replay runs them again on the same memory.

That shows whether the right things are captured, copied and handed on. Streams and memory pools need a real GPU.
Every tensor counts as being on the GPU, except single numbers that were made without a device and never moved.
"""

import contextlib
import functools
import threading
import types
import warnings

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

__name__ = "torch.emulated_graphs"  # it stands for torch's own code, which the runtime does not watch
_on_host, _making = WeakIdKeyDictionary(), threading.local()


class Graph(TorchDispatchMode):
    capturing = False

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def capture_begin(self, *args, **kwargs):
        self.ops, self.overwritten, self.random_state = [], [], torch.get_rng_state()
        Graph.capturing = True
        self.__enter__()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op.overloadpacket.__name__ in ("_local_scalar_dense", "nonzero") and args[0].is_cuda:
            raise RuntimeError("called a synchronizing operation")
        for place, formal in enumerate(op._schema.arguments):
            if (formal.alias_info and formal.alias_info.is_write) or formal.name.startswith("running"):
                written = tree_leaves(args[place] if place < len(args) else kwargs.get(formal.name))
                self.overwritten += [
                    (_alias(tensor), _alias(tensor).clone()) for tensor in written if tensor is not None
                ]
        result = op(*args, **kwargs)
        if "empty" not in op.overloadpacket.__name__:  # no kernel runs for it
            self.ops.append((op, *tree_map_only(torch.Tensor, _as_captured, (args, kwargs, result))))
        return result

    def capture_end(self):
        """A real capture runs nothing."""
        self.__exit__(None, None, None)
        Graph.capturing = False
        if not self.ops:
            warnings.warn("The CUDA Graph is empty.", stacklevel=1)
        torch.set_rng_state(self.random_state)
        for tensor, before in reversed(self.overwritten):
            tensor.copy_(before)

    def replay(self):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for op, args, kwargs, result in self.ops:
                for old, new in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs)), strict=True):
                    if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)


def _alias(tensor):
    return torch._C.TensorBase.data.__get__(tensor)


def _as_captured(tensor):
    """A kernel is given a host number's value, and a GPU tensor's address."""
    return _alias(tensor) if tensor.is_cuda else _alias(tensor).clone()


def _making_on_host(make):
    @functools.wraps(make)
    def call(*args, **kwargs):
        if torch.compiler.is_compiling() or kwargs.get("device") is not None:
            return make(*args, **kwargs)
        _making.now = True
        try:
            made = make(*args, **kwargs)
        finally:
            _making.now = False
        if made.dim() == 0:
            _on_host[made] = True
        return made

    return call


def _moving(apply):
    def call(module, *args, **kwargs):
        for tensor in (*module.buffers(recurse=False), *module.parameters(recurse=False)):
            _on_host.pop(tensor, None)
        return apply(module, *args, **kwargs)

    return call


def _is_cuda(tensor):
    return not getattr(_making, "now", False) and tensor not in _on_host


def install(monkeypatch):
    replacements = {
        "CUDAGraph": Graph,
        "is_current_stream_capturing": lambda: Graph.capturing,
        "get_rng_state": lambda *_: torch.get_rng_state(),
        "set_rng_state": lambda state, *_: torch.set_rng_state(state),
        "current_stream": lambda *_: types.SimpleNamespace(synchronize=tuple, record_event=tuple),
        "mem_get_info": lambda: (1, 1),
        **dict.fromkeys(("stream", "device"), lambda *_: contextlib.nullcontext()),
        "Stream": type("Stream", (), {"__init__": lambda *_: None}),  # libraries name it in annotations
        **dict.fromkeys(("graph_pool_handle", "synchronize"), lambda *_: 1),
        **dict.fromkeys(("get_sync_debug_mode", "set_sync_debug_mode"), lambda *_: 0),
    }
    for name, replacement in replacements.items():
        monkeypatch.setattr(torch.cuda, name, replacement)
    for name in ("tensor", "rand", "randn", "randint"):
        monkeypatch.setattr(torch, name, _making_on_host(getattr(torch, name)))
    monkeypatch.setattr(torch.nn.Module, "_apply", _moving(torch.nn.Module._apply))
    monkeypatch.setattr(torch.Tensor, "is_cuda", property(_is_cuda), raising=False)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)  # Triton's interpreter goes round the dispatcher
