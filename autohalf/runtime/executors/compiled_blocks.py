"""torch.compile over a model's repeated blocks or its large parts, each kind of which is compiled once."""

import collections
import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

from torch import nn

from ..core import activity, torch_private
from ..core.owned import ByObject
from ..core.refusals import FastPath, refuse
from ..core.thread_state import thread
from ..params.usage_profile import UsageProfile
from ..precision.checkpointing import RunsEagerly
from ..precision.model_pass import run_traced
from ..regions.call import Call
from ..regions.region import Executor, Region, Rest
from .compiled import Compiled, Compiling, parts_of, run_compiled
from .compiled_code import CompiledCode, NotCompiled

MAX_KINDS_OF_BLOCK = 16
SMALLEST_PART = 3  # in layers with weights. Entering compiled code costs the host more than fewer would save


class CompiledModel(Executor):
    """Chooses between compiling a model whole and by blocks, once its first passes have shown what it does."""

    path = FastPath.COMPILE

    def __init__(self, region: Region) -> None:
        super().__init__(region)
        self._whole, self._blocks = Compiled(region), CompiledBlocks(region)
        self._chosen: Compiling | None = None

    def run(self, call: Call, rest: Rest) -> Any:
        if self._chosen is None:
            if not call.models[0].part(UsageProfile).is_complete:  # both have to see how the script uses the results
                return self._whole.run(call, functools.partial(self._blocks.run, rest=rest))
            self._chosen = self._choose(call)
        if self._chosen is self._whole and self._whole.is_enabled:
            return self._whole.run(call, functools.partial(self._by_blocks, rest=rest))
        return self._by_blocks(call, rest)

    def _by_blocks(self, call: Call, rest: Rest) -> Any:
        """A line that torch.compile cannot follow, such as an augmentation's, leaves the model's parts to it."""
        if self._whole.is_untraceable and self._chosen is self._whole:
            self._chosen, self._blocks.copies_inputs = self._blocks, True
            self._blocks.is_enabled &= bool(blocks_of(call.modules[0]))
            if self._blocks.is_enabled:
                activity.note(f"the parts of {self.region.name} are compiled one by one")
        return self._blocks.run(call, rest) if self._chosen is self._blocks and self._blocks.is_enabled else rest(call)

    def _choose(self, call: Call) -> Compiling:
        name, by_blocks = self.region.name, call.models[0].recipe.compile == "blocks"
        if not repeated_blocks(call.modules[0]):
            if by_blocks:
                cause = "none is repeated, so it is compiled as a whole"
                refuse(self.path, f"the blocks of {name}", cause, quiet=not call.policies)
            return self._whole
        if not by_blocks and any(map(torch_private.has_hooks, parts_of(call))):
            refuse(self.path, f"the whole of {name}", "it has hooks, so its blocks are compiled instead")
            return self._blocks
        return self._blocks if by_blocks else self._whole


class CompiledBlocks(Compiling):
    """Offers each of a model's blocks as a region. Those of one kind share their compiled code."""

    def __init__(self, region: Region) -> None:
        super().__init__(region)
        self._offers: ByObject[Callable[..., Any]] | None = None
        self.is_waiting = True
        # Code that cannot be traced may edit a mask between two calls, which a compiled backward pass would read again.
        self.copies_inputs = False

    def _run_waiting(self, call: Call, rest: Rest) -> Any:
        return self._offering(call, rest, is_waiting=True)

    def _run_compiled(self, call: Call, rest: Rest) -> Any:
        return self._offering(call, rest, is_waiting=False)

    def _offering(self, call: Call, rest: Rest, *, is_waiting: bool) -> Any:
        if self._offers is None:
            self._offers = self._regions_of(call.modules[0])
        self.is_waiting = is_waiting
        with thread.having(block_regions=self._offers):
            return rest(call)

    def _regions_of(self, model: nn.Module) -> ByObject[Callable[..., Any]]:
        kinds: dict[tuple, list[nn.Module]] = {}
        for block in blocks_of(model):
            kinds.setdefault((type(block), *(weight.shape for weight in block.parameters())), []).append(block)
        offers: ByObject[Callable[..., Any]] = ByObject()
        for number, alike in enumerate(sorted(kinds.values(), key=len, reverse=True)):
            name = type(alike[0]).__name__
            if number >= MAX_KINDS_OF_BLOCK:
                refuse(self.path, name, f"only {MAX_KINDS_OF_BLOCK} kinds of block are compiled", quiet=True)
                continue
            region = Region(name, [functools.partial(_CompiledBlock, owner=self)], self.region.where)
            for block in alike:
                offers.set(block, _Offer(region))
        return offers


