"""Runs the rules over a project until nothing is left to change."""

import dataclasses
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from . import debug_fields, edits, header, lifting
from .analysis import Analysis
from .analysis.project import ImportLinks, Project
from .analysis.source import Source
from .catalog import RULES
from .findings import Finding, Note, Options, Rule
from .undo.remembering import Earlier, reminder_edits
from .verify import RewriteError, check_compiles, check_same_program

# Taking an earlier conversion's block back frees its statements for the next pass, and the header follows last.
MAX_PASSES = 4
MOST_CONFIRMED_LINES = 50_000


@dataclass(frozen=True)
class Rewrite:
    texts: dict[str, str]  # of the files that changed
    notes: list[Note]


def rewrite(analysis: Analysis, options: Options, *, consume: bool = False) -> Rewrite:
    """With `consume`, the analysis and its sources are of no use afterwards, and half as much memory is needed."""
    given = {path: source.text for path, source in analysis.project.sources.items()}
    draft = _Draft(analysis, consume)
    draft.edit(header.renamings)
    given_lines = {path: source.lines for path, source in draft.sources.items()}
    draft.edit(lifting.lowerings)
    lowered = {path: s.lines for path, s in draft.sources.items() if s.lines is not given_lines[path]}
    places = {path: _given_line_numbers(lines, given_lines[path]) for path, lines in lowered.items()}
    notes, earlier = _settle(draft, options)
    texts = {path: text for path, text in _finished(draft.analysis, earlier, options).items() if text != given[path]}
    return Rewrite(
        texts, [dataclasses.replace(n, line=places[n.path][n.line]) if n.path in places else n for n in notes]
    )


class _Draft:
    """The project as it stands between passes. Syntax trees are large, so each goes as soon as it is outdated."""

    def __init__(self, analysis: Analysis, consume: bool) -> None:
        self.analysis, self.sources = analysis, analysis.project.sources
        self._callers_own = set() if consume else {analysis, *self.sources.values()}

    def edit(self, plan: Callable[[Source], Iterable[edits.Edit]]) -> None:
        planned = {source: list(plan(source)) for source in self.sources.values()}
        self.change({source.path: edits.apply(source, found) for source, found in planned.items() if found})

    def change(self, texts: dict[str, str], check: Callable[[Source, Source], None] | None = None) -> None:
        if not texts:
            return
        project, sources = self.analysis.project, dict(self.sources)
        entry, links = project.entry.path, project.links
        if self.analysis not in self._callers_own:
            _empty(self.analysis.models, self.analysis, project)
        for path, text in texts.items():
            check_compiles(path, text)
            outdated, sources[path] = sources[path], _parsed(path, text)
            if check:
                check(outdated, sources[path])
            if outdated not in self._callers_own:
                _empty(outdated)
        self.analysis = analyse({}, entry, links, sources)
        self.sources = self.analysis.project.sources


def _empty(*holders: object) -> None:
    """Frees what they hold, whoever still refers to them."""
    for holder in holders:
        vars(holder).clear()


def _settle(draft: _Draft, options: Options) -> tuple[list[Note], dict[str, Earlier]]:
    """The last pass changes nothing, which shows that converting again would not either.

    A large project with nothing to take back is spared that pass. Its files are still checked to be the same program.
    """
    is_large = sum(len(source.lines) for source in draft.sources.values()) > MOST_CONFIRMED_LINES
    needs_one_pass = is_large and not any(source.imports_runtime for source in draft.sources.values())
    earlier: dict[str, Earlier] = {}
    changed, notes = _one_pass(draft.analysis, options)
    for _ in range(MAX_PASSES):
        if not changed:
            return notes, earlier
        earlier |= {path: Earlier(draft.analysis, draft.sources[path]) for path in changed if path not in earlier}
        draft.change(changed, check_same_program)
        if needs_one_pass and not any(note.rule == "apex" for note in notes):
            return notes, earlier
        changed, _ = _one_pass(draft.analysis, options)
    raise RewriteError(f"converting {', '.join(changed)} does not settle")


def with_texts(analysis: Analysis, changed: dict[str, str]) -> Analysis:
    (draft := _Draft(analysis, consume=False)).change(changed)
    return draft.analysis


