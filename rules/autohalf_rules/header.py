"""The `import autohalf` line of each edited file, and the script's `configure` line."""

import ast
from collections.abc import Iterator

from . import edits
from .analysis import Analysis, trees
from .analysis.runtime_names import RENAMED
from .analysis.source import Source

_IMPORTS = (ast.Import, ast.ImportFrom)


def configure_call(analysis: Analysis) -> ast.Call | None:
    project = analysis.project
    return next((call for source, call in project.calls_to("autohalf.configure") if source is project.entry), None)


def configure_anchor(analysis: Analysis) -> ast.stmt | ast.expr:
    """The line that notes on settings point to."""
    entry = analysis.project.entry
    return configure_call(analysis) or _last_of_header(analysis, entry) or entry.tree.body[0]


def runtime_uses(analysis: Analysis, source: Source) -> list[ast.Name]:
    if not any(alias.name == "autohalf" for alias in source.all(ast.alias)):
        return []
    configure = configure_call(analysis)
    own = {configure.func.value} if configure and isinstance(configure.func, ast.Attribute) else set()
    return [name for name in source.names.get(source.runtime_alias, ()) if name not in own]


def renamings(source: Source) -> Iterator[edits.Edit]:
    """Brings an earlier release's calls to today's names, so that the rules know only those."""
    for name in source.names.get(source.runtime_alias, []):
        if isinstance(user := source.parent[name], ast.Attribute) and user.attr in RENAMED:
            end = source.span(user)[1]
            yield edits.replace(end - len(user.attr), end, RENAMED[user.attr])


def header_edits(
    analysis: Analysis, source: Source, *, uses_runtime: bool, arguments: str | None
) -> Iterator[edits.Edit]:
    """`arguments` are those of the `configure` line, for the one file that should have it."""
    alias = source.runtime_alias
    for_whole_file = (s for s in source.all(ast.Import) if source.scope_of(s) is source.tree)
    imported = next((s for s in for_whole_file if any(a.name == "autohalf" for a in s.names)), None)
    existing = configure_call(analysis) if source is analysis.project.entry else None
    line = f"{alias}.configure({arguments})"
    if existing and arguments is not None:
        if ast.dump(existing) != ast.dump(ast.parse(line, mode="eval").body):  # a formatter may have rewrapped it
            yield edits.replace(*source.span(existing), line)
        return
    if existing or (imported and not uses_runtime and arguments is None):
        yield from _removals(source, imported if not uses_runtime else None, existing)
        return
    lines = [] if imported or not (uses_runtime or arguments) else [_import_line(alias)]
    lines += ["", line] if arguments is not None else []
    if lines:
        is_at_top = imported is not None and imported in source.tree.body
        yield below_imports(analysis, source, lines, source.line_leader(imported) if imported and is_at_top else None)


def below_imports(analysis: Analysis, source: Source, lines: list[str], last: ast.stmt | None = None) -> edits.Edit:
    last, newline = last or _last_of_header(analysis, source), source.newline
    offset = source.end_of_line(source.statements_on_line(last)[-1]) if last else _top(source)
    return edits.insert_line(source, offset, newline.join(lines))


def above_our_import(analysis: Analysis, source: Source, lines: list[str]) -> edits.Edit:
    """Tools that sort imports move a comment along with the line below it."""
    ours = (s for s in source.tree.body if isinstance(s, ast.Import) and any(a.name == "autohalf" for a in s.names))
    if (imported := next(ours, None)) is None:
        return below_imports(analysis, source, lines)
    return edits.insert_line(
        source, source.start_of_line(source.line_leader(imported).lineno), source.newline.join(lines)
    )


def _import_line(alias: str) -> str:
    return "import autohalf" if alias == "autohalf" else f"import autohalf as {alias}"


def _removals(source: Source, imported: ast.Import | None, configure: ast.Call | None) -> Iterator[edits.Edit]:
    for node in (imported, configure):
        statement = source.statement_of(node) if node else None
        if statement not in source.tree.body or statement is None or len(getattr(statement, "names", "1")) > 1:
            continue
        if source.starts_line(statement) and len(source.statements_on_line(statement)) == 1:
            blank_above = node is configure and not source.lines[statement.lineno - 2].strip()
            yield edits.remove_lines(source, statement.lineno - blank_above, statement.end_lineno or 0)


def _last_of_header(analysis: Analysis, source: Source) -> ast.stmt | None:
    """The statement that ends the file's imports: those up to torch's, which set-up may precede."""
    last: ast.stmt | None = None
    seen_torch, body = False, source.tree.body
    for index, statement in enumerate(body):
        if isinstance(statement, _IMPORTS):
            if _runs_models_on_import(analysis, source, statement):
                break
            last = statement
            seen_torch |= "torch" in ast.unparse(statement)
        elif index == 0 and ast.get_docstring(source.tree) is not None:
            last = statement
        elif seen_torch or not _is_set_up(statement):
            break
    return source.line_leader(last) if last else None


def _is_set_up(statement: ast.stmt) -> bool:
    calls = [ast.unparse(node.func) for node in trees.walk(statement) if isinstance(node, ast.Call)]
    harmless = ("sys.", "os.", "warnings.", "matplotlib.", "mpl.", "logging.", "str", "Path")
    return not isinstance(statement, ast.FunctionDef | ast.ClassDef) and all(
        call.startswith(harmless) for call in calls
    )


def _runs_models_on_import(analysis: Analysis, source: Source, statement: ast.Import | ast.ImportFrom) -> bool:
    """Then the settings have to come first."""
    project = analysis.project
    names = [alias.name for alias in statement.names]
    if isinstance(statement, ast.ImportFrom):
        names = ["." * statement.level + (statement.module or "")]
    imported = (project.links.get((source.path, name)) for name in names)
    return source is project.entry and not analysis.files_that_train_on_import.isdisjoint(imported)


def _top(source: Source) -> int:
    """Below the shebang, the encoding and the licence."""
    count = next((n for n, line in enumerate(source.lines) if not line.startswith("#")), len(source.lines))
    return source.start_of_line(count + 1)
