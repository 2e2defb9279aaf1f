"""Fits a recipe to a project: what the rules, the script or a framework cannot carry is taken out, with a note."""

import dataclasses
from importlib.util import find_spec
from typing import Any

from autohalf_rules import Analysis, Note
from autohalf_rules.analysis.patterns.division import division_obstacles, own_process_group
from autohalf_rules.analysis.patterns.hazards import (
    Hazard,
    compile_hazard,
    hooks_on_autograd_nodes,
    inner_gradients,
    raw_weight_access,
)
from autohalf_rules.analysis.patterns.own_amp import clipping_of_scaled_gradients
from autohalf_rules.analysis.patterns.stock_hazards import code_under_autocast, stock_hazard
from autohalf_rules.analysis.patterns.whole_weights import own_group_obstacles, sharding_obstacles
from autohalf_rules.catalog.cast_training import calls_that_need_fp32
from autohalf_rules.catalog.fusion.fused_norm import BUILT_IN
from autohalf_rules.header import configure_anchor

from ..common.errors import CommandError, UnusableInput
from ..recipe import Recipe

# The settings that each rule stands for.
_SETTINGS_OF = {
    "tf32": {"tf32": False},
    "cuda-graphs": {"graphs": False},
    "precision-lists": {"black_list": (), "white_list": ()},
    "fused-norm": {"fuse_norms": False},
    "fused-loss": {"fuse_loss": False},
    "compile": {"compile": "off"},
    "whole-step": {"whole_step": False},
    "overlapped-copies": {"overlap": False},
    "batch-split": {"micro_batches": 1},
    "convolutions": {"channels_last": False, "cudnn_benchmark": False},
    "ddp": {"ddp": False, "fsdp": False, "compress_gradients": False},
}
_RUNTIME_ONLY = (
    "adapt",
    "pad_lengths",
    "unpad",
    "chunk_loss",
    "float8",
    "fuse_backward",
    "checkpointing",
    "whole_step",
    "overlap",
    "channels_last",
    "micro_batches",
    "loss_scale",
    "compress_gradients",
)

_NOT_WITH_SHARDS = (
    "graphs", "compile", "whole_step", "adapt", "pad_lengths", "unpad", "chunk_loss", "micro_batches", "channels_last",
    "float8",
)  # fmt: skip


