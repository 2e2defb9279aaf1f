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
from .undo.remembering import reminder_edits
from .verify import RewriteError, check_compiles, check_same_program

# Taking an earlier conversion's block back frees its statements for the next pass, and the header follows last.
MAX_PASSES = 4


@dataclass(frozen=True)
class Rewrite:
    texts: dict[str, str]  # of the files that changed
    notes: list[Note]


def rewrite(analysis: Analysis, options: Options) -> Rewrite:
    given = analysis.project.sources
    renamed = _edited(analysis, header.renamings)
    flat = _lowered(renamed)
    settled, notes = _settled(flat, options)
    final = _finished(flat, settled, options)
    texts = {path: text for path, text in final.items() if text != given[path].text}
    flat_sources, on_given_lines = flat.project.sources, renamed.project.sources
    return Rewrite(texts, [_on_given_line(note, flat_sources[note.path], on_given_lines[note.path]) for note in notes])


def _settled(analysis: Analysis, options: Options) -> tuple[Analysis, list[Note]]:
    """The last pass changes nothing, which shows that converting again would not either."""
    before = analysis.project.sources
    changed, notes = _one_pass(analysis, options)
    for _ in range(MAX_PASSES):
        if not changed:
            return analysis, notes
        analysis = with_texts(analysis, changed)
        for path in changed:
            check_same_program(before[path], analysis.project.sources[path])
        changed, _ = _one_pass(analysis, options)
    raise RewriteError(f"converting {', '.join(changed)} does not settle")


def with_texts(analysis: Analysis, changed: dict[str, str]) -> Analysis:
    for path, text in changed.items():
        check_compiles(path, text)
    project = analysis.project
    return analyse(changed, project.entry.path, project.links, project.sources) if changed else analysis


def _lowered(analysis: Analysis) -> Analysis:
    return _edited(analysis, lifting.lowerings)


def _edited(analysis: Analysis, plan: Callable[[Source], Iterable[edits.Edit]]) -> Analysis:
    planned = {source: list(plan(source)) for source in analysis.project.sources.values()}
    return with_texts(analysis, {source.path: edits.apply(source, found) for source, found in planned.items() if found})


def _finished(before: Analysis, analysis: Analysis, options: Options) -> dict[str, str]:
    """With the edits that come last, and the reminders for `undo`."""
    planned = defaultdict(list)
    for rule in (rule for rule in RULES.values() if rule.comes_last):
        for finding in rule.find(analysis, options):
            uses_runtime = header.runtime_uses(analysis, finding.source)
            if finding.edit and uses_runtime and not _why_off(rule, finding, options):
                planned[finding.source].append(finding.edit)
    lifting_in, texts = list(planned), {}
    for path, source in analysis.project.sources.items():
        found = [*planned[source], *reminder_edits(before, analysis, path)]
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


def _on_given_line(note: Note, flat: Source, given: Source) -> Note:
    if flat is given:
        return note
    # Lowering only removes lines, and changes indentation.
    remaining = iter(enumerate(given.lines, 1))
    for line in flat.lines[: note.line]:
        number = next((number for number, text in remaining if text.strip() == line.strip()), note.line)
        note = dataclasses.replace(note, line=number)
    return note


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
