"""The black and white lists: which entries name ops, and which live modules the others name."""

import atexit
import difflib
import fnmatch
import functools
import gc
from collections.abc import Iterator

import torch
from torch import nn

from ...common.op_names import canonical
from ...recipe import Recipe
from ..core import activity
from ..core.owned import ByObject
from ..core.patches import Patch, Patcher
from ..core.state import runtime

MODULE_PREFIX = "module:"
# By then every model of a training step has run, and the user has not lost much time.
PASSES_BEFORE_CHECK = 20


@functools.cache
def op_spellings() -> dict[str, str]:
    """Each name under which torch reports an op, with its canonical name."""
    public = (torch, torch.Tensor, nn.functional, torch.linalg, torch.fft, torch.special)
    reported = {"_sparse_mm", "_sparse_addmm"}
    for namespace in public:
        for name in dir(namespace):
            if not name[0].isupper() and callable(value := vars(namespace).get(name) or _inherited(namespace, name)):
                reported |= {name, getattr(value, "__name__", name)}
    return {spelling: canonical(spelling) for spelling in reported if isinstance(spelling, str)}


def _inherited(namespace: object, name: str) -> object:
    return getattr(namespace, name, None) if isinstance(namespace, type) else None


class Lists:
    def __init__(self, black: tuple[str, ...], white: tuple[str, ...]) -> None:
        known = set(op_spellings().values())
        self.black_ops = {canonical(entry) for entry in black} & known
        self.white_ops = {canonical(entry) for entry in white} & known
        for name in self.black_ops | self.white_ops:
            if name.endswith("_"):
                raise ValueError(f"autohalf: {name} works in place, so its dtype cannot be chosen; list its module")
        # A bare op name means the op alone. `module:norm` names a module that happens to be called like one.
        self._patterns = {
            entry: colour
            for colour, entries in (("white", white), ("black", black))
            for entry in entries
            if canonical(entry) not in known
        }
        self.names_modules = bool(self._patterns)
        self.colours: ByObject[str | None] = ByObject()
        self._unmatched = set(self._patterns)
        self._candidates = known
        self._passes = 0
        runtime.patches.install(Patch.SETTINGS, self._report_at_exit, target=self)

    def _report_at_exit(self, patcher: Patcher) -> None:
        patcher.on_removal(atexit.unregister, atexit.register(self._report_unmatched))

    def survey(self, model: nn.Module) -> None:
        """Settle the colour of every module in a model that is about to run."""
        if model not in self.colours:
            self.survey_all_models()
        self._passes += 1
        if self._passes == PASSES_BEFORE_CHECK:
            self._report_unmatched()

    def survey_all_models(self) -> None:
        # A part that is called directly, as in `model.encode(x)`, has no link to the model that gives it its path.
        live = live_modules()
        parts = {id(child) for module in live for child in module.children()}
        self.colours = ByObject()
        for root in live:
            if id(root) not in parts:
                self._paint(root, "", None, set())

    def _paint(self, module: nn.Module, path: str, inherited: str | None, above: set[int]) -> None:
        names = list(_names_of(module, path))
        self._candidates.update(names)
        colour = inherited
        for entry, entry_colour in self._patterns.items():
            pattern = entry.removeprefix(MODULE_PREFIX).removeprefix("torch.").removeprefix("nn.")
            if any(fnmatch.fnmatchcase(name, pattern) for name in names):
                colour = entry_colour
                self._unmatched.discard(entry)
        self.colours.set(module, colour or self.colours.get(module))
        for name, child in module.named_children():
            if id(child) not in above:
                self._paint(child, f"{path}.{name}" if path else name, colour, above | {id(module)})

    def _report_unmatched(self) -> None:
        for entry in sorted(self._unmatched) if self._passes else ():
            nearest = difflib.get_close_matches(entry.removeprefix(MODULE_PREFIX), self._candidates, cutoff=0.5)
            hint = f"; nearest: {', '.join(nearest)}" if nearest else ""
            activity.note(f"{entry!r} on the {self._patterns[entry]} list matches no op and no module{hint}")


class _ListsByEntries(dict[tuple, Lists]):
    """Models share them, since an entry has to match in only one."""


def lists_of(recipe: Recipe) -> Lists:
    known, entries = runtime.part(_ListsByEntries), (recipe.black_list, recipe.white_list)
    return known.get(entries) or known.setdefault(entries, Lists(*entries))


def _names_of(module: nn.Module, path: str) -> Iterator[str]:
    yield from (cls.__name__ for cls in type(module).__mro__[:-1])
    parts = path.split(".") if path else []
    yield from (".".join(parts[start:]) for start in range(len(parts)))


def live_modules() -> list[nn.Module]:
    return [item for item in gc.get_objects() if issubclass(type(item), nn.Module) and hasattr(item, "training")]
