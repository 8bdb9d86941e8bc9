"""Costs that the user has measured: `model.costs`."""

from pipesim.errors import ScenarioError
from pipesim.partition.stages import Partition
from pipesim.program.costs import Phase, Route, StageTimes, Transfer
from pipesim.scenario.model import ProfiledTimes


class ProfiledCosts:
    overlap_cost = 0.0

    def __init__(self, costs: ProfiledTimes, partition: Partition):
        stages, self._stages_on = len(partition.stages), partition.stages_on
        self._forward_s = _for_each_stage(costs, "forward", stages)
        self._input_grad_s = _for_each_stage(costs, "input_grad", stages)
        self._weight_grad_s = _for_each_stage(costs, "weight_grad", stages)
        self.load_each_s = _for_each_stage(costs, "load_each", stages)
        self._phases_s = {kind: _for_each_stage(costs, kind, stages) for kind in ("load", "update")}
        self._transfer = Transfer(latency_s=costs.transfer, sender_stall_s=costs.send)

    def stage_times(self, stage: int, device: int) -> StageTimes:
        forward_s = self.load_each_s[stage] + self._forward_s[stage]
        input_s, weight_s = self._input_grad_s[stage], self._weight_grad_s[stage]
        return StageTimes(forward_s, input_s + weight_s, input_s, weight_s)

    def hideable_times(self, stage: int, device: int) -> StageTimes:
        return StageTimes(0.0, 0.0, 0.0, 0.0)

    def transfer(self, route: Route) -> Transfer:
        return self._transfer

    def phase_s(self, phase: Phase) -> float:
        if not (times_s := self._phases_s.get(phase.kind)):
            return 0.0
        return sum(times_s[stage] for stage in self._stages_on[phase.devices[0]])


def _for_each_stage(costs: ProfiledTimes, name: str, stages: int) -> list[float]:
    times_s = getattr(costs, name)
    if not isinstance(times_s, list):
        return [times_s or 0.0] * stages
    if len(times_s) != stages:
        message = f"has {len(times_s)} times, but there are {stages} stages. Give one for each."
        raise ScenarioError(message, f"model.costs.{name}")
    return times_s
