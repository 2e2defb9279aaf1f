"""Checks black-list and white-list entries against torch's names and the project's, without running anything."""

import ast
import difflib
import fnmatch
import sys

from autohalf_rules import Analysis
from autohalf_rules.analysis.vocabulary import MODULE_CLASSES, OPS

from ..common.errors import UnusableInput
from ..common.op_names import canonical

_CANONICAL_OPS = frozenset(map(canonical, OPS))
_WITHOUT_MODELS = {"torch", "numpy", "scipy", "pandas", "matplotlib", "sklearn", "tqdm", "yaml", "PIL"}
# The parts of torch's own layers, and of its wrappers.
_BUILT_IN_PARTS = {
    *("self_attn", "multihead_attn", "out_proj", "linear1", "linear2", "norm", "norm1", "norm2", "norm3"),
    *("layers", "encoder", "decoder", "module"),
}


def check_list_names(entries: tuple[str, ...], analysis: Analysis, packages: set[str]) -> None:
    project = analysis.project
    own = set(project.attributes) | _BUILT_IN_PARTS
    for source in project.sources.values():
        own |= {cls.name for cls in source.all(ast.ClassDef)}
        own |= {given.arg for given in source.all(ast.keyword) if given.arg and isinstance(given.value, ast.Call)}
        own |= {c.value for c in source.all(ast.Constant) if isinstance(c.value, str) and c.value.isidentifier()}
    known = own | OPS | MODULE_CLASSES
    uses_other_models = bool(packages - _WITHOUT_MODELS - sys.stdlib_module_names)
    for entry in entries:
        op = canonical(entry)
        if op.endswith("_") and op[:-1] in OPS:
            raise UnusableInput(f"{entry} works in place, so its dtype cannot be chosen; list its module instead")
        if op in _CANONICAL_OPS or entry.startswith("module:"):
            continue
        parts = entry.removeprefix("torch.").removeprefix("nn.").split(".")
        for part in parts:
            if part.isdigit() or fnmatch.filter(known, part) or any(character in part for character in "*?["):
                continue
            nearest = difflib.get_close_matches(part, sorted(known), cutoff=0.6)
            is_typo = bool(difflib.get_close_matches(part, sorted(known), cutoff=0.8)) and len(parts) == 1
            if uses_other_models and not is_typo:
                continue  # the running script checks it against its live modules
            hint = f" Nearest: {', '.join(nearest)}." if nearest else ""
            raise UnusableInput(
                f"{entry!r} names no op, module class or module path.{hint} "
                f"If only the running script has such a module, write module:{entry}"
            )
