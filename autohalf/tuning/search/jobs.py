"""Puts one run, of a script or of a launch command, under the protection."""

import dataclasses
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ...convert.output.diffs import Change
from ..measurement import Plan
from ..request import Request
from ..sandbox.job import DEVICES, Job, copy_root, python_module
from ..sandbox.launch import Outcome, RunningJob, new_scratch
from .budget import Budget, OutOfTime
from .environment import cache_variables, download_caches

SHOWN_OUTPUT_LINES = 12


@dataclass
class Work:
    """Its command line is `probe`, the plan's file, `program` and `arguments`."""

    probe: list[str]
    program: list[str]
    arguments: list[str]
    plan: Plan  # whose folders are filled in as it starts
    changes: list[Change] = field(default_factory=list)
    sources: list[str] = field(default_factory=list)
    downloads: dict[str, str] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)
    is_warm: bool = False


def launcher(command: Sequence[str], plan: Plan) -> Work:
    return Work(python_module("autohalf.tuning.probe.commands.main"), [], list(command), plan)


class Jobs:
    def __init__(self, request: Request, protection: str, project: Path, cache: Path) -> None:
        self._request, self._protection, self._project = request, protection, project
        # Not the whole cache: only the run that fills it may write to the folder of downloads.
        self.shared = Path(os.path.realpath(cache / "shared"))

    def run(
        self, folder: Path, work: Work, environment: Mapping[str, str], timeout: float, budget: Budget
    ) -> tuple[Plan, Outcome]:
        """The results and the output are left in `folder`."""
        allowed = budget.allowance(timeout)
        plan, job = self.start(folder, work, environment)
        outcome = job.finish(allowed)
        (folder / "output.txt").write_text(outcome.output, encoding="utf-8")
        if outcome.status is None and allowed < timeout:
            raise OutOfTime
        return plan, outcome

    def start(self, folder: Path, work: Work, environment: Mapping[str, str]) -> tuple[Plan, RunningJob]:
        job, plan = self._job(folder, work)
        return plan, RunningJob(job, environment, warm=work.is_warm)

    def _job(self, folder: Path, work: Work) -> tuple[Job, Plan]:
        request, scratch, replacements = self._request, new_scratch(), {}
        for number, change in enumerate(work.changes):
            Path(holder := os.path.join(scratch, f"converted{number}")).write_bytes(change.after)
            replacements[str(change.path)] = holder
        self.shared.mkdir(parents=True, exist_ok=True)
        own: Iterable = (folder, self.shared, *filter(None, [work.plan.survey]))
        kept = [os.path.realpath(p) for p in (*own, *download_caches(self._project), *request.allow_write)]
        copy = None if self._protection == "overlay" else copy_root(scratch)
        writable = [scratch, *kept, *DEVICES]
        plan = dataclasses.replace(work.plan, folder=kept[0], project=str(self._project), copy=copy, writable=writable)
        Path(plan_path := os.path.join(kept[0], "plan.json")).write_text(json.dumps(dataclasses.asdict(plan)))
        variables = cache_variables(self.shared, Path(scratch))
        variables |= {"AUTOHALF_ALLOW_UPLOAD": ",".join(request.allow_upload)}
        job = Job(
            protection=self._protection,
            project=str(self._project),
            folder=os.getcwd(),
            scratch=scratch,
            command=[*work.probe, plan_path, *work.program],
            kept=kept,
            sources=work.sources,
            arguments=work.arguments,
            replacements=replacements,
            downloads=work.downloads,
            variables=variables | work.variables,
        )
        return job, plan


def last_lines(log: Path | None) -> str:
    """Of a run's output, to follow an error message."""
    lines = (log.read_text(encoding="utf-8") if log else "").replace("\r", "\n").strip().splitlines()
    return "".join(f"\n  | {line[:200]}" for line in lines[-SHOWN_OUTPUT_LINES:])
