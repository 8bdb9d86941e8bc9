"""Attention's two constants as 0.1.0 had them, which users' device files still state.

There, a score took `4 x (width + attention_softmax)` FLOPs at `attention_efficiency` of the peak.
"""

from math import sqrt
from typing import TYPE_CHECKING

from pydantic import Field

from pipesim.hardware.tuning import Amount, Efficiency, fitted
from pipesim.scenario.fields import Section

if TYPE_CHECKING:
    from pipesim.hardware.device import Device

_NARROW, _WIDE = 64, 128
"""The usual widths of a head."""


class StoredAttention(Section):
    attention_efficiency: Efficiency | None = Field(None, description="Share of peak.")
    attention_softmax: Amount = Field(59.9, description="Its cost, as extra head width.")

    def constants(self, device: "Device") -> dict[str, float]:
        """Those that give the device's best kernel the same rate, at both usual widths."""
        usual = device.tuning.flash_efficiency / fitted()["constants"]["device"]["flash_efficiency"]
        efficiency = self.attention_efficiency or min(1.0, usual)
        extra, score_s = self.attention_softmax, 4 / device.peak_flops("bf16")
        matmul_share = sqrt((_NARROW + _WIDE) / (_NARROW + _WIDE + 2 * extra))
        softmax_width = sqrt(max(0.0, (matmul_share * (_WIDE + extra)) ** 2 - _WIDE**2))
        older = {"flash-2": ["flash_2_speed"], "flash-1": ["flash_2_speed", "flash_1_speed"]}
        return {
            "flash_efficiency": efficiency * matmul_share,
            "softmax_s": softmax_width * score_s * device.softmax_units,
            **dict.fromkeys(["sdpa_speed", *older.get(device.best_attention, [])], 1.0),
        }
