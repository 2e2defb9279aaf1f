"""CUDA graphs on a CPU: a capture records the ops, and a replay runs them again on the same memory.

That shows whether the right things are captured, copied and handed on. Streams and memory pools need a real GPU.
"""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


class Graph(TorchDispatchMode):
    capturing = False

    def capture_begin(self, *args, **kwargs):
        self.ops, self.overwritten, self.random_state = [], [], torch.get_rng_state()
        Graph.capturing = True
        self.__enter__()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op.overloadpacket.__name__ in ("_local_scalar_dense", "nonzero"):
            raise RuntimeError("called a synchronizing operation")
        for place, formal in enumerate(op._schema.arguments):
            if (formal.alias_info and formal.alias_info.is_write) or formal.name.startswith("running"):
                written = tree_leaves(args[place] if place < len(args) else kwargs.get(formal.name))
                self.overwritten += [(tensor.data, tensor.data.clone()) for tensor in written if tensor is not None]
        result = op(*args, **kwargs)
        self.ops.append((op, *tree_map_only(torch.Tensor, lambda tensor: tensor.data, (args, kwargs, result))))
        return result

    def capture_end(self):
        """A real capture runs nothing."""
        self.__exit__(None, None, None)
        Graph.capturing = False
        torch.set_rng_state(self.random_state)
        for tensor, before in reversed(self.overwritten):
            tensor.copy_(before)

    def replay(self):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for op, args, kwargs, result in self.ops:
                for old, new in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs)), strict=True):
                    if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)


def install(monkeypatch):
    replacements = {
        "CUDAGraph": Graph,
        "is_current_stream_capturing": lambda: Graph.capturing,
        "get_rng_state": lambda *_: torch.get_rng_state(),
        "set_rng_state": lambda state, *_: torch.set_rng_state(state),
        "mem_get_info": lambda: (1, 1),
        **dict.fromkeys(("stream", "device"), lambda *_: contextlib.nullcontext()),
        **dict.fromkeys(("Stream", "graph_pool_handle", "synchronize"), lambda *_: 1),
        **dict.fromkeys(("get_sync_debug_mode", "set_sync_debug_mode"), lambda *_: 0),
    }
    for name, replacement in replacements.items():
        monkeypatch.setattr(torch.cuda, name, replacement)
    monkeypatch.setattr(torch.Tensor, "is_cuda", property(lambda _: True), raising=False)
    # Triton's interpreter goes round the dispatcher, and these two would take the "GPU's" state for the host's.
    monkeypatch.delenv("TRITON_INTERPRET")
    monkeypatch.setattr("autohalf.runtime.executors.cuda_graph._host_random_state", list)
    monkeypatch.setattr("autohalf.runtime.python_state.snapshot.Snapshot._current_measures", lambda _: [])
