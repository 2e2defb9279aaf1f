"""How likely a call is to run a model.

The runtime finds the real models among the calls in a block, so a block too many only lengthens the diff, and a block
too few only leaves something in fp32.
"""

import ast
import enum
import functools
from collections import defaultdict
from collections.abc import Iterator

from . import trees
from .origins import origins
from .project import Binding, Project
from .source import Function, Source, last_name
from .vocabulary import MODULE_CLASSES, PLAIN_METHODS


class Grade(enum.IntEnum):
    NO = 0
    UNKNOWN_METHOD = 1
    CALLABLE = 2  # some object is called
    MODEL = 3


_MODULE_METHODS = ("parameters", "named_parameters", "eval", "load_state_dict", "named_modules")
_RUNNERS = ("checkpoint", "checkpoint_sequential", "functional_call", "data_parallel")
_MODEL_MAKERS = ("torch.compile", "torch.load", "torch.hub.load", "torchvision.models.", "timm.create_model")
_NOT_MODELS = ("Tokenizer", "Processor", "Config", "Extractor")  # these have a `from_pretrained` too
_WITH_CONTEXTS = frozenset({ast.With, ast.AsyncWith, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef})
_WITHOUT_GRADIENTS = ("no_grad", "inference_mode")


class ModelCalls:
    def __init__(self, project: Project, trainers: set[ast.AST]) -> None:
        """`trainers` are the scopes that call backward themselves."""
        self._project, self._trainers = project, trainers
        self._summaries: dict[ast.AST, Grade] = {}
        self._objects: dict[tuple, Grade] = {}
        self._own_objects: dict[tuple[ast.AST, object], bool] = {}
        self._module_classes: dict[ast.AST, bool] = {}
        self.treated_as_modules = {
            last_name(call.func.value)
            for method in _MODULE_METHODS
            for _, call in project.calls_by_name.get(method, [])
            if isinstance(call.func, ast.Attribute) and not (method == "eval" and (call.args or call.keywords))
        } - {"self", None}

    @functools.cached_property
    def _calls_in(self) -> dict[ast.AST, list[ast.Call]]:
        found = defaultdict(list)
        for source, call in self._project.calls:
            found[source.scope_of(call)].append(call)
        return found

    def grade(self, source: Source, call: ast.Call, *, through_functions: bool = True) -> Grade:
        callee = call.func
        if names := self._project.full_names(source, callee):
            return self._grade_library_call(source, call, names)
        if isinstance(callee, ast.Attribute) and not self._project.meanings(source, callee):
            return self._grade_method(source, callee, through_functions)
        definitions = self._project.definitions(source, callee)
        if definitions and all(binding.kind in ("function", "class") for binding in definitions):
            return max(map(self._summary, definitions)) if through_functions else Grade.NO
        grade = self._grade_object(source, callee)
        return Grade.UNKNOWN_METHOD if grade is Grade.CALLABLE and not call.args and not call.keywords else grade

    def functions_run_by(self, source: Source, call: ast.Call) -> list[Binding]:
        found = [binding for binding in self._project.definitions(source, call.func) if binding.kind == "function"]
        if not isinstance(call.func, ast.Attribute) or call.func.attr not in self._project.methods:
            return found
        if self._project.meanings(source, call.func):
            return found
        if call.func.attr not in PLAIN_METHODS or self._is_own_object(source, call.func.value):
            found += self._methods(source, call.func)
        return found

    def reached_from(self, calls: list[tuple[Source, ast.Call]]) -> set[ast.AST]:
        reached: set[ast.AST] = set()
        calls = list(calls)
        while calls:
            for function in self.functions_run_by(*calls.pop()):
                if function.node not in reached:
                    reached.add(function.node)
                    calls += [(function.source, call) for call in self._calls_in[function.node]]
        return reached

    def _grade_library_call(self, source: Source, call: ast.Call, names: list[str]) -> Grade:
        if any(name.startswith("torch.") and name.endswith(_RUNNERS) for name in names):
            return Grade.MODEL
        if any(name.startswith(("torch.", "builtins.", "copy.", "autohalf.")) for name in names):
            return Grade.NO
        handed_a_model = any(last_name(argument) in self.treated_as_modules for argument in call.args)
        return Grade.UNKNOWN_METHOD if handed_a_model else Grade.NO

    def _grade_method(self, source: Source, callee: ast.Attribute, through_functions: bool) -> Grade:
        name, owner = callee.attr, callee.value
        if isinstance(owner, ast.Call) and last_name(owner.func) == "super":
            inherited = self._project.methods_named(source, name) if through_functions and name != "__init__" else []
            return max(map(self._summary, inherited), default=Grade.NO)
        redefined = name in self._project.methods or name in self._project.attributes
        if name in PLAIN_METHODS and not (redefined and self._is_own_object(source, owner)):
            return Grade.NO
        if methods := self._methods(source, callee):
            counted = [m for m in methods if through_functions or self.in_module_class(m.source, m.node)]
            return max(map(self._summary, counted), default=Grade.NO)
        if name in self._project.attributes:
            return self._grade_object(source, callee)
        return Grade.MODEL if self._grade_object(source, owner) is Grade.MODEL else Grade.UNKNOWN_METHOD

    def _methods(self, source: Source, callee: ast.Attribute) -> list[Binding]:
        """Those of the object's own class where that is plain to see, and otherwise all that have the name."""
        named = self._project.methods_named(source, callee.attr)
        made = origins(self._project, source, callee.value) if len(named) > 1 else []
        classes = {cls.node for origin in made for cls in self._classes_made_by(*origin)}
        return [method for method in named if method.source.scope_of(method.node) in classes] or named

    def _is_own_object(self, source: Source, owner: ast.expr) -> bool:
        if isinstance(owner, ast.Name) and owner.id == "self" or last_name(owner) in self.treated_as_modules:
            return True
        key = source.scope_of(owner), owner.id if isinstance(owner, ast.Name) else owner
        if key not in self._own_objects:
            found = origins(self._project, source, owner)
            self._own_objects[key] = any(True for origin in found for _ in self._classes_made_by(*origin))
        return self._own_objects[key]

    def _classes_made_by(self, source: Source, node: ast.expr) -> Iterator[Binding]:
        if isinstance(node, ast.Call):
            yield from (binding for binding in self._project.definitions(source, node.func) if binding.kind == "class")

    def _grade_object(self, source: Source, node: ast.expr) -> Grade:
        if last_name(node) in self.treated_as_modules or (
            last_name(node) == "self" and self.in_module_class(source, node)
        ):
            return Grade.MODEL
        key = source, source.scope_of(node), ast.unparse(node)
        if key not in self._objects:
            self._objects[key] = Grade.CALLABLE
            grades = [self._grade_origin(*origin) for origin in origins(self._project, source, node)]
            self._objects[key] = max(grades, default=Grade.CALLABLE)
        return self._objects[key]

    def _grade_origin(self, source: Source, node: ast.expr) -> Grade:
        if isinstance(node, ast.Constant):
            return Grade.NO
        if isinstance(node, ast.Lambda):
            inner = [self.grade(source, call) for call in trees.walk(node.body) if isinstance(call, ast.Call)]
            return max(inner, default=Grade.NO)
        if not isinstance(node, ast.Call):
            functions = [binding for binding in self._project.definitions(source, node) if binding.kind != "parameter"]
            if functions or self._project.full_names(source, node):
                return max(map(self._summary, functions), default=Grade.NO)
            return Grade.CALLABLE
        if classes := list(self._classes_made_by(source, node)):
            return max(map(self._grade_instance, classes))
        if self._project.is_call_to(source, node, "functools.partial") and node.args:
            return self.grade(source, ast.Call(node.args[0], [], []))
        for name in self._project.full_names(source, node.func):
            if (name.startswith("torch.") and name.endswith("Loss")) or any(word in name for word in _NOT_MODELS):
                return Grade.NO
            if name.startswith(("torchvision.transforms.", "collections.")) or name.endswith("_grad"):
                return Grade.NO
            is_layer = name.startswith("torch.nn.") and name.rpartition(".")[2] in MODULE_CLASSES
            if is_layer or name.startswith(_MODEL_MAKERS) or name.endswith(".from_pretrained"):
                return Grade.MODEL
        return Grade.CALLABLE

    def _grade_instance(self, cls: Binding) -> Grade:
        if self._is_module_class(cls.source, cls.node):
            return Grade.MODEL
        own = [m for m in self._project.methods.get("__call__", []) if m.source.scope_of(m.node) is cls.node]
        return max(map(self._summary, own), default=Grade.CALLABLE)

    def _summary(self, function: Binding) -> Grade:
        """Of the calls in a function that do not get a block of their own."""
        if function.kind != "function" or function.node in self._trainers:
            return Grade.NO
        if function.node not in self._summaries:
            self._summaries[function.node] = Grade.NO
            source = function.source
            calls = [call for call in self._calls_in[function.node] if not self.gradient_free_region(source, call)]
            best = max((self.grade(source, call) for call in calls), default=Grade.NO)
            self._summaries[function.node] = best if best >= Grade.CALLABLE else Grade.NO
        return self._summaries[function.node]

    def _is_module_class(self, source: Source, cls: ast.AST) -> bool:
        if not isinstance(cls, ast.ClassDef):
            return False
        if cls not in self._module_classes:
            self._module_classes[cls] = False
            self._module_classes[cls] = any(
                base.startswith("torch.nn.") or base.endswith(("PreTrainedModel", ".LightningModule"))
                if isinstance(base, str)
                else isinstance(base, Binding) and self._is_module_class(base.source, base.node)
                for written in cls.bases
                for base in self._project.meanings(source, written)
            )
        return self._module_classes[cls]

    def in_module_class(self, source: Source, node: ast.AST) -> bool:
        return any(self._is_module_class(source, ancestor) for ancestor in source.ancestors(node))

    def is_inside_model(self, source: Source, node: ast.AST) -> bool:
        """Code that runs only when a model is called or built, and that trains nothing itself."""
        scope = source.scope_of(node)
        is_part = isinstance(scope, Function) and scope.name in ("forward", "__init__") and scope not in self._trainers
        bases = getattr(source.scope_of(scope), "bases", []) if is_part else []
        return is_part and (self.in_module_class(source, node) or "Function" in map(last_name, bases))

    def gradient_free_region(self, source: Source, node: ast.AST) -> ast.AST | None:
        for ancestor in source.enclosing(node):
            if type(ancestor) not in _WITH_CONTEXTS:
                continue
            contexts = [item.context_expr for item in getattr(ancestor, "items", [])]
            for context in contexts + getattr(ancestor, "decorator_list", []):
                name = last_name(context.func if isinstance(context, ast.Call) else context)
                switch = [ast.unparse(argument) for argument in getattr(context, "args", [])]
                if name in _WITHOUT_GRADIENTS or (name == "set_grad_enabled" and switch == ["False"]):
                    return ancestor
                if name == "enable_grad":
                    return None
        return None
