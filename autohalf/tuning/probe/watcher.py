"""Counts a script's steps from inside, records what they computed and cost, and ends the process."""

import contextlib
import functools
import inspect
import os
import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ...common.after_import import patch
from ...runtime.core import activity
from ...runtime.core.activity import Event
from ...runtime.core.autograd_graph import ancestry
from ...runtime.core.state import runtime
from ...runtime.core.thread_state import thread
from ...runtime.data import loading
from ..measurement import Measurement, Plan, own_rank
from . import children, dropout
from .clock import GpuProfile, Mark, mean_step
from .deliveries import Deliveries
from .frames import scripts_frame
from .gate import STEPS_BEFORE, Gate
from .models import DTYPE_NAMES, Models
from .preloading import PRELOADED
from .races import Races
from .seeds import Seeds
from .sketches import sketch
from .traits.rows import Rows

FEWEST_COMPARED, MOST_COMPARED, COMPARING_S = 8, 20, 4.0
FEWEST_TIMED, USUAL_TIMED, MOST_TIMED, TIMING_S = 6, 40, 400, 3.0
WARM_UP_STEPS = 3
QUIET_STEPS, LONGEST_SETTLING_S = 8, 15.0  # varying shapes go on being captured long after the compared steps
LONGEST_RACE_S = 60.0
PROFILED_STEPS, MEMORY_EVERY = 3, 16
FIRST_LOSS_SCALE = 1024.0


