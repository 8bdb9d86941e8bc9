"""Graphcore's PopART, the runtime under PopTorch. By itself it sums over micro-batches."""

from typing import ClassVar

from pipesim.frameworks.poptorch import PopTorch


class PopArt(PopTorch):
    title = "PopART"
    switches: ClassVar = {**PopTorch.switches, "loss_scaling": "none"}
    usual_switches: ClassVar = {"loss_scaling": "mean-of-means"}
    fixes: ClassVar = {
        "loss-not-scaled": "PopART sums over micro-batches. Set "
        "accumulationAndReplicationReductionType to Mean (`loss_scaling: mean-of-means`).",
    }


FRAMEWORK = PopArt()
