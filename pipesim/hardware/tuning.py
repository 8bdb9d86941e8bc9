"""The fitted constants of a device, and the file that holds the bundled ones."""

import json
from functools import cache
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from pipesim.scenario.fields import Positive, Seconds, Section, Share

FITTED_FILE = Path(__file__).with_name("fitted.json")

Efficiency = Annotated[Positive, Field(ge=1e-9, le=1)]
Amount = Annotated[float, Field(ge=0)]


class Tuning(Section):
    """How near a device comes to its datasheet."""

    kernel_s: Seconds = Field(description="Device time of a kernel that has nothing to do.")
    expert_s: Seconds = Field(
        5e-6, description="What each further expert adds to a grouped kernel."
    )
    launch_s: Seconds = Field(description="Host time to launch a kernel; 0 for compiled graphs.")
    matmul_efficiency: Efficiency = Field(description="Share of peak in a large matmul.")
    fp8_efficiency: Positive = Field(0.9, description="The same in fp8 and fp4, to that in bf16.")
    scaled_fp8_efficiency: Positive = Field(
        0.93, description="Speed left in fp8 when each row or block has its own scale."
    )
    fp32_efficiency: Positive = Field(1, description="Share of peak in fp32, to that in bf16.")
    matmul_depth: Amount = Field(description="Filling and draining a tile, as extra inner size.")
    wave_loss: Amount = Field(description="How much of a last wave's idle share is really lost.")
    unaligned_load: Efficiency = Field(description="Speed left when operands have odd rows.")
    unaligned_store: Efficiency = Field(description="Speed left again when the result has them.")
    sustained_clock: Efficiency = Field(description="A GPU's endless matmuls' speed, to a burst's.")
    throttle_onset: Share = Field(description="Share of time in matmuls at which clocks drop.")
    power_exponent: Positive = Field(description="Matmuls' speed grows as this power of the limit.")
    flash_efficiency: Efficiency = Field(description="Of fused attention, in any generation.")
    flash_2_speed: Efficiency = Field(description="What FlashAttention 2's matmuls reach of that.")
    flash_1_speed: Efficiency = Field(description="Speed of 2023's kernels, to FlashAttention 2's.")
    blas_speed: Efficiency = Field(1, description="Of PyTorch's matmuls, to the vendor's tuned.")
    sdpa_speed: Efficiency = Field(1, description="Of PyTorch's attention, to the vendor's own.")
    attention_backward: Positive = Field(description="Its backward's speed, to its forward's.")
    softmax_s: Seconds = Field(description="A multiprocessor's time for one attention score.")
    attention_edge: Amount = Field(description="The diagonal's and set-up's cost, as extra keys.")
    memory_efficiency: Efficiency = Field(description="Share of bandwidth in a plain sweep.")
    reduction_efficiency: Efficiency = Field(description="The same in norms, softmax and sums.")
    scores_efficiency: Efficiency = Field(description="The same over stored attention scores.")
    optimizer_bytes: Amount = Field(description="What a parameter's arithmetic costs, as traffic.")
    strided_bytes: Amount = Field(description="What a value costs when it cannot be vectorized.")
    cache_speedup: Positive = Field(description="For a kernel whose tensors fit in the cache.")
    link_efficiency: Efficiency = Field(description="Share of the link in a large collective.")
    link_pair_loss: Annotated[Amount, Field(lt=1)] = Field(
        description="What two devices alone lose of that; n devices lose 2/n of it."
    )
    link_ramp_s: Seconds = Field(description="Per-chunk cost that slows middling messages.")
    all_to_all_efficiency: Efficiency = Field(
        0.8, description="An all-to-all's speed, to a ring's."
    )
    network_efficiency: Efficiency = Field(description="Share of the network in a collective.")
    straggle: Share = Field(description="Share of a step lost to slow nodes, over root n.")
    block_s: Seconds = Field(0, description="Time lost for each block and micro-batch.")
    step_s: Seconds = Field(0, description="Time lost once in a training step: data, logging.")
    resident_bytes: Amount = Field(0, description="What a site's software holds on each device.")


@cache
def fitted() -> dict[str, dict[str, Any]]:
    """What `python -m tools.fitting.bundled` wrote: `constants` by owner, `errors` by device."""
    record: dict[str, dict[str, Any]] = json.loads(FITTED_FILE.read_bytes())
    return record