def _finished(analysis: Analysis, earlier: dict[str, Earlier], options: Options) -> dict[str, str]:
    """With the edits that come last, and the reminders for `undo`."""
    planned = defaultdict(list)
    for rule in (rule for rule in RULES.values() if rule.comes_last):
        for finding in rule.find(analysis, options):
            if finding.edit and not _why_off(rule, finding, options) and header.runtime_uses(analysis, finding.source):
                planned[finding.source].append(finding.edit)
    lifting_in, texts = list(planned), {}
    for path, source in analysis.project.sources.items():
        found = [*planned[source], *(reminder_edits(earlier[path], analysis, source) if path in earlier else ())]
        texts[path] = edits.apply(source, found) if found else source.text
        if texts[path] != source.text:
            check_compiles(path, texts[path])
    for source in lifting_in:
        lifted = _parsed(source.path, texts[source.path])
        check_same_program(source, _parsed(source.path, edits.apply(lifted, lifting.lowerings(lifted))))
    return texts


def _parsed(path: str, text: str) -> Source:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the script's own invalid escapes
        return Source(path, text)


def _given_line_numbers(flat: list[str], given: list[str]) -> list[int]:
    """By the number of each flat line. Lowering only removes lines, and changes indentation."""
    numbers = [0]
    for line in map(str.strip, flat):
        later = range(numbers[-1], len(given))
        matches = (n + 1 for n in later if given[n].strip() == line or (line[:1] == "#" and line in given[n]))
        numbers.append(next(matches, numbers[-1]))
    return numbers


def analyse(
    texts: Mapping[str, str], entry: str, links: ImportLinks, parsed: Mapping[str, Source] | None = None
) -> Analysis:
    sources = {**(parsed or {}), **{path: _parsed(path, text) for path, text in texts.items()}}
    return Analysis(Project(dict(sorted(sources.items())), entry, links))


def _one_pass(analysis: Analysis, options: Options) -> tuple[dict[str, str], list[Note]]:
    planned: dict[Source, list[edits.Edit | edits.Enclose]] = defaultdict(list)
    undone: dict[Source, dict[int, edits.Edit]] = defaultdict(dict)
    needs_runtime: set[Source] = set()
    notes = []
    for rule in RULES.values():
        for finding in rule.find(analysis, options):
            source, off = finding.source, _why_off(rule, finding, options)
            applied = not off and not finding.declined
            if applied and finding.edit and not rule.comes_last:
                planned[source].append(finding.edit)
                needs_runtime |= {source} if rule.needs_import else set()
            elif not applied and finding.undo:
                undone[source][finding.undo.start] = finding.undo
            if rule.is_needed(options) or finding.undo:
                message = finding.message if finding.declined or not off else f"left alone: {off}"
                notes.append(Note(rule.name, source.path, finding.node.lineno, applied, message))

    project = analysis.project
    needs_runtime |= {source for source in project.sources.values() if header.runtime_uses(analysis, source)}
    is_used = needs_runtime or options.tf32 or any(note.applied and note.rule in ("apex", "ddp") for note in notes)
    arguments = options.configure_arguments if is_used else None
    if arguments:
        line = header.configure_anchor(analysis).lineno
        notes.append(Note("configure", project.entry.path, line, True, f"the settings are {arguments}"))
    changed = {}
    for source in project.sources.values():
        wanted = arguments if source is project.entry else None
        heading = header.header_edits(analysis, source, uses_runtime=source in needs_runtime, arguments=wanted)
        taken_back = [*undone[source].values()]
        taken_back += debug_fields.folded(source, [(edit.start, edit.end) for edit in taken_back], edits.Edit)
        if all_edits := [*heading, *taken_back, *planned[source]]:
            changed[source.path] = edits.apply(source, all_edits)
    return changed, sorted(dict.fromkeys(notes), key=lambda note: (note.path, note.line))


def _why_off(rule: Rule, finding: Finding, options: Options) -> str | None:
    if not rule.is_needed(options):
        return "not needed at O0"
    if rule.name not in options.rules:
        return "the rule is not selected"
    return "a comment switches the rule off" if finding.source.is_ignored(rule.name, finding.node) else None
