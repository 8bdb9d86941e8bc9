"""The `measured` section: what a real run of the scenario took."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from pipesim.scenario.fields import Bytes, Seconds, Section


class Measured(Section):
    """A real run of this scenario. `estimate` shows it beside its own figures, which it does not
    change, and `calibrate` fits to it."""

    step_time_s: Annotated[Seconds, Field(gt=0)] | None = Field(
        None, description="Of a typical step after warm-up, such as `1.84 s`."
    )
    peak_memory_bytes: Annotated[Bytes, Field(gt=0)] | None = Field(
        None, description="`max_memory_allocated` on the fullest device, such as `61.2 GiB`."
    )

    @model_validator(mode="after")
    def _is_not_empty(self) -> Self:
        if not self.given():
            raise ValueError("is empty. Give `step_time_s` or `peak_memory_bytes`, or remove it.")
        return self
