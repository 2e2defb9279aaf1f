"""What the rules need to know about a project, worked out once."""

import ast
import functools

from .backward_sites import BackwardSite, find_backward_sites
from .existing_precision import Sign, find_existing_precision
from .frameworks import find_drivers
from .model_calls import Grade, ModelCalls
from .patterns.hazards import Hazard, late_second_derivatives, second_derivatives
from .patterns.host_work import functions_run
from .patterns.needed_waits import unfinished_copy
from .patterns.own_amp import find_own_amp
from .patterns.stock_hazards import fp16_hazard
from .project import Project
from .slicing import Call, forward_calls
from .source import Source
from .training_loops import training_loops


class Analysis:
    def __init__(self, project: Project) -> None:
        self.project = project
        self.backward_sites = find_backward_sites(project)
        self.drivers = find_drivers(project)
        self.models = ModelCalls(project, {site.source.scope_of(site.call) for site in self.backward_sites})

    @functools.cached_property
    def existing_precision(self) -> Sign | None:
        return find_existing_precision(self)

    @functools.cached_property
    def own_amp(self) -> Hazard | None:
        return find_own_amp(self)

    @functools.cached_property
    def fp16_hazard(self) -> Hazard | None:
        return fp16_hazard(self)

    @functools.cached_property
    def training_calls(self) -> dict[BackwardSite, list[Call]]:
        return {site: forward_calls(self.project, self.models, site) for site in self.backward_sites}

    @functools.cached_property
    def files_that_train_on_import(self) -> set[str]:
        return {site.source.path for site in self.backward_sites if site.source.scope_of(site.call) is site.source.tree}

    @functools.cached_property
    def training_loops(self) -> dict[ast.AST, Source]:
        return training_loops(self)

    @functools.cached_property
    def functions_in_steps(self) -> dict[ast.AST, Source]:
        """Those that the training loops run."""
        found = (functions_run(self, source, loop) for loop, source in self.training_loops.items())
        return {function: source for some in found for function, source in some.items()}

    @functools.cached_property
    def second_derivatives(self) -> Hazard | None:
        return second_derivatives(self.project)

    @functools.cached_property
    def late_second_derivatives(self) -> Hazard | None:
        return self.second_derivatives and late_second_derivatives(self.project)

    @functools.cached_property
    def unfinished_copy(self) -> Hazard | None:
        return unfinished_copy(self.project)

    @functools.cached_property
    def other_model_calls(self) -> list[tuple[Source, ast.Call, bool]]:
        """Model calls that feed no backward pass, each with whether it is known to be evaluation or inference."""
        models = self.models
        training = [call for calls in self.training_calls.values() for call in calls]
        taken = {source.statement_of(call) for source, call in training}
        candidates = [
            (source, call)
            for source, call in self.project.calls
            if source.statement_of(call) not in taken and not models.is_inside_model(source, call)
        ]
        evaluation = self._evaluation_calls(candidates)
        covered, chosen = models.reached_from(training + evaluation), set(evaluation)
        rest = [
            (source, call, not self.backward_sites)
            for source, call in candidates
            if (source, call) not in chosen
            and source.scope_of(call) not in covered
            and not models.in_module_class(source, call)
            and not any(isinstance(node, ast.Lambda) for node in source.enclosing(call))
            and (source is self.project.entry or not self.backward_sites)
            and models.grade(source, call, through_functions=False) is Grade.MODEL
        ]
        return [(source, call, True) for source, call in evaluation] + rest

    def _evaluation_calls(self, candidates: list[Call]) -> list[Call]:
        by_region: dict[ast.AST, list[tuple[Grade, Source, ast.Call]]] = {}
        for source, call in candidates:
            if region := self.models.gradient_free_region(source, call) or self._mode_switch_before(source, call):
                by_region.setdefault(region, []).append((self.models.grade(source, call), source, call))
        chosen = []
        for region, graded in by_region.items():
            sure = isinstance(region, ast.Call) or any(grade is Grade.MODEL for grade, _, _ in graded)
            chosen += [(s, call) for grade, s, call in graded if grade >= (Grade.MODEL if sure else Grade.CALLABLE)]
        return chosen

    @functools.cached_property
    def _mode_switches(self) -> dict[ast.AST, list[tuple[ast.Call, bool]]]:
        found: dict[ast.AST, list[tuple[ast.Call, bool]]] = {}
        for name in ("eval", "train"):
            for source, call in self.project.calls_by_name.get(name, []):
                if isinstance(call.func, ast.Attribute) and not call.args:
                    found.setdefault(source.scope_of(call), []).append((call, name == "eval"))
        return found

    def _mode_switch_before(self, source: Source, call: ast.Call) -> ast.Call | None:
        """The `.eval()` that is in force at this call, if no `.train()` has followed."""
        earlier = [
            switch for switch in self._mode_switches.get(source.scope_of(call), []) if switch[0].lineno <= call.lineno
        ]
        latest = max(earlier, key=lambda switch: switch[0].lineno, default=None)
        return latest[0] if latest and latest[1] else None
