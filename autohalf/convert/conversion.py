"""From a script and a recipe to changed files and notes."""

import ast
import dataclasses
import gc
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from autohalf_rules import RULES, Analysis, Note, Options, Rewrite, RewriteError, analyse, rewrite, rewrite_plainly
from autohalf_rules.analysis.patterns.apex_uses import stated_settings
from autohalf_rules.constants import named_integers, with_values
from autohalf_rules.engine import with_texts
from autohalf_rules.header import configure_anchor, configure_call

from ..common.errors import CommandError
from ..recipe import Recipe
from .deep_stack import with_deep_stack
from .fitting import Fitting
from .idle_paths import IdlePaths
from .kept_settings import differences, joined
from .list_names import check_list_names
from .name_clashes import require_our_name
from .output.diffs import Change
from .output.line_matching import LineMatcher
from .sources.console_scripts import console_script_notes
from .sources.project_files import ProjectFiles, load_project
from .undoing import undone

Result = TypeVar("Result")
MANY_OBJECTS = 200_000


class NothingToConvert(CommandError):
    pass


@dataclass(frozen=True)
class Conversion:
    recipe: Recipe
    changes: list[Change]
    notes: list[Note]


class Converter:
    """Reads and analyses a project once, for any number of recipes."""

    def __init__(
        self,
        script: str,
        rules: frozenset[str] = frozenset(RULES),
        *,
        is_module: bool = False,
        also: Sequence[str] = (),
        plain: bool = False,
    ) -> None:
        self.rules, self.plain = rules, plain
        self.project: ProjectFiles = _once(lambda: load_project(script, is_module=is_module, also=also))
        self._analysis: Analysis | None = _once(self._analyse)

    @property
    def analysis(self) -> Analysis:
        self._analysis = self._analysis or with_deep_stack(self._analyse)
        return self._analysis

    def _analyse(self) -> Analysis:
        parsed, self.project.parsed = self.project.parsed, {}
        texts = {name: file.text for name, file in self.project.files.items() if name not in parsed}
        return analyse(texts, self.project.entry, self.project.links, parsed)

    @property
    def trains(self) -> bool:
        return bool(self.analysis.backward_sites or self.analysis.drivers)

    @property
    def is_stock(self) -> bool:
        """Whether casting is left to PyTorch's own autocast."""
        return self.plain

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

    def recipe_for(self, stated: Mapping[str, Any], *, reset: bool = False, adaptive: bool = False) -> Recipe:
        """The stated settings, and for the rest those of an earlier conversion, unless they are to be `reset`.

        With `adaptive`, a script that has no settings yet gets those by which the runtime finds its own way.
        """
        stated = {**stated, **self._precision_owner(stated)}
        from_apex = stated_settings(self.analysis.project) if "apex" in self.rules and not self.plain else {}
        own = Recipe.from_dict({**(self._adaptive_settings(stated) if adaptive else {}), **from_apex})
        try:
            earlier = (None if reset else self.earlier_recipe()) or own
        except CommandError:
            if "level" not in stated:
                raise
            earlier = own
        if earlier.level == "O0" and stated.get("dtype", "auto") != "auto":
            # Whoever names a 16-bit dtype wants it used, unless the script itself tells apex to stay in fp32.
            earlier = dataclasses.replace(earlier, level=own.level)
        return joined(earlier, stated)

    def _adaptive_settings(self, stated: Mapping[str, Any]) -> dict[str, Any]:
        if (
            self.plain
            or not self.trains
            or stated.get("micro_batches", 1) > 1
            or stated.get("ddp")
            or stated.get("fsdp")
        ):
            return {}
        return {"graphs": True, "adapt": "level" not in stated and stated.get("compile", "off") == "off"}

    def _precision_owner(self, stated: Mapping[str, Any]) -> dict[str, Any]:
        """Naming a level puts it in charge of a script that has mixed precision of its own, unless that is to stay."""
        sign = self.analysis.existing_precision
        own = sign or self.analysis.own_amp
        if stated.get("takeover") is False:
            return {"level": "O0"} if own and not (sign and sign.is_framework) else {}
        return {"takeover": bool(own) and stated["level"] != "O0"} if "level" in stated else {}

    def convert(self, recipe: Recipe, constants: Mapping[str, int] | None = None, *, last: bool = False) -> Conversion:
        """`constants` are new values for the project's named integers, by their keys.

        The `last` conversion needs half the memory, since it does not keep the analysis for another.
        """
        return (_once if last else with_deep_stack)(lambda: self._convert(recipe, constants or {}, last))

    def undo(self) -> Conversion:
        """Takes our edits out of the files as they are now."""
        result = with_deep_stack(lambda: undone(self.project, self.analysis))
        changes = [self._change(name, text) for name, text in sorted(result.texts.items())]
        return Conversion(Recipe(), changes, [*map(self._in_its_cell, self.project.notes + result.notes)])

    def place_before(self, recipe: Recipe, path: str, line: int) -> tuple[str, int]:
        """Where a line of a converted file, or of a trial's copy of it, stands in the user's own."""
        name = next((name for name, file in self.project.files.items() if path.endswith(str(file.path))), path)
        if (text := with_deep_stack(lambda: self._rewrite(self._fitted(recipe).recipe)).texts.get(name)) is not None:
            before, after = (
                [row.strip() for row in t.encode().splitlines()] for t in (self.project.files[name].text, text)
            )
            matches = LineMatcher(before, after).get_opcodes()
            line = next((max(a + 1, b - (end - line)) for _, a, b, start, end in matches if start < line <= end), line)
        note = self._in_its_cell(Note("", name, line, False, ""))
        return f"{name}:cell {note.cell}" if note.cell else name, note.line

    def _fitted(self, recipe: Recipe) -> Fitting:
        return Fitting(self.analysis, self.rules, recipe, plain=self.plain)

    def _convert(self, wanted: Recipe, constants: Mapping[str, int], last: bool) -> Conversion:
        self._require_something_to_convert()
        if not self.plain:
            require_our_name(self.project, self.analysis)
        recipe, notes = (fitting := self._fitted(wanted)).recipe, fitting.notes
        check_list_names(recipe.black_list + recipe.white_list, self.analysis, self.project.packages)
        with_constants = set()
        for source in self.analysis.project.sources.values() if constants else ():
            for constant in (found for found in named_integers(source) if found.key in constants):
                with_constants.add(source.path)
                message = f"{constant.name} is {constants[constant.key]} instead of {constant.value}"
                notes.append(Note("batch-split", source.path, constant.node.lineno, True, message))
        notes += self._changed_settings(recipe)
        idle, general_notes = IdlePaths(self.analysis, recipe), self._general_notes()
        result = self._rewrite(recipe, consume=last)
        texts = dict(result.texts)
        for name in with_constants:
            texts[name] = with_values(name, texts.get(name, self.project.files[name].text), constants)
        changes = [self._change(name, texts[name]) for name in sorted(texts)]
        notes = [*map(self._in_its_cell, self.project.notes + notes + idle.corrected(result.notes) + general_notes)]
        return Conversion(recipe, changes, notes + self._unread_cells())

    def _changed_settings(self, recipe: Recipe) -> list[Note]:
        try:
            earlier = self.earlier_recipe()
        except CommandError:
            return []
        if not earlier or not (changed := differences(earlier, recipe)):
            return []
        message = f"of the earlier settings, this changes {', '.join(changed)}"
        return [Note("configure", self.project.entry, configure_anchor(self.analysis).lineno, True, message)]

    def _rewrite(self, recipe: Recipe, *, consume: bool = False) -> Rewrite:
        analysis = self.analysis
        try:
            if not self.plain:
                self._analysis = None if consume else analysis
                return rewrite(analysis, _options(recipe, self.rules), consume=consume)
            undone = rewrite(analysis, _options(Recipe(), frozenset())).texts
            result = rewrite_plainly(with_texts(analysis, undone), _options(recipe, self.rules))
            return Rewrite(undone | result.texts, result.notes)
        except RewriteError as error:
            raise CommandError(f"{error}. This is a fault in autohalf; no file was changed") from error

    def _change(self, name: str, text: str) -> Change:
        file = self.project.files[name]
        pairs = zip(file.notebook.cells, file.notebook.sources(text), strict=True) if file.notebook else ()
        cells = tuple((cell.number, cell.source, new) for cell, new in pairs if new != cell.source)
        return Change(file.path, name, file.data, file.encoded(text), file.encoding, cells)

    def _in_its_cell(self, note: Note) -> Note:
        entry = self.project.files[self.project.entry]
        if (notebook := entry.notebook) is None:
            return note
        own_lines = r"|(?<=\bline )(\d+)" if note.path == entry.name else ""

        def placed(match: re.Match) -> str:
            cell, line = notebook.place(int(match[0]))
            return f"cell {cell}:{line}" if match[1] else f"{line} of cell {cell}"

        message = re.sub(rf"(?<={re.escape(entry.name)}:)(\d+){own_lines}", placed, note.message)
        cell, line = notebook.place(note.line) if note.path == entry.name else (None, note.line)
        return dataclasses.replace(note, message=message, cell=cell, line=line)

    def _unread_cells(self) -> list[Note]:
        entry = self.project.files[self.project.entry]
        reasons = entry.notebook.unread if entry.notebook else {}
        return [Note("notebook", entry.name, 1, False, f"left alone: {why}", cell) for cell, why in reasons.items()]

    def _require_something_to_convert(self) -> None:
        if not self.trains and not self.analysis.other_model_calls:
            skipped = "".join(f"\n{note.path}:{note.line}: {note.message}" for note in self.project.notes)
            raise NothingToConvert(
                f"no training (a backward call) or inference (a model call) found in {self.project.entry} or the local "
                "files that it imports. Files outside the current folder are not read, and --include names those that "
                f"are loaded by a computed name.{skipped}"
            )

    def _general_notes(self) -> list[Note]:
        dynamic = self.analysis.project.calls_to("importlib.import_module", "builtins.__import__")
        unseen = "left alone: a file that is imported by a computed name is not followed; --include names it"
        training_files = {site.source.path for site in self.analysis.backward_sites}
        training_files |= {driver.source.path for driver in self.analysis.drivers}
        return (
            console_script_notes(self.project, training_files)
            + [
                Note("imports", source.path, call.lineno, False, unseen)
                for source, call in dynamic
                if (source.path, call.lineno) not in self.project.followed
            ]
            + [
                Note("comments", source.path, line, False, f"no rule is called {name!r}; see `autohalf rules`")
                for source in self.analysis.project.sources.values()
                for line, names in source.ignore_comments.items()
                for name in names
                if name not in RULES
            ]
        )


def _once(work: Callable[[], Result]) -> Result:
    """For work that is not repeated. What it makes counts as old at once, which spares the collector two walks."""

    def run() -> Result:
        result = work()
        if gc.get_count()[0] > MANY_OBJECTS:
            gc.freeze()
            gc.unfreeze()
        return result

    return with_deep_stack(run)


def _options(recipe: Recipe, rules: frozenset[str]) -> Options:
    alike = {field.name for field in dataclasses.fields(Options)} & vars(recipe).keys()
    return Options(
        rules=rules,
        configure_arguments=recipe.arguments(),
        precision="" if recipe.level == "O0" else f"{recipe.level}, {recipe.dtype}",
        may_be_fp16=recipe.level != "O0" and recipe.dtype != "bf16",
        stores_weights=recipe.level == "O3",
        **{name: getattr(recipe, name) for name in alike},
    )