def _outside_compiler(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        # A script that compiles its whole step would otherwise recompile for every value of the counters.
        return (torch.compiler.disable(method) if torch.compiler.is_compiling() else method)(*args, **kwargs)

    return call


class Watcher:
    """A step is one update by the first optimizer to make any, or else one pass through the first backward call."""

    def __init__(self, plan: Plan, measurement: Measurement, seeds: Seeds, on_start: Callable[[], None]) -> None:
        """`on_start` is called before the first forward pass."""
        self.plan, self.found, self.process = plan, measurement, os.getpid()
        self.seeds, self.on_start = seeds, on_start
        self.compared, self.timed = plan.compared_steps, plan.timed_steps
        self.marks: list[Mark] = []
        self.replays: list[int] = []  # so far, at each mark
        self.losses: list[dict[int, list[Tensor]]] = [{}]
        self.later_losses: list[Tensor] = []
        self.sites: dict[tuple, int] = {}
        self.has_optimizers = False
        self.leader: tuple | None = None
        self.open_steps, self.in_backward = 0, False
        self.unusual, self.captures, self.audits = False, 0, 0
        self.started_s: float | None = None
        self.postponed = self.first_seed = 0
        self.scaled: tuple[Any, Any] = None, None  # the latest loss that a GradScaler was given, and what it made
        self.profile: tuple[GpuProfile, int] | None = None
        self.gate = Gate(plan.folder) if plan.has_gate else None
        steps_before = 1 if plan.times_itself else STEPS_BEFORE
        self.crowded_steps = min(steps_before, plan.compared_steps or steps_before) if self.gate else 0
        self.races = Races(measurement)
        self.deliveries = Deliveries(measurement, lambda: self.comparing)
        runtime.part(loading.LoaderOptions).held_back = True
        self.models = Models(measurement, disturb=plan.disturb, before_forward=self.before_forward)
        register_optimizer_step_pre_hook(self.before_update)
        register_optimizer_step_post_hook(self.after_update)
        patch(torch.autograd, "backward", self.on_backward)
        runtime.part(activity.BackwardListeners).append(self.on_replayed_backward)
        patch(Optimizer, "__init__", self.on_optimizer)
        patch(torch.amp.GradScaler, "__init__", self.on_scaler)
        patch(torch.amp.GradScaler, "scale", self.on_scale)
        patch(torch.amp.GradScaler, "update", self.on_scale_update)
        patch(torch, "save", self.on_unusual)
        patch(nn.Module, "eval", self.on_unusual)
        if plan.disturb:
            dropout.draw_other_masks()
        if plan.without_dropout:
            dropout.switch_off()
        if plan.in_fp32:
            patch(torch.autocast, "__init__", _switched_off)
            torch.compiler.set_stance("force_eager")  # compiled code would enter the autocast all the same
        if plan.diagnose:
            from . import diagnosis  # it brings the runtime, which the original must run without

            diagnosis.watch(self.on_faults)

    def on_faults(self, faults: list[dict[str, Any]]) -> NoReturn:
        self.found.faults = faults
        self.found.deliver(self.plan)

    def on_unusual(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.unusual = True
        return original(*args, **kwargs)

    def on_optimizer(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        self.has_optimizers = True
        self.found.has_adam |= type(args[0]) in (torch.optim.Adam, torch.optim.AdamW)
        original(*args, **kwargs)

    def before_forward(self) -> None:
        if self.started_s is None and os.getpid() == self.process:
            self.on_start()
            self.tell("its first steps build kernels, and compile and capture what the recipe asks for")
            self.seeds.is_open, self.started_s = False, time.perf_counter()

    @_outside_compiler
    def on_backward(self, original: Callable[..., Any], tensors: Any, *args: Any, **kwargs: Any) -> Any:
        frame = scripts_frame()
        outputs = [tensors] if isinstance(tensors, Tensor) else list(tensors)
        # Reentrant checkpointing calls backward within backward.
        if os.getpid() != self.process or self.in_backward or thread.in_trial_run:
            return original(tensors, *args, **kwargs)
        rows = None
        if not self.sites:
            children.take_rank(self.plan, self.found)
            is_original = self.plan.compared_steps is None and runtime.recipe is None
            rows = Rows(self.found, outputs) if is_original and self.found.has_embeddings else None
        loss, self.scaled = (self.scaled[0] if outputs[0] is self.scaled[1] else outputs[0]).detach(), (None, None)
        site = self.note_loss((frame.f_code.co_filename, frame.f_lineno), loss)
        leaves = [] if self.marks or self.has_optimizers else ancestry(outputs).leaves
        self.in_backward = True
        try:
            original(tensors, *args, **kwargs)
        finally:
            self.in_backward = False
        if rows:
            rows.finish()
        if site == 0 and not self.has_optimizers:
            self.end_step(leaves)
        return None

    def note_loss(self, line: tuple[str, int], loss: Tensor) -> int:
        """Returns the number of the backward call on that line."""
        site = self.sites.setdefault(line, len(self.sites))
        if not self.marks and site in self.losses[-1]:  # with accumulation, the next pass is compiled or captured
            self.models.stop_watching()
        if self.comparing:
            self.losses[-1].setdefault(site, []).append(loss.real.float().mean())
        elif loss.numel() == 1:
            self.later_losses.append(loss)
        return site

    def on_replayed_backward(self, line: tuple[str, int], loss: Tensor) -> None:
        """The graph overwrites its loss, so a later one is only seen with the last replay's value."""
        if self.note_loss(line, loss) == 0 and not self.has_optimizers:
            self.end_step([])

    @property
    def comparing(self) -> bool:
        return self.compared is None or len(self.marks) < self.compared

    @_outside_compiler
    def before_update(self, optimizer: Optimizer, args: tuple, kwargs: dict) -> None:
        self.open_steps += 1

    @_outside_compiler
    def after_update(self, optimizer: Optimizer, args: tuple, kwargs: dict) -> None:
        self.open_steps -= 1  # a subclass or a wrapper makes one update out of two calls
        params = [param for group in optimizer.param_groups for param in group["params"]]
        if self.open_steps or not self.sites or os.getpid() != self.process or not params:
            return
        # By its parameters, since some scripts build a new optimizer for every epoch.
        self.leader = self.leader or (len(params), params[0].shape, params[-1].shape)
        if self.leader == (len(params), params[0].shape, params[-1].shape):
            if self.comparing and optimizer.param_groups[0].get("lr") is not None:
                self.found.learning_rates.append(float(optimizer.param_groups[0]["lr"]))
            self.found.has_fused_optimizer = bool(optimizer.param_groups[0].get("fused"))
            self.end_step(params)

    def end_step(self, params: list[Tensor]) -> None:
        if self.profile:
            return self.continue_profile(*self.profile)
        if not self.marks:
            self.models.stop_watching()
            self.note_level()
            self.first_seed = torch.initial_seed()  # ranks that draw alike go on doing so
            self.found.gradients = _sketch_gradients(params, self.models.weight_names)
        if self.comparing:
            self.found.passes.append(len(self.losses[-1].get(0, [None])))
            self.found.batch_sums.append(self.deliveries.checksum)
            # A recipe may draw more or fewer numbers in a step. The next step's batch must not depend on that.
            torch.default_generator.manual_seed((self.first_seed + 7919 * (len(self.marks) + 1)) % 2**63)
        if self.gate and len(self.marks) < self.crowded_steps:
            self.approach(self.gate)
        captures, self.captures = self.captures, activity.total(Event.GRAPH_CAPTURE, Event.COMPILATION)
        audits, self.audits = self.audits, activity.total(Event.AUDIT)  # they are rare in a real run
        is_racing = self.races.ran_since_asked()
        is_unusual = self.unusual or is_racing or captures != self.captures or audits != self.audits
        self.marks.append(Mark.now(self.deliveries.waited_s, is_unusual, self.models.device_type))
        self.replays.append(activity.total(Event.GRAPH_REPLAY))
        self.deliveries.waited_s, self.deliveries.checksum, self.unusual = 0.0, 0.0, False
        if self.compared is None and _enough(self.marks, FEWEST_COMPARED, MOST_COMPARED, COMPARING_S):
            self.compared = len(self.marks)
        if self.comparing:
            self.losses.append({})
            if own_rank():
                self.note_memory()
            return None
        if own_rank():  # rank 0 decides when all stop
            return self.note_memory() if len(self.marks) % MEMORY_EVERY == 0 else None
        if self.timed == 0:
            self.stop()
        if len(self.marks) == self.compared:
            self.tell("timing its steps")
        runtime.part(loading.LoaderOptions).held_back = False
        if is_racing:
            self.note_level()  # the model may end up running as written
            self.postpone_timing(MOST_TIMED, LONGEST_RACE_S)
        elif captures != self.captures:
            self.postpone_timing(QUIET_STEPS, LONGEST_SETTLING_S)
        window = self.marks[self.first_timed :]
        if self.timed is None and _enough(window[1:], FEWEST_TIMED, USUAL_TIMED, TIMING_S):
            self.timed = len(window) - 1
        if self.timed and len(window) > self.timed and _enough(window, 0, MOST_TIMED, self.plan.shortest_timing_s):
            return self.start_profile() if self.is_worth_a_profile(window) else self.stop()
        limit = self.plan.give_up_above_ms
        if limit and len(window) == FEWEST_TIMED + 1 and mean_step(window)[0] > limit:
            self.found.pruned = True
            self.stop()
        return None

    def tell(self, phase: str) -> None:
        if self.plan.tells_phases and not own_rank():
            with self.plan.phase_path.open("a") as file:
                print(phase, file=file)

    def approach(self, gate: Gate) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # pausing a process does not stop what it has queued
            self._note_free_memory()
        if len(self.marks) + 1 == self.crowded_steps:
            self.plan, lost_s = gate.wait(self.plan, self.started_s or 0.0)
            self.started_s = self.started_s and self.started_s + lost_s
            self.postponed += self.deliveries.lead  # what was loaded during the wait would flatter the timed steps

    def is_worth_a_profile(self, window: list[Mark]) -> bool:
        bar = self.plan.profile_below_ms
        return self.plan.profile and torch.cuda.is_initialized() and (not bar or mean_step(window)[0] < bar)

    def note_level(self) -> None:
        """After the first step, since a script that ends takes its models with it."""
        refusals = activity.report()["refusals"]
        refused = {refusal["region"] for refusal in refusals if refusal["path"] == "mixed_precision"}
        policies = [model.policy for model in runtime.models.values() if model.name not in refused]
        policies += runtime.traced_policies.values()
        self.found.runtime_dtype = next((DTYPE_NAMES[policy.low] for policy in policies if policy), "")
        self.found.is_configured = runtime.recipe is not None

    def note_memory(self) -> None:
        self._describe_device()
        Measurement(peak_memory=self.found.peak_memory).write(self.plan)

    def on_scaler(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        """Steps that are skipped while the scale comes down would put this run's batches out of step with others'."""
        given = inspect.signature(original).bind(*args, **kwargs)
        given.apply_defaults()
        if self.plan.lowers_first_scale:
            given.arguments["init_scale"] = min(given.arguments["init_scale"], FIRST_LOSS_SCALE)
        given.arguments["enabled"] = given.arguments["enabled"] and not self.plan.in_fp32
        original(*given.args, **given.kwargs)
        self.found.has_grad_scaler |= args[0].is_enabled()

    def on_scale(self, original: Callable[..., Any], scaler: Any, outputs: Any) -> Any:
        self.scaled = outputs, original(scaler, outputs)
        return self.scaled[1]

    def on_scale_update(self, original: Callable[..., Any], scaler: Any, *args: Any, **kwargs: Any) -> None:
        """Reading the scale waits for the GPU, so timed steps go unwatched."""
        before = scaler.get_scale() if self.comparing else None
        original(scaler, *args, **kwargs)
        if before and scaler.get_scale() < before:
            activity.count(Event.SKIPPED_STEP)

    def start_profile(self) -> None:
        self.finish()
        self.tell("profiling the GPU")
        self.found.write(self.plan)  # the timing stands even if the profiler fails
        try:
            self.profile = GpuProfile(), 0
        except Exception:
            self.stop()

    def continue_profile(self, profile: GpuProfile, steps: int) -> None:
        self.profile = profile, steps + 1
        if steps + 1 == PROFILED_STEPS:
            with contextlib.suppress(Exception):
                self.found.gpu_ms = profile.busy_ms() / PROFILED_STEPS or None
            self.stop()

    def postpone_timing(self, most_lost_steps: int, longest_s: float) -> None:
        timed = len(self.marks) - 1 - self.first_timed
        settling_s = self.marks[-1].host_s - self.marks[(self.compared or 1) - 1].host_s
        if 0 < timed <= most_lost_steps and settling_s < longest_s:
            self.postponed += timed

    @property
    def first_timed(self) -> int:
        return (self.compared or MOST_COMPARED) + self.plan.settling_steps + self.postponed - 1

    def stop(self) -> NoReturn:
        if self.gate:
            with contextlib.suppress(RuntimeError):  # `finish` reports a GPU that has failed
                self.marks[-1].ms_since(self.marks[0])  # waits for the last timed step
            self.gate.leave()
        self.finish()
        self.found.deliver(self.plan)

    def keep_compiled_code(self, path: str) -> None:
        with contextlib.suppress(Exception):  # the real run then compiles for itself
            if saved := torch.compiler.save_cache_artifacts():
                Path(path).write_bytes(saved[0])

    def finish(self) -> None:
        found = self.found
        if self.profile:
            return
        found.steps, found.runtime, found.torch_version = len(self.marks), activity.report(), str(torch.__version__)
        found.libraries = [name for name in PRELOADED if name in sys.modules]
        if self.plan.compiled_code and (found.is_compiled or self.captures) and not own_rank():
            self.keep_compiled_code(self.plan.compiled_code)
        try:
            found.losses = [
                [float(sum(step.get(site, [0.0]))) for site in range(max(step, default=0) + 1)]
                for step in self.losses[: len(self.marks)]
            ]
            found.repeated_share = self.deliveries.repeated_share()
            found.stays_finite = all(loss.isfinite() for loss in self.later_losses)
            # A script that ends early is timed on what there is after its warm-up.
            first = max(WARM_UP_STEPS - 1, min(self.first_timed, len(self.marks) - FEWEST_TIMED - 1))
            if len(window := self.marks[first:]) > WARM_UP_STEPS and first + 1 >= self.crowded_steps:
                found.timed_steps, found.timed_replays = len(window) - 1, self.replays[-1] - self.replays[-len(window)]
                found.step_ms, found.data_share = mean_step(window)
                elapsed_s = self.marks[-1].host_s - (self.started_s or self.marks[0].host_s)
                found.startup_s = max(0.0, elapsed_s - len(self.marks) * found.step_ms / 1000)
            self._describe_device()
        except RuntimeError as error:  # the GPU is unusable after some crashes
            found.error = found.error or str(error)

    def _note_free_memory(self) -> None:
        free = torch.cuda.mem_get_info()[0]
        self.found.free_memory = min(free, self.found.free_memory or free) or 1

    def _describe_device(self) -> None:
        found = self.found
        found.host_memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
            1 if sys.platform == "darwin" else 1024
        )
        if torch.cuda.is_initialized() and torch.cuda.max_memory_allocated():
            # Reserved, because a CUDA graph's activations do not count as allocated between replays.
            found.device, found.peak_memory = torch.cuda.get_device_name(), torch.cuda.max_memory_reserved()
            found.native_bf16 = torch.cuda.get_device_capability()[0] >= 8
            found.device_memory = torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
            self._note_free_memory()
        elif self.models.device_type == "mps":
            found.device, found.peak_memory = "mps", torch.mps.driver_allocated_memory()
        else:
            found.peak_memory = found.host_memory


def _switched_off(original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    given = inspect.signature(original).bind(*args, **kwargs)
    given.arguments["enabled"] = False
    original(*given.args, **given.kwargs)


def _enough(marks: list[Mark], fewest: int, most: int, seconds: float) -> bool:
    return len(marks) >= most or (len(marks) >= max(fewest, 1) and marks[-1].host_s - marks[0].host_s >= seconds)


def _sketch_gradients(params: list[Tensor], names: dict[int, str]) -> dict[str, list[float]]:
    return {
        f"{number} {names.get(id(weight), 'a weight')}": sketch(weight.grad)
        for number, weight in enumerate(params)
        if weight.grad is not None and not weight.grad.is_sparse
    }
