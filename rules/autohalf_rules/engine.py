"""Runs the rules over a project until nothing is left to change."""

import warnings
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from . import edits, header
from .analysis import Analysis
from .analysis.project import ImportLinks, Project
from .analysis.source import Source
from .catalog import RULES
from .findings import Finding, Note, Options, Rule
from .verify import RewriteError, check_compiles, check_same_program

# Taking an earlier conversion's block back frees its statements for the next pass, and the header follows last.
MAX_PASSES = 4


@dataclass(frozen=True)
class Rewrite:
    texts: dict[str, str]  # of the files that changed
    notes: list[Note]


def rewrite(analysis: Analysis, options: Options) -> Rewrite:
    """The last pass changes nothing, which shows that converting again would not either."""
    project = analysis.project
    original = {path: source.text for path, source in project.sources.items()}
    changed, notes = _one_pass(analysis, options)
    texts = dict(original)
    for _ in range(MAX_PASSES):
        if not changed:
            return Rewrite({path: text for path, text in texts.items() if text != original[path]}, notes)
        for path, text in changed.items():
            check_compiles(path, text)
        texts |= changed
        unchanged = {path: source for path, source in analysis.project.sources.items() if path not in changed}
        analysis = analyse(changed, project.entry.path, project.links, unchanged)
        for path in changed:
            check_same_program(project.sources[path], analysis.project.sources[path])
        changed, _ = _one_pass(analysis, options)
    raise RewriteError(f"converting {', '.join(changed)} does not settle")


def analyse(
    texts: Mapping[str, str], entry: str, links: ImportLinks, parsed: Mapping[str, Source] | None = None
) -> Analysis:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the script's own invalid escapes
        sources = {**(parsed or {}), **{path: Source(path, text) for path, text in texts.items()}}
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
            if applied and finding.edit:
                planned[source].append(finding.edit)
                needs_runtime |= set() if rule.name == "non-blocking" else {source}
            elif not applied and finding.undo:
                undone[source][finding.undo.start] = finding.undo
            if rule.is_needed(options) or finding.undo:
                message = finding.message if finding.declined or not off else f"left alone: {off}"
                notes.append(Note(rule.name, source.path, finding.node.lineno, applied, message))

    project = analysis.project
    needs_runtime |= {source for source in project.sources.values() if header.runtime_uses(analysis, source)}
    arguments = options.configure_arguments if needs_runtime or options.tf32 else None
    if arguments:
        line = header.configure_anchor(analysis).lineno
        notes.append(Note("configure", project.entry.path, line, True, f"the settings are {arguments}"))
    changed = {}
    for source in project.sources.values():
        wanted = arguments if source is project.entry else None
        heading = header.header_edits(analysis, source, uses_runtime=source in needs_runtime, arguments=wanted)
        if all_edits := [*heading, *undone[source].values(), *planned[source]]:
            changed[source.path] = edits.apply(source, all_edits)
    return changed, sorted(dict.fromkeys(notes), key=lambda note: (note.path, note.line))


def _why_off(rule: Rule, finding: Finding, options: Options) -> str | None:
    if not rule.is_needed(options):
        return "not needed at O0"
    if rule.name not in options.rules:
        return "the rule is not selected"
    return "a comment switches the rule off" if finding.source.is_ignored(rule.name, finding.node) else None
