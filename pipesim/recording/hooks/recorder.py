"""What one process does on each call of a module or an optimizer, and the files that it writes.

A step ends at the first forward pass after an optimizer has run, since a rank may have several.
Until a backward pass shows that the program trains, its modules' outputs are recorded instead.
"""

from __future__ import annotations

import faulthandler
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from . import clipping, dropout
from .backward_passes import MOST_PASSES, BackwardPasses
from .modules import Modules
from .protocol import FOLDER_VARIABLE, STACK_FILE, STEPS_VARIABLE, Status
from .steps import Steps
from .tensors import FORMATS, Sampler, folded_rows, local, save, unobserved

_CALLS_PER_STEP, _MOST_ROWS, _MOST_OUTPUTS = 256, 2**16, 4
"""How much is recorded of a program that does not train."""
_FRAMEWORKS = {"megatron.core": "megatron", "deepspeed": "deepspeed"}
"""By the module of an object that wraps the model. transformers imports DeepSpeed for any run."""


class _Depth(threading.local):
    """How many calls of modules are under way, one inside the other."""

    modules = 0


class Recorder:
    def __init__(self) -> None:
        self._folder = Path(os.environ[FOLDER_VARIABLE], f"{time.time_ns()}-{os.getpid()}")
        self._wanted_steps = int(os.environ[STEPS_VARIABLE])
        self._status, self._depth, self._modules = Status(), _Depth(), Modules()
        sampler = Sampler()
        self._steps = Steps(self._modules, sampler)
        self._passes = BackwardPasses(sampler, self._on_backward_pass)
        self._stepping: list[int] = []
        """The optimizers whose `step` is under way: a wrapper's calls that of the one inside."""
        self._stepped: set[int] = set()
        self._formats: set[str] = set()
        self._facts: dict[str, Any] = {"skipped_steps": 0}
        self._clip_factors: list[float] = []
        self._rows = self.optimizer_calls = 0
        self._has_folder = False

    def announce(self) -> None:
        """Writes the status file. From then on, SIGURG gives the launcher this process's stack."""
        if not self._has_folder:
            self._folder.mkdir()
            self._stack = (self._folder / STACK_FILE).open("w")
            faulthandler.register(signal.SIGURG, self._stack, all_threads=False, chain=True)
            self._has_folder = True
        status = self._status
        if dist.is_available() and dist.is_initialized():
            status.rank, status.world_size = dist.get_rank(), dist.get_world_size()
        elif status.world_size == 1:
            status.rank = int(os.environ.get("RANK", 0))
            status.world_size = int(os.environ.get("WORLD_SIZE", 1))
        status.local_world_size = int(os.environ.get("LOCAL_WORLD_SIZE", status.world_size))
        status.write(self._folder)

    def _is_idle(self) -> bool:
        """Tracing runs modules on tensors with no values, and a loader's workers train nothing."""
        return (
            self._status.is_done
            or torch.compiler.is_compiling()
            or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
            or torch.jit.is_tracing()
            or torch.utils.data.get_worker_info() is not None
        )

    def before_forward(self, module: torch.nn.Module) -> None:
        self._depth.modules += 1
        if self._is_idle():
            return
        if self._modules.note_call(module):
            dropout.clear_rates(module)
            for package, framework in _FRAMEWORKS.items():
                if any(kind.__module__.startswith(package) for kind in type(module).__mro__):
                    self._facts["framework"] = framework
        if _updates_statistics(module) and _is_in_backward():
            self._facts["recomputes_statistics"] = True
        if self._depth.modules == 1 and not _is_in_backward():
            if self._stepped and not self._stepping:
                self._end_step()
            self._modules.roots[module] = None
            if not self._status.has_run_forward:
                self._status.has_run_forward = True
                self.announce()

    def after_forward(self, module: torch.nn.Module, inputs: Any, output: Any) -> None:
        self._depth.modules = max(0, self._depth.modules - 1)
        if self._is_idle():
            return
        is_root = not self._depth.modules and module in self._modules.roots
        if not self._status.steps:
            self._note_arithmetic(module, output)
        if not torch.is_inference_mode_enabled():
            # A tied head may use a weight without calling its module.
            for each in module.modules() if is_root else [module]:
                self._passes.watch(each)
        status = self._status
        trains = status.backward_passes or status.steps
        if is_root and not (trains or (status.has_optimizer and torch.is_grad_enabled())):
            with unobserved():
                self._record_call(module, inputs, output)

    def _note_arithmetic(self, module: torch.nn.Module, output: Any) -> None:
        """Autocast and FSDP compute in a narrower format than the optimizer's weights have."""
        output = next(_tensors_in(output), None)
        if output is None or output.dtype not in FORMATS:
            return
        if module._parameters or torch.is_autocast_enabled(output.device.type):
            self._formats.add(FORMATS[output.dtype])
        if module._parameters and not _is_in_backward():
            with unobserved():  # the last one to be noted is that of the logits
                row = local(output)[(-1,) * (output.dim() - 1)]
                self._facts["output_size"] = float(row.abs().float().median().nan_to_num(0, 0))
        if output.is_cuda and output.dtype == torch.float32:
            is_convolution = isinstance(module, torch.nn.modules.conv._ConvNd)
            if (torch.backends.cudnn if is_convolution else torch.backends.cuda.matmul).allow_tf32:
                self._formats.add("fp16")  # TF32 has as many digits
        is_local_norm = isinstance(module, torch.nn.modules.batchnorm._BatchNorm) and (
            not isinstance(module, torch.nn.SyncBatchNorm)
        )
        if is_local_norm and module.training:
            self._facts["batch_norm_samples"] = len(output)

    def _record_call(self, root: torch.nn.Module, inputs: Any, output: Any) -> None:
        status, number = self._status, self._modules.uses[root]
        known = {each for facts in self._steps.facts.values() for each in facts["roots"]}
        has_weights = next(root.parameters(), None) is not None
        if (has_weights and number not in known) or not status.calls:
            self._steps.start_over()
            self._steps.read_weights()
            self._save_step(0)
        if self._has_enough_outputs():
            return
        results = list(_tensors_in(output))
        results = [each for each in results if each.dtype in FORMATS] or results
        named = {f"output{i}": each for i, each in enumerate(results[:_MOST_OUTPUTS])}
        if (first_input := next(_tensors_in(inputs), None)) is not None:
            named["input"] = first_input
        tensors = {key: folded_rows(each, _MOST_ROWS) for key, each in named.items()}
        widths = {key: (local(each).shape or [1])[-1] for key, each in named.items()}
        self._rows += len(tensors.get("output0", ()))
        status.calls += 1
        is_last = self._has_enough_outputs()
        facts = {"root": number, "widths": widths, "is_cut_short": is_last}
        save(self._folder / f"call{status.calls - 1}.safetensors", tensors, facts)
        status.is_done = is_last and not status.has_optimizer
        self.announce()

    def _has_enough_outputs(self) -> bool:
        return (
            self._rows >= _MOST_ROWS or self._status.calls >= _CALLS_PER_STEP * self._wanted_steps
        )

    def _on_backward_pass(self, count: int) -> None:
        status = self._status
        if count > status.backward_passes and not status.steps:
            status.backward_passes, status.is_done = count, count >= MOST_PASSES
            self.announce()

    def on_new_optimizer(self) -> None:
        if not self._status.has_optimizer:
            self._status.has_optimizer = True
            self.announce()

    def before_update(self, optimizer: torch.optim.Optimizer, has_closure: bool) -> None:
        if not self._stepping and id(optimizer) in self._stepped:
            self._end_step()
        self._stepping.append(id(optimizer))
        if self._status.is_done or _found_overflow(optimizer):
            return
        self.optimizer_calls += 1
        if factor := clipping.factor_under_zero():
            self.on_clipped(factor)
        with unobserved():
            if not (self._status.steps or len(self._stepping) > 1):
                self._steps.start_over()
            tensors = [tensor for group in optimizer.param_groups for tensor in group["params"]]
            self._steps.read_weights(tensors, self._status.rank)
            self._steps.before_update(optimizer)
            if not has_closure:
                self._steps.read_gradients(optimizer)

    def after_update(self, optimizer: torch.optim.Optimizer) -> None:
        self._stepping.pop()
        if self._status.is_done or _found_overflow(optimizer):
            return
        with unobserved():
            self._steps.read_gradients(optimizer)
            self._steps.after_update(optimizer)
        if not self._stepping:
            if not self._stepped:  # a rank's further optimizers belong to the same step
                self._status.steps += 1
            self._stepped.add(id(optimizer))
            # Now, because a process may end without running its exit handlers.
            self._save_step(self._status.steps - 1)

    def on_clipped(self, factor: float) -> None:
        if not self._status.is_done:
            self._clip_factors.append(factor)

    def on_skipped_update(self) -> None:
        self._facts["skipped_steps"] += 1
        self._clip_factors.clear()
        self._passes.clear()

    def _save_step(self, number: int) -> None:
        self.announce()
        facts = {
            # PyTorch's fixes speak of its schedules.
            "framework": "pytorch" if "torch.distributed.pipelining" in sys.modules else None,
            **self._facts,
            "clip_factors": self._clip_factors,
            "formats": sorted(self._formats),
            "overflowed": self._passes.have_overflowed(),
            "world_size": self._status.world_size,
            "weights": self._steps.facts,
        }
        tensors = {**self._steps.tensors, **self._passes.tensors(self._steps.name_of)}
        save(self._folder / f"step{number}.safetensors", tensors, facts)
        self.announce()

    def _end_step(self) -> None:
        self._stepped.clear()
        self._clip_factors.clear()
        self._steps.clear()
        self._passes.clear()
        if self._status.steps >= self._wanted_steps:
            self._status.is_done = True
            self.announce()


def _is_in_backward() -> bool:
    """Activation checkpointing calls modules from there."""
    return bool(torch._C._current_graph_task_id() != -1)


def _updates_statistics(module: torch.nn.Module) -> bool:
    is_norm = isinstance(module, torch.nn.modules.batchnorm._NormBase)
    return is_norm and module.training and module.track_running_stats and module.momentum != 0


def _found_overflow(optimizer: torch.optim.Optimizer) -> bool:
    """GradScaler leaves it to a fused optimizer to skip the update."""
    flag = getattr(optimizer, "found_inf", None)
    return isinstance(flag, torch.Tensor) and bool(flag.any())


def _tensors_in(value: Any) -> Iterator[torch.Tensor]:
    """The tensors with rows. A loss is a mean over the micro-batch, and has no counterpart."""
    if isinstance(value, torch.Tensor):
        own = local(value)
        if (
            own.dim()
            and own.numel()
            and own.layout == torch.strided
            and not (own.is_meta or own.is_nested)
        ):
            yield value
    elif isinstance(value, (Mapping, tuple, list)):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(each)
