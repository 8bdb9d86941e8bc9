"""Traces as torch.profiler writes them on GPUs, of a simulated step whose times are known.

The host launches a whole step at once. Each pass is two kernels with a tensor-parallel all-reduce
between them, and a receive's kernel lasts until its tensor has come.
"""

import json
from itertools import count

import pipesim
from pipesim.schedule.actions import Kind

LAUNCH_US = 5
UPDATE_S = 0.004


def planted(schedule, forward_s, devices, micro_batches=8, **keys):
    costs = {"forward": forward_s, "input_grad": forward_s, "weight_grad": forward_s}
    return {
        "model": {"costs": costs | {"transfer": 0.001}},
        "parallel": {"pipeline": devices},
        "batch": {"batches_per_step": micro_batches},
        "pipeline": {"schedule": schedule},
    } | keys


class Recorder:
    def __init__(self, ahead_us):
        self.events, self.ahead_us, self.host_us, self.ids = [], ahead_us, 0.0, count(1)

    def add(self, category, name, start_us, length_us, thread=1, **args):
        times = {"ts": self.ahead_us + start_us, "dur": length_us}
        self.events.append(
            {"ph": "X", "cat": category, "name": name, "tid": thread, **times, "args": args}
        )

    def launch(self, operator, kernel, start_us, end_us, thread=1):
        correlation = next(self.ids)
        if operator:
            self.add("cpu_op", operator, self.host_us, LAUNCH_US - 1, thread)
        self.add(
            "cuda_runtime", "cudaLaunchKernel", self.host_us + 1, 1, thread, correlation=correlation
        )
        stream = 20 if "nccl" in kernel else 7
        self.add("kernel", kernel, start_us, end_us - start_us, stream, correlation=correlation)
        self.host_us += LAUNCH_US

    def transfer(self, operator, start_us, end_us):
        self.add("cpu_op", operator, self.host_us, 1)
        self.host_us += 2  # a batch of them is launched once all are posted
        self.launch(
            None, "ncclDevKernel_SendRecv(ncclDevKernelArgsStorage<4096ul>)", start_us, end_us
        )

    def compute(self, kind, start_us, end_us):
        operator, thread = "aten::linear", 1
        if kind is not Kind.F:
            operator, thread = "autograd::engine::evaluate_function: MmBackward0", 2
        third_us = (end_us - start_us) / 3
        for index, kernel in enumerate(("gemm", "ncclDevKernel_AllReduce_Sum_bf16", "gemm")):
            begun_us = start_us + index * third_us
            self.launch(operator, f"{kernel}_{kind.name}", begun_us, begun_us + third_us, thread)


def write_traces(folder, scenarios, annotated=False, stall_s=0.0, skew_s=0.0):
    """One scenario for each replica. Gives the step's time."""
    estimates = [pipesim.estimate(each) for each in scenarios]
    step_s = stall_s + max(each.step_time_s for each in estimates) + UPDATE_S
    devices = len(estimates[0].devices)
    for replica, estimate in enumerate(estimates):
        for device in range(devices):
            rank = device * len(estimates) + replica
            recorder = Recorder(1e9 + rank * skew_s * 1e6)
            for step in range(2):
                _step(recorder, estimate, device, step, step_s * 1e6, stall_s * 1e6, annotated)
            info = {"backend": "nccl", "rank": rank, "world_size": devices * len(estimates)}
            trace = {"distributedInfo": info, "traceEvents": recorder.events}
            (folder / f"rank-{rank}.json").write_text(json.dumps(trace))
    return step_s


def _step(recorder, estimate, device, step, step_us, stall_us, annotated):
    program, timeline = estimate.setup.program, estimate.timeline
    recorder.add("user_annotation", f"ProfilerStep#{step}", step * step_us, step_us)
    loader = "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__"
    recorder.add("user_annotation", loader, step * step_us, stall_us * (device == 0))
    zero_us = step * step_us + stall_us
    recorder.host_us = free_us = zero_us + 1
    for task in range(program.device_tasks[device].start, program.device_tasks[device].stop):
        stage, kind, _ = action = program.tasks[task]
        if kind > Kind.W:
            continue
        start_us, end_us = (
            zero_us + 1e6 * each[task] for each in (timeline.start_s, timeline.end_s)
        )
        onward, stages = 1 if kind is Kind.F else -1, range(len(estimate.stages))
        if kind is not Kind.W and stage - onward in stages:
            recorder.transfer("c10d::recv_", min(free_us, start_us), start_us)
        issued_us = recorder.host_us
        recorder.compute(kind, start_us, end_us)
        if annotated:
            recorder.add(
                "user_annotation", f"PP:{action}", issued_us, recorder.host_us - issued_us - 0.5
            )
        if kind is not Kind.W and stage + onward in stages:
            recorder.transfer("c10d::send", end_us, end_us + 1000)
        free_us = end_us
    recorder.launch("aten::_fused_adamw_", "adam", free_us, free_us + UPDATE_S * 1e6 - 1)
