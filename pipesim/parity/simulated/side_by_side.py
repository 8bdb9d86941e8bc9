"""Running the pipeline and the reference together, and comparing in the order things happen.

Nothing here reads a switch that can be wrong: it sees tensors, their names and where they lived.
"""

from typing import Any

import numpy as np

from pipesim.numerics.actions import MissingTensorError
from pipesim.numerics.arithmetic import Arithmetic
from pipesim.numerics.checkpoint import SavedRun
from pipesim.numerics.data import Batch, Feed, initial_weights
from pipesim.numerics.hooks import Hooks
from pipesim.numerics.pipelined import PipelinedRun
from pipesim.numerics.reference import run_reference
from pipesim.ops.base import Context
from pipesim.ops.tensors import Array
from pipesim.parity.diagnosis.findings import ErrorTable, Finding
from pipesim.parity.diagnosis.precision import Precision
from pipesim.parity.simulated.batch_norm import by_micro_batch
from pipesim.parity.simulated.holdings import missing_tensor, wrong_weights
from pipesim.parity.simulated.observer import Observer
from pipesim.parity.simulated.sensitivity import not_finite, why_vacuous
from pipesim.parity.simulated.update_checks import UpdateChecks
from pipesim.progress import Progress
from pipesim.simulation.resume import before_resume
from pipesim.simulation.setup import Setup


class SideBySide:
    def __init__(self, setup: Setup, precision: np.dtype[Any]):
        assert setup.graph
        self.setup, self.job, self.graph = setup, setup.job, setup.graph
        self.table = ErrorTable(Precision(f"fp{8 * precision.itemsize}"))
        self.feed = Feed(self.job, self.graph, precision)
        self._weights = initial_weights(self.graph, self.job.seed, precision)
        self.run = PipelinedRun(before_resume(setup) or setup, self._weights, Arithmetic(precision))
        self._updates = (
            UpdateChecks(self.run, self._weights, self.table) if self.run.ranks else None
        )
        self.finding: Finding | None = None
        self.doubt: str | None = None
        """Why a match would prove nothing."""
        self.losses: list[float] = []
        self.outputs: dict[str, Array] = {}
        self.outputs_are_close = False
        """In inference: element by element, at rtol 1e-5 and atol 1e-6."""

    def go(self, progress: Progress) -> None:
        """After a divergence the pipeline goes on alone, for its losses and final weights."""
        steps = self.job.training.steps if self.job.training else 1
        resume = self.job.training.resume if self.job.training else None
        self.finding = next(iter(self._on_initial_weights("Before the first step")), None)
        self.run.report_progress(progress, "verifying", resume.step if resume else steps)
        can_compare = True
        for step in range(steps):
            self.table.step, batch = step, self.feed.batch(step)
            if resume and step == resume.step:
                self._resume(compares=can_compare and not self.finding)
                self.run.report_progress(progress, "verifying the resume", steps - step)
            try:
                if can_compare and not self.finding:
                    can_compare = self._compared_step(step, batch)
                else:
                    self.run.step(step, batch, Hooks())
            except MissingTensorError as missing:
                finding = missing_tensor(missing, self.table)
                self.finding = self.finding or finding
                return
            if self.job.training:
                self.losses.append(self.run.loss)
            else:
                self.outputs = {name: self.run.output(name) for name in self.graph.outputs}

    def _resume(self, compares: bool) -> None:
        """The reference is never saved or loaded: it keeps its weights and its optimizer."""
        assert self._updates
        self.run = SavedRun.save(self.run).load(self.setup, self.run.blueprint.arithmetic)
        self._updates.follow(self.run)
        if compares:
            findings = [*self._on_initial_weights("After the resume"), *self._updates.on_state()]
            self.finding = next(iter(findings), None)

    def _compared_step(self, step: int, batch: Batch) -> bool:
        """Runs one step on both sides. False if the reference is not finite, and so no use."""
        context = Context(self.job.trains, self.job.seed, step, close_calls=[])
        self.run.blueprint.close_calls = context.close_calls
        reference = run_reference(
            by_micro_batch(self.graph, self.run.setup.job),
            self._weights,
            batch,
            context,
            self._crossing(),
        )
        if doubt := not_finite(reference, step):
            self.doubt = doubt
            self.run.step(step, batch, Hooks())
            return False
        if step == 0:
            self.doubt = why_vacuous(
                self.setup, self._weights, self.feed, batch, reference, self.table.tolerance
            )
        if self._updates:
            self._updates.before_step(reference.gradients)
        observer = Observer(self.run, reference.outputs, self.table)
        self.run.step(step, batch, observer)
        self.finding = observer.in_forward
        if reference.loss is not None and not self.finding:
            self.finding = observer.on_loss(self.run.loss, reference.loss) or observer.in_backward
        if self._updates and not self.finding:
            self.finding = self._updates.after_step(observer)
        if not self._updates and not self.finding:
            self.outputs_are_close = all(
                np.allclose(self.run.output(name), reference.outputs[name], 1e-5, 1e-6)
                for name in self.graph.outputs
            )
        return True

    def _crossing(self) -> list[str]:
        """The tensors that pass between stages and have one row for each sample."""
        if self.job.model.onnx:  # any of its axes may be the batch
            return []
        crossing = {name for edge in self.run.setup.partition.edges for name in edge.tensors}
        size, specs = self.job.batch.micro_batch_size, self.graph.specs
        return [n for n in crossing if specs[n].nonzeros is None and specs[n].shape[:1] == (size,)]

    def _on_initial_weights(self, when: str) -> list[Finding]:
        """A list, since the table must have every weight and not only the first wrong one."""
        run = self.run
        return list(wrong_weights(run.blueprint, run.devices, self._weights, self.table, when))
