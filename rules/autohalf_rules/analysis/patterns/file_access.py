"""The calls that change files, which are rank 0's, and those that look at what they have written."""

import ast
from collections.abc import Iterator

from .. import trees
from ..origins import origins
from ..project import Project
from ..source import Source, last_name

_WRITERS = frozenset({
    "torch.save", "torch.jit.save", "torch.onnx.export", "numpy.save", "numpy.savez", "numpy.savez_compressed",
    "numpy.savetxt", "os.mkdir", "os.makedirs", "os.remove", "os.unlink", "os.rename", "os.replace", "os.symlink",
    "os.link", "shutil.copy", "shutil.copy2", "shutil.copyfile", "shutil.copytree", "shutil.move", "shutil.rmtree",
    "shutil.make_archive", "joblib.dump", "scipy.io.savemat",
})  # fmt: skip
_WRITING_NAMES = frozenset({
    "SummaryWriter", "savefig", "save_image", "save_pretrained", "save_file", "to_csv", "write_text", "write_bytes",
    "mkdir", "imwrite", "imsave", "unlink", "rmdir", "touch", "symlink_to", "to_pickle", "to_parquet", "to_excel",
})  # fmt: skip
_OPENERS = frozenset({"builtins.open", "io.open", "gzip.open", "bz2.open", "lzma.open", "codecs.open"})
_READERS = _OPENERS | {
    "numpy.load", "numpy.loadtxt", "joblib.load", "torch.jit.load", "glob.glob", "os.listdir", "os.path.isfile",
    "os.path.isdir", "os.path.getsize", "os.path.getmtime",
}  # fmt: skip
_READING_NAMES = frozenset({
    "read_csv", "read_pickle", "read_parquet", "read_text", "read_bytes", "load_file", "from_pretrained", "exists",
    "is_file", "glob", "iterdir", "stat", "open",
})  # fmt: skip
_PATH_IS_SECOND = ("save_image", "save_file", "dump")


def writes(project: Project, source: Source, call: ast.Call, func: ast.expr) -> bool:
    """`func` is the callee, without a wrapper of ours."""
    name, names = last_name(func), project.full_names(source, func)
    if name in _WRITING_NAMES or not _WRITERS.isdisjoint(names):
        return True
    if name in ("rename", "replace"):  # a path's. A string's and a table's take more, or give a result
        return len(call.args) == 1 and not call.keywords and isinstance(source.parent[call], ast.Expr)
    is_of_path = name == "open" and not names
    given = [*call.args[not is_of_path :][:1], *(option.value for option in call.keywords if option.arg == "mode")]
    modes = [getattr(made, "value", None) for mode in given for _, made in origins(project, source, mode)]
    is_writing = [isinstance(mode, str) and mode[:1] in "wax" and set(mode) <= set("waxbt+") for mode in modes]
    return (is_of_path or not _OPENERS.isdisjoint(names)) and bool(modes) and all(is_writing)


def reads_what_is_written(project: Project, source: Source, call: ast.Call) -> bool:
    """Paths are matched by the variables and the strings in them."""
    if last_name(call.func) not in _READING_NAMES and _READERS.isdisjoint(project.full_names(source, call.func)):
        return False
    return not project.derived(_written).isdisjoint(_parts_of_path(project, source, call, call.func))


def _written(project: Project) -> set[str]:
    found: set[str] = set()
    for source, call in project.calls:
        func = call.func.args[0] if project.is_call_to(source, call.func, "autohalf.on_rank_0") else call.func  # type: ignore[attr-defined]
        if writes(project, source, call, func):
            found.update(_parts_of_path(project, source, call, func))
    return found


def _parts_of_path(project: Project, source: Source, call: ast.Call, func: ast.expr) -> Iterator[str]:
    names = project.full_names(source, func)
    if any(name.startswith("torch.") and name != "torch.jit.load" for name in names):
        paths = call.args[1:]
    elif any(name.startswith(("os.", "shutil.")) for name in names):
        paths = call.args
    else:
        paths = call.args[last_name(func) in _PATH_IS_SECOND :][:1]
    if isinstance(func, ast.Attribute) and not names and not last_name(func).startswith(("save", "to_", "from_")):  # type: ignore[union-attr]
        paths = [func.value]
    for owner, path in (made for given in paths for made in [(source, given), *origins(project, source, given)]):
        for node in trees.walk(path):
            is_inner = isinstance(owner.parent[node], ast.Attribute) or getattr(owner.parent[node], "func", 0) is node
            if isinstance(node, ast.Constant) and isinstance(node.value, str) and len(node.value) > 2:
                yield node.value
            elif isinstance(node, ast.Name | ast.Attribute) and (node is path or not is_inner):
                yield str(last_name(node))
