"""Keeps modules importable at the paths that they had in earlier releases. Programs and pickles name them."""

import importlib
import importlib.abc
import importlib.machinery
import sys
from types import ModuleType
from typing import Any

MOVED = {
    "arguments": "cli.arguments",
    "configuration": "cli.configuration",
    "conversion": "convert.conversion",
    "copies": "convert.output.copies",
    "cores": "common.cores",
    "deep_stack": "convert.deep_stack",
    "diffs": "convert.output.diffs",
    "doctor": "cli.doctor",
    "dynamic_imports": "convert.sources.dynamic_imports",
    "errors": "common.errors",
    "fitting": "convert.fitting",
    "line_matching": "convert.output.line_matching",
    "list_names": "convert.list_names",
    "notebooks": "convert.sources.notebooks",
    "op_names": "common.op_names",
    "output": "convert.output.terminal",
    "passwords": "common.passwords",
    "project_files": "convert.sources.project_files",
    "runtime.activity": "runtime.core.activity",
    "runtime.attention": "runtime.fused_ops.attention",
    "runtime.checkpoints": "runtime.params.inference_checkpoint",
    "runtime.clipping": "runtime.optim.clipping",
    "runtime.entry.frameworks": "runtime.frameworks",
    "runtime.gradients": "runtime.entry.backward",
    "runtime.loading": "runtime.data.loading",
    "runtime.norms": "runtime.fused_ops.norms",
    "runtime.optimizers": "runtime.optim.optimizers",
    "runtime.ranks": "runtime.core.ranks",
    "runtime.scaled_hooks": "runtime.scaling.scaled_hooks",
    "runtime.scope": "runtime.entry.scope",
    "runtime.settings": "runtime.core.settings",
    "runtime.sharding": "runtime.distributed.sharding",
    "runtime.uploads": "runtime.data.h2d_prefetch",
    "runtime.waits": "runtime.data.async_item",
    "runtime.whole_step": "runtime.entry.whole_step",
    "runtime.zeroing": "runtime.optim.zeroing",
    "source_files": "convert.sources.source_files",
    "state_folder": "common.state_folder",
    "tuning.baseline": "tuning.search.baseline",
    "tuning.batching": "tuning.candidates.batching",
    "tuning.charts": "tuning.report.charts",
    "tuning.command": "cli.tune",
    "tuning.database": "tuning.storage.database",
    "tuning.dispatch": "tuning.search.dispatch",
    "tuning.display": "tuning.report.display",
    "tuning.environment": "tuning.search.environment",
    "tuning.explanation": "tuning.report.explanation",
    "tuning.finals": "tuning.search.finals",
    "tuning.identity": "tuning.storage.identity",
    "tuning.intervals": "tuning.candidates.intervals",
    "tuning.ledger": "tuning.storage.ledger",
    "tuning.page": "tuning.report.page",
    "tuning.probe.imports": "common.after_import",
    "tuning.record": "tuning.storage.record",
    "tuning.runner": "tuning.search.runner",
    "tuning.space": "tuning.candidates.space",
    "tuning.store": "tuning.storage.store",
    "tuning.study": "tuning.search.study",
    "tuning.trials": "tuning.candidates.trials",
    "tuning.verdict": "tuning.candidates.verdict",
    "writing": "convert.output.writing",
}
_RULES_MOVED_INTO = {
    "analysis.patterns": (
        "apex_uses attention_chains division fixed_masks hazards logits loss_forms needed_waits norm_algebra "
        "stock_hazards"
    ),
    "catalog.fusion": "fused_attention fused_clipping fused_loss fused_norm fused_optimizer",
    "catalog.transfers": "deferred_reads loader_workers non_blocking overlapped_copies",
}
PATHS = {f"autohalf.{old}": f"autohalf.{new}" for old, new in MOVED.items()} | {
    f"autohalf_rules.{package.partition('.')[0]}.{name}": f"autohalf_rules.{package}.{name}"
    for package, names in _RULES_MOVED_INTO.items()
    for name in names.split()
}


class _OldPaths(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        return importlib.machinery.ModuleSpec(name, self) if name in PATHS else None

    def exec_module(self, module: ModuleType) -> None:
        """Python hands out whatever stands in `sys.modules` afterwards, so both paths give the same module."""
        sys.modules[module.__name__] = importlib.import_module(PATHS[module.__name__])


def install() -> None:
    sys.meta_path.append(_OldPaths())
