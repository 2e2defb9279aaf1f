"""Where the current thread is: outside a block, inside one, or inside a model that a block called."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any


class ThreadState(threading.local):
    def __init__(self) -> None:
        self.blocks = 0
        self.logits = 0  # the id of the frame whose block says that its results go to a cross-entropy
        self.mode: Any = None  # the CastContext of the running model
        self.running_model: Any = None  # the ModelState of the outermost module that is running
        self.is_suspended = False
        self.process_group: Any = None  # of the DistributedDataParallel wrapper that is running
        self.shares_statistics: bool | None = None  # whether all ranks are making the running call, if they have met
        self.called_models: Any = None  # inside a `whole_step`: gathers the models that it calls
        self.unread_results: Any = None  # of that function: its code, and the positions that its caller never reads
        # Set by an executor, for the regions inside its own.
        self.has_graph_owner = False  # an enclosing region is to be captured, so this one is not
        self.has_auditor = False  # an enclosing region compares its models with fp32
        self.eager_only = False
        self.prepares_capture = False  # libraries are to act as in a capture, so that what it runs gets compiled
        self.block_regions: Any = None  # the blocks of the running model that are compiled, by id
        self.parts: Any = None  # of the running model, if each of them runs as a model of its own
        self.weight_casts: Any = None  # of the compiled code that is running
        self.inputs_to_copy: Any = None  # the ids of those of its arguments that the caller may yet write to
        self.compiled_models: Any = None  # the states of the models in that code, by their modules' ids
        self.counted_tokens: Any = None  # what unpadding knows of the running batch
        self.run_program: Any = None  # runs the graph that unpadding has rewritten
        self.reads_only_loss: Any = None  # the model of whose result a framework is about to read nothing else
        self.assumes_causal = False
        self.recomputing: Any = None  # torch's `checkpoint`, to be put around a block's compiled code
        self.stand_ins: Any = None  # while a CUDA graph is captured
        self.host_bypass: Any = None  # of that capture, if it needs one
        self.recording: Any = None  # of the update that is watched or captured, whose optimizers' steps are set aside
        self.sets_steps_aside = False  # then no call looks into an optimizer, and its state is not watched
        self.skips_causal_test = False
        # Set while a call is watched or audited.
        self.watcher: Any = None
        self.in_bookkeeping = False  # the ops are the runtime's own checks, and no part of the model's work
        self.in_trial_run = False
        self.rehearses_capture = False
        self.probe: Any = None
        self.fp32_modules: Any = None  # by policy, in place of its own
        # Set around a backward pass or an optimizer step.
        self.loss_scale: float | None = None
        self.is_calibrating = False  # the pass is a trial of a loss scale, which the script's hooks must not see
        self.in_closure = False
        self.backward_passes = 0  # that the script has run so far
        self.zeroed_lazily: list[Any] = []  # the weights whose gradients `zero_grad` has freed since
        self.loss_checks: list[Any] = []  # the audits that wait for the next backward pass

    @property
    def in_own_call(self) -> bool:
        """A call of the script's own, and not a trial run or a capture that the runtime makes."""
        return not self.in_trial_run and self.stand_ins is None

    @contextlib.contextmanager
    def having(self, **values: Any) -> Iterator[None]:
        own = vars(self)
        before = {name: own[name] for name in values}
        try:
            own.update(values)
            yield
        finally:
            own.update(before)


thread = ThreadState()