class Fitting:
    def __init__(self, analysis: Analysis, rules: frozenset[str], recipe: Recipe, *, plain: bool) -> None:
        self._analysis, self.recipe = analysis, recipe
        self.notes: list[Note] = []
        project = analysis.project
        for rule in _SETTINGS_OF.keys() - rules:
            self._change(**_SETTINGS_OF[rule])  # type: ignore[arg-type]
        # Built-in norms are fused without an edit, so a comment on one can only switch that off for all.
        if any(source.is_ignored("fused-norm", call) for source, call in project.calls_to(*BUILT_IN)):
            self._change(fuse_norms=False)
        if plain:
            self._keep_to_stock_torch()
        elif analysis.drivers:
            self._fit_to_framework()
        if self.recipe.ddp:
            self._check_division(rules)
        self._respect_own_precision(plain=plain)
        node_hooks = hooks_on_autograd_nodes(project)
        if self.recipe.dtype == "fp16" and self.recipe.level != "O0" and node_hooks:
            self._decline("loss-scaling", node_hooks, "bf16 instead of fp16", dtype="bf16")
        if self.recipe.graphs and (hazard := node_hooks or inner_gradients(project)):
            self._decline("cuda-graphs", hazard, "nothing is replayed", graphs=False)
        if self.recipe.level == "O3" and "stored-weights" not in rules:
            self._change(level="O2")
        if self.recipe.level == "O3" and (hazard := raw_weight_access(project) or node_hooks):
            self._decline("stored-weights", hazard, "O2 instead of O3", level="O2")
        is_traced = self.recipe.compile != "off" or self.recipe.rewrites_graph
        if is_traced and (hazard := compile_hazard(project) or inner_gradients(project)):
            self._decline("compile", hazard, "nothing is compiled", compile="off", unpad=False, chunk_loss=False)
        if self.recipe.float8 and (cause := self._obstacle_to_float8()):
            self._leave_out(("float8",), self._at_top(cause))
        elif self.recipe.float8:
            package = (
                "torchao" if find_spec("torchao") else "torchao, which is not installed here (pip install torchao)"
            )
            message = f"float8 changes the arithmetic. It needs a card such as an H100 or an RTX 40, and {package}"
            self.notes.append(Note("configure", project.entry.path, configure_anchor(analysis).lineno, True, message))

    def _obstacle_to_float8(self) -> str | None:
        """The card and torchao are the running script's business, since it may run on another machine."""
        if self.recipe.level == "O0":
            return "it needs autohalf's mixed precision, at --level O1 or above"
        if self.recipe.dtype == "fp16":
            return "it needs bf16, which every card with float8 has"
        return (
            "it needs --compile, since uncompiled float8 is slower than bf16" if self.recipe.compile == "off" else None
        )

    def _change(self, **settings: Any) -> None:
        self.recipe = dataclasses.replace(self.recipe, **settings)

    def _decline(self, rule: str, hazard: Hazard, outcome: str, **settings: Any) -> None:
        self.notes.append(Note(rule, hazard.source.path, hazard.node.lineno, False, f"{outcome}: {hazard.what}"))
        self._change(**settings)

    def _at_top(self, what: str) -> Hazard:
        return Hazard(self._analysis.project.entry, configure_anchor(self._analysis), what)

    def _leave_out(self, names: tuple[str, ...], reason: Hazard) -> None:
        defaults = Recipe().as_dict()
        for name in (name for name in names if name in self.recipe.changes()):
            self._decline("configure", reason, f"{name} is left out", **{name: defaults[name]})

    def _keep_to_stock_torch(self) -> None:
        recipe, analysis = self.recipe, self._analysis
        if recipe.black_list or recipe.white_list or recipe.ddp:
            raise UnusableInput(f"{'--ddp' if recipe.ddp else 'a black or white list'} cannot be used with --plain")
        reason = self._at_top("it needs autohalf's runtime, which --plain does without")
        if recipe.level in ("O2", "O3"):
            self._decline("configure", reason, f"O1 instead of {recipe.level}", level="O1")
        self._leave_out(_RUNTIME_ONLY, reason)
        self._change(takeover=False)
        if recipe.compile == "off":
            self._leave_out(("graphs",), self._at_top("with --plain, CUDA graphs come from torch.compile"))
        has_16_bits = analysis.drivers and self.recipe.level != "O0"
        if has_16_bits and (hazard := stock_hazard(analysis, code_under_autocast(analysis, []))):
            self._decline("framework-options", hazard, "the precision stays as it is", level="O0")

    def _fit_to_framework(self) -> None:
        analysis = self._analysis
        source, call, kind, _ = analysis.drivers[0]
        if self.recipe.ddp:
            raise UnusableInput(f"--ddp cannot be used with {kind}, which runs on several GPUs by itself")
        in_the_loop = ("whole_step",) if analysis.training_loops else ("whole_step", "overlap")
        self._leave_out(in_the_loop, Hazard(source, call, f"{kind} drives the loop"))
        # A hand-written loop just gets no block around such a call. A framework's models are all cast, or none.
        if self.recipe.level != "O0" and (hazard := next(iter(calls_that_need_fp32(analysis).values()), None)):
            self._decline(
                "framework-options",
                hazard,
                "the precision stays as it is",
                level="O0",
                black_list=(),
                white_list=(),
                channels_last=False,
            )

    def _respect_own_precision(self, *, plain: bool) -> None:
        """Then `configure` should not name a level that nothing runs at."""
        sign, amp = self._analysis.existing_precision, self._analysis.own_amp
        if sign and sign.is_driver:
            return
        if amp and not sign and not plain and self.recipe.takeover and self.recipe.level != "O0":
            if self.recipe.dtype != "auto" and (hazard := clipping_of_scaled_gradients(self._analysis.project)):
                self._decline("cast-training", hazard, "the script's own 16-bit type stays", dtype="auto")
            return
        self._change(takeover=False)
        if kept := Hazard(sign.source, sign.call, sign.reason) if sign else amp:
            if self.recipe.level != "O0":
                way_out = "" if sign or plain else " (--level takes it over)"
                self._decline("cast-training", kept, f"the precision stays as it is{way_out}")
            self._change(level="O0", dtype="auto", black_list=(), white_list=(), whole_step=False, channels_last=False)
            if sign and sign.is_engine:
                self._change(graphs=False)

    def _check_division(self, rules: frozenset[str]) -> None:
        analysis = self._analysis
        own = own_process_group(analysis)
        self._change(own_group=bool(own))
        if own and not self.recipe.fsdp:
            self._decline("ddp", Hazard(*own, "the script has its own process group"), "--ddp adds nothing", ddp=False)
            return
        sign = analysis.existing_precision
        hazards = own_group_obstacles(analysis, own) if own else division_obstacles(analysis)
        obstacles = [*map(str, hazards), *([sign.reason] if sign else [])]
        obstacles += [analysis.own_amp.what] if analysis.own_amp else []
        obstacles += [] if analysis.backward_sites else ["it trains nothing"]
        needed = [
            (rule, site.source, site.call) for site in analysis.backward_sites for rule in ("loss-scaling", "ddp")
        ]
        needed += [("cast-training", *call) for calls in analysis.training_calls.values() for call in calls]
        obstacles += [
            f"it needs the rule {r} ({s.path}:{c.lineno})" for r, s, c in needed if r not in rules or s.is_ignored(r, c)
        ]
        obstacles += [
            f"no model call leads to its loss ({s.source.path}:{s.call.lineno})"
            for s, c in analysis.training_calls.items()
            if not c
        ]
        if obstacles:
            raise CommandError(
                "the script cannot be divided among ranks:" + "".join(f"\n  {o}" for o in dict.fromkeys(obstacles))
            )
        if self.recipe.fsdp:
            self._check_sharding(rules)

    def _check_sharding(self, rules: frozenset[str]) -> None:
        obstacles = list(map(str, sharding_obstacles(self._analysis)))
        obstacles += [
            f"it needs the rule fused-clipping ({source.path}:{call.lineno})"
            for source, call in self._analysis.project.calls_by_name.get("clip_grad_norm_", [])
            if "fused-clipping" not in rules or source.is_ignored("fused-clipping", call)
        ]
        if obstacles:
            raise CommandError("the script cannot be sharded:" + "".join(f"\n  {o}" for o in dict.fromkeys(obstacles)))
        self._leave_out(
            _NOT_WITH_SHARDS, self._at_top("a sharded model gathers its weights in the middle of each pass")
        )
