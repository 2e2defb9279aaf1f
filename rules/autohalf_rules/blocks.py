"""Finds or makes the autocast block around a model call. Both casting rules use it."""

import ast

from . import edits
from .analysis import Analysis, trees
from .analysis.backward_sites import BackwardSite
from .analysis.patterns.own_amp import is_kept_in_fp32
from .analysis.source import Function, Source
from .findings import Finding, Options


def block_finding(
    analysis: Analysis, source: Source, call: ast.Call, message: str, refusal: str | None, *, logits: bool = False
) -> Finding:
    block = next((node for node in source.enclosing(call) if is_block(analysis, source, node)), None)
    undo = edits.unenclose(source, block) if isinstance(block, ast.With) and len(block.items) == 1 else None
    leader = source.line_leader(call)
    if not refusal and block is None:
        refusal = obstacle(source, call, leader)
    if refusal:
        return Finding(source, call, f"stays as it is: {refusal}", undo=undo, declined=True)
    if isinstance(block, ast.With):
        outdated = bool(getattr(block.items[0].context_expr, "keywords", None)) != logits
        return Finding(source, call, message, edit=undo if outdated else None, undo=undo)  # the next pass encloses it
    return Finding(source, call, message, edit=edits.Enclose(leader, logits))


def own_precision(analysis: Analysis, options: Options, source: Source, call: ast.Call) -> str | None:
    """Why this call gets no block. At O0 a block casts nothing, and only shows the runtime where the models are."""
    if (sign := analysis.existing_precision) and not sign.is_driver:
        return sign.reason if sign.is_engine or options.precision else None
    if options.precision and analysis.own_amp and is_kept_in_fp32(analysis.project, source, call):
        return "the script switches autocast off here"
    return None


def is_left_to_framework(analysis: Analysis, site: BackwardSite) -> bool:
    """Whether this pass is a framework's, as against that of a hand-written loop beside it."""
    if not (sign := analysis.existing_precision) or not sign.is_driver:
        return False
    return site.kind == "foreign" or (site.kind == "backward" and not site.converted and bool(site.call.args))


def is_block(analysis: Analysis, source: Source, node: ast.AST) -> bool:
    items = node.items if isinstance(node, ast.With) else []
    return any(analysis.project.is_call_to(source, item.context_expr, "autohalf.autocast") for item in items)


def obstacle(source: Source, call: ast.Call, leader: ast.stmt) -> str | None:
    if isinstance(leader, Function | ast.ClassDef):
        return "the call shares its line with a definition; give it a line of its own"
    body = getattr(leader, "body", None)
    if body and not source.indent_of(body[0]).strip():
        return "the call is in the first line of a block; assign its result to a variable first"
    following = source.next_sibling(leader)
    if isinstance(leader, ast.Expr) and following and ast.unparse(following) == "__autohalf_cell__":
        return "the cell shows this value, which it would not from inside a block"
    if any(isinstance(ancestor, ast.Lambda) for ancestor in source.enclosing(call)):
        return "a block cannot go inside a lambda"
    inside = (node for statement in source.statements_on_line(leader) for node in trees.walk(statement))
    if any(isinstance(node, ast.Yield | ast.YieldFrom | ast.Await) for node in inside):
        return "the block would stay open across a yield; assign the result to a variable first"
    if any("torch.jit.script" in ast.unparse(d) for d in getattr(source.scope_of(call), "decorator_list", [])):
        return "TorchScript compiles this function"
    return None