def _leave_to_checkpoint(*args: Any, **kwargs: Any) -> NoReturn:
    raise RunsEagerly


class _Offer:
    """Of one block to the region of its kind."""

    def __init__(self, region: Region) -> None:
        self._region, self._checkpoints_itself = region, False

    def __call__(self, block: nn.Module, eager: Any, args: tuple, kwargs: dict) -> Any:
        if self._checkpoints_itself and not thread.recomputing:
            return eager(*args, **kwargs)
        return self._run(block, block, eager, args, kwargs)

    def method(self, block: nn.Module, function: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
        """A checkpointed method is compiled in place of the block's whole call."""
        self._checkpoints_itself = True
        return self._run(block, function, function, args, kwargs)

    def _run(self, block: nn.Module, traced: Any, eager: Any, args: tuple, kwargs: dict) -> Any:
        policy, eager = thread.mode and thread.mode.policy, _leave_to_checkpoint if thread.recomputing else eager
        policies = [policy] if policy else []
        return self._region(Call(eager, (run_traced, policy, traced), args, kwargs, [block], [], policies))


class _CompiledBlock(Executor):
    path = FastPath.COMPILE

    def __init__(self, region: Region, owner: CompiledBlocks) -> None:
        super().__init__(region)
        self._owner, self._code = weakref.proxy(owner), CompiledCode(region.name)

    def run(self, call: Call, rest: Rest) -> Any:
        mode = thread.mode
        if self._owner.is_waiting:
            self._code.note_shapes(call)
            return rest(call)
        if mode and (mode.white or not mode.casting() or torch_private.innermost_mode() is not mode):
            return self.skip("it is on a list or in fp32, or runs under another mode", call, rest)
        if mode:  # a later block may fill a store that counts as an earlier one's
            mode.called.update({id(part): part for part in parts_of(call)})
        copying = thread.having(inputs_to_copy=set(map(id, call.tensors)) if self._owner.copies_inputs else None)
        try:
            with copying, torch_private.without_innermost_mode() if mode else contextlib.nullcontext():
                return run_compiled(self._code, call, mode and mode.casts, self._owner.shapes.vary)
        except NotCompiled as refusal:
            cause, is_lasting = str(refusal), refusal.is_lasting
        if not is_lasting:
            return self.skip(cause, call, rest, quiet=False)
        self.give_up(cause)
        return rest(call)


def blocks_of(model: nn.Module) -> list[nn.Module]:
    return repeated_blocks(model) or _large_parts(model)


def _large_parts(module: nn.Module) -> list[nn.Module]:
    """The outermost ones. Lists and dicts are never called, so their members stand for them."""
    found = []
    for child in module.children():
        layers = sum(next(part.parameters(recurse=False), None) is not None for part in child.modules())
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            found += _large_parts(child)
        elif layers >= SMALLEST_PART:
            found.append(child)
    return found


def repeated_blocks(module: nn.Module) -> list[nn.Module]:
    """The outermost modules with layers of their own that stand in a list beside others of their class."""
    children = list(module.children())
    counts = collections.Counter(map(type, children)) if isinstance(module, nn.ModuleList | nn.Sequential) else {}
    found = []
    for child in children:
        is_block = next(child.children(), None) is not None and not isinstance(child, nn.ModuleList | nn.ModuleDict)
        found += [child] if is_block and counts.get(type(child), 0) > 1 else repeated_blocks(child)
    return found
