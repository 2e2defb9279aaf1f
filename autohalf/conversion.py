"""From a script and a recipe to changed files and notes."""

import ast
import dataclasses
import gc
import sys
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TypeVar

from autohalf_rules import RULES, Analysis, Note, Options, RewriteError, analyse, rewrite
from autohalf_rules.analysis.hazards import Hazard, compile_hazard, raw_weight_access
from autohalf_rules.catalog.fused_norm import BUILT_IN
from autohalf_rules.constants import named_integers, with_values
from autohalf_rules.header import configure_call

from .diffs import Change
from .errors import CommandError
from .line_matching import LineMatcher
from .list_names import check_list_names
from .project_files import ProjectFiles, load_project
from .recipe import Recipe
from .source_files import MAX_DEPTH

Result = TypeVar("Result")

# What leaving a rule out means for the settings.
_WITHOUT_RULE: dict[str, dict] = {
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
}


@dataclass(frozen=True)
class Conversion:
    recipe: Recipe
    changes: list[Change]
    notes: list[Note]


class Converter:
    """Reads and analyses a project once, for any number of recipes."""

    def __init__(self, script: str, rules: frozenset[str] = frozenset(RULES)) -> None:
        self.rules = rules
        self.project: ProjectFiles = _with_deep_stack(lambda: load_project(script))
        texts = {name: file.text for name, file in self.project.files.items()}
        self.analysis: Analysis = _with_deep_stack(lambda: analyse(texts, self.project.entry, self.project.links))

    def earlier_recipe(self) -> Recipe | None:
        """The settings that the script has from an earlier conversion."""
        if (call := configure_call(self.analysis)) is None:
            return None
        try:
            return Recipe.from_dict({given.arg or "**": ast.literal_eval(given.value) for given in call.keywords})
        except ValueError as error:
            raise CommandError(
                f"{self.project.entry}:{call.lineno}: unreadable settings ({error}); pass --level to replace them"
            ) from error

    def convert(self, recipe: Recipe, constants: Mapping[str, int] | None = None) -> Conversion:
        """`constants` are new values for the project's named integers, by their keys."""
        return _with_deep_stack(lambda: self._convert(*self._without_hazards(self._effective(recipe)), constants or {}))

    @property
    def trains(self) -> bool:
        return bool(self.analysis.backward_sites)

    def place_before(self, recipe: Recipe, path: str, line: int) -> tuple[str, int]:
        """Where a line of a converted file, or of a trial's copy of it, stands in the user's own."""
        name = next((name for name, file in self.project.files.items() if path.endswith(str(file.path))), path)
        for change in (change for change in self.convert(recipe).changes if change.name == name):
            before, after = ([text.strip() for text in data.splitlines()] for data in (change.before, change.after))
            for _, old_start, old_end, start, end in LineMatcher(before, after).get_opcodes():
                if start < line <= end:
                    return name, max(old_start + 1, old_end - (end - line))
        return name, line

    def _effective(self, recipe: Recipe) -> Recipe:
        for rule, settings in _WITHOUT_RULE.items():
            if rule not in self.rules:
                recipe = dataclasses.replace(recipe, **settings)
        # Built-in norms are fused without an edit, so a comment on one can only switch that off for all.
        if any(source.is_ignored("fused-norm", call) for source, call in self.analysis.project.calls_to(*BUILT_IN)):
            recipe = dataclasses.replace(recipe, fuse_norms=False)
        return recipe

    def _without_hazards(self, recipe: Recipe) -> tuple[Recipe, list[Note]]:
        notes = []
        if recipe.level == "O3" and "stored-weights" not in self.rules:
            recipe = dataclasses.replace(recipe, level="O2")
        if recipe.level == "O3" and (hazard := raw_weight_access(self.analysis.project)):
            notes.append(_declined("stored-weights", hazard, "O2 instead of O3"))
            recipe = dataclasses.replace(recipe, level="O2")
        if recipe.compile != "off" and (hazard := compile_hazard(self.analysis.project)):
            notes.append(_declined("compile", hazard, "nothing is compiled"))
            recipe = dataclasses.replace(recipe, compile="off")
        return recipe, notes

    def _convert(self, recipe: Recipe, notes: list[Note], constants: Mapping[str, int]) -> Conversion:
        self._require_something_to_convert()
        check_list_names(recipe.black_list + recipe.white_list, self.analysis, self.project.packages)
        options = Options(
            rules=self.rules,
            configure_arguments=recipe.arguments(),
            precision="" if recipe.level == "O0" else f"{recipe.level}, {recipe.dtype}",
            may_be_fp16=recipe.level != "O0" and recipe.dtype != "bf16",
            tf32=recipe.tf32,
            graphs=recipe.graphs,
            whole_step=recipe.whole_step,
            compile=recipe.compile,
            overlap=recipe.overlap,
            stores_weights=recipe.level == "O3",
            channels_last=recipe.channels_last,
            cudnn_benchmark=recipe.cudnn_benchmark,
            micro_batches=recipe.micro_batches,
            black_list=recipe.black_list,
            white_list=recipe.white_list,
        )
        try:
            result = rewrite(self.analysis, options)
        except RewriteError as error:
            raise CommandError(f"{error}. This is a fault in autohalf; no file was changed") from error
        texts = dict(result.texts)
        for source in self.analysis.project.sources.values() if constants else ():
            for constant in (found for found in named_integers(source) if found.key in constants):
                texts[source.path] = with_values(source.path, texts.get(source.path, source.text), constants)
                message = f"{constant.name} is {constants[constant.key]} instead of {constant.value}"
                notes.append(Note("batch-split", source.path, constant.node.lineno, True, message))
        files = [self.project.files[name] for name in sorted(texts)]
        changes = [Change(f.path, f.name, f.data, texts[f.name].encode(f.encoding), f.encoding) for f in files]
        return Conversion(recipe, changes, self.project.notes + notes + result.notes + self._general_notes())

    def _require_something_to_convert(self) -> None:
        analysis, driver = self.analysis, self.analysis.existing_precision
        if driver and driver.is_framework and not any(site.kind != "foreign" for site in analysis.backward_sites):
            raise CommandError(f"nothing to convert: {driver.reason}")
        if not analysis.backward_sites and not analysis.other_model_calls:
            skipped = "".join(f"\n{note.path}:{note.line}: {note.message}" for note in self.project.notes)
            raise CommandError(
                f"no training (a backward call) or inference (a model call) found in {self.project.entry} or the local "
                f"files that it imports. Files outside the current folder are not read.{skipped}"
            )

    def _general_notes(self) -> list[Note]:
        dynamic = self.analysis.project.calls_to("importlib.import_module", "builtins.__import__")
        unseen = "left alone: a file that is imported by a computed name is not followed"
        return [Note("imports", source.path, call.lineno, False, unseen) for source, call in dynamic] + [
            Note("comments", source.path, line, False, f"no rule is called {name!r}; see `autohalf rules`")
            for source in self.analysis.project.sources.values()
            for line, names in source.ignore_comments.items()
            for name in names
            if name not in RULES
        ]


def _declined(rule: str, hazard: Hazard, outcome: str) -> Note:
    return Note(rule, hazard.source.path, hazard.node.lineno, False, f"{outcome}: {hazard.what}")


def _with_deep_stack(work: Callable[[], Result]) -> Result:
    """Valid code can nest deeper than the default stack lets a tree visitor go."""
    outcome: Future[Result] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    collecting = gc.isenabled()
    gc.disable()  # syntax trees are many small objects that all stay alive, and collecting would double the time
    limit, size = sys.getrecursionlimit(), threading.stack_size(128 << 20)
    sys.setrecursionlimit(max(limit, 20 * MAX_DEPTH))
    try:
        (thread := threading.Thread(target=run, daemon=True)).start()
        thread.join()
        return outcome.result()
    finally:
        threading.stack_size(size)
        sys.setrecursionlimit(limit)
        if collecting:
            gc.enable()
