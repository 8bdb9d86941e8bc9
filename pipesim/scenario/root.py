"""The whole scenario file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, PrivateAttr, ValidationInfo, field_validator

from pipesim.errors import DeadlockError, ScenarioError
from pipesim.scenario.document import Document
from pipesim.scenario.expect import Expect
from pipesim.scenario.fields import Section
from pipesim.scenario.hardware import Hardware
from pipesim.scenario.layout import Batch, Parallel, Pipeline, Variation
from pipesim.scenario.measured import Measured
from pipesim.scenario.model import Model
from pipesim.scenario.runtime import Runtime
from pipesim.scenario.serving import Serving
from pipesim.scenario.training import Training
from pipesim.scenario.validation import validate


def _optional(description: str) -> Any:
    return Field({}, validate_default=True, description=description)


class Scenario(Section):
    """A model, how it is spread over which hardware, and what is expected of it."""

    version: Literal[1] = Field(1, description="Of the file format.")
    name: str = Field("scenario", description="Default: the file's name.")
    description: str | None = Field(None, description="Free text.")
    seed: int = Field(0, ge=0, description="For weights, data, dropout and jitter.")
    model: Model = Field(description="The model.")
    batch: Batch = _optional("What goes through the model in one step.")
    hardware: Hardware = _optional("The devices and what joins them.")
    parallel: Parallel = _optional("Degrees of parallelism.")
    pipeline: Pipeline = _optional("Stages, their devices and the order of work.")
    training: Training | None = Field(None, description="Absent for inference.")
    serving: Serving | None = Field(None, description="The requests, for generation.")
    runtime: Runtime = _optional("How the user's framework behaves.")
    variation: Variation = _optional("Slow devices and jitter.")
    measured: Measured | None = Field(None, description="What a real run of it took.")
    expect: Expect = _optional("Assertions on the result.")
    sweep: dict[str, list[Any]] | None = Field(
        None, description="For `pipesim sweep`: the values to try, by dotted key."
    )

    _document: Document | None = PrivateAttr(None)

    @field_validator(
        "batch", "hardware", "parallel", "pipeline", "runtime", "variation", "expect", mode="before"
    )
    @classmethod
    def _may_be_empty(cls, section: Any) -> Any:
        """As it is when all its keys are commented out."""
        return {} if section is None else section

    @field_validator("training", mode="before")
    @classmethod
    def _is_not_empty(cls, training: Any) -> Any:
        if not training:
            raise ValueError(
                "is empty. Remove it for inference, or give it a key, such as `optimizer: adamw`."
            )
        return training

    @field_validator("serving", mode="before")
    @classmethod
    def _does_not_train(cls, serving: Any, info: ValidationInfo) -> Any:
        if info.data.get("training"):
            raise ValueError("takes the place of `training`. Remove one of them.")
        return {} if serving is None else serving

    def __repr__(self) -> str:
        """Every default would fill pages. `stated()` and `shown()` have the values."""
        sections = (key for key, value in self if self.states(key) and isinstance(value, Section))
        return f"<Scenario {self.name[:60]!r} with {', '.join(sections)}>"

    __str__ = __repr__

    @property
    def folder(self) -> Path:
        """Where its relative paths start."""
        return Path(self._document.name).absolute().parent if self._document else Path.cwd()

    @property
    def trains(self) -> bool:
        if costs := self.model.costs:
            return costs.input_grad is not None or costs.weight_grad is not None
        return self.training is not None

    def updated(self, **changes: Any) -> Self:
        """A validated copy. A mapping replaces those keys of a section, and None unsets a key."""
        given = self.given()
        for name, change in changes.items():
            if isinstance(section := getattr(self, name), Section) and isinstance(change, dict):
                keys = section.given() | change
                change = {key: value for key, value in keys.items() if value is not None}
            given[name] = change
        copy = validate(type(self), given, self.folder)
        copy._document = self._document
        return copy

    def stated(self) -> dict[str, Any]:
        """What the user wrote, as `load` accepts it: plain data, but for a `model.module`."""
        data = self.model_dump(mode="json", exclude_unset=True, exclude_none=True)
        if self.model.module is not None:
            data["model"]["module"] = self.model.module
        return data

    def shown(self) -> dict[str, Any]:
        """For JSON: every value. `defaults` repeats those that a framework or a family chose, by
        dotted key, so that `load` can take them for unstated again."""
        sections = {
            "runtime": self.runtime,
            "training": self.training,
            "serving": self.serving,
            "model.transformer": self.model.transformer,
        }
        defaults = {
            f"{path}.{key}": value
            for path, section in sections.items()
            for key, value in (section.shown() if section else {}).items()
            if section and not section.states(key)
        }
        return super().shown() | {"defaults": defaults}

    @contextmanager
    def locating_errors(self) -> Iterator[None]:
        """Give each ScenarioError the file and line of its key, and judge a deadlock."""
        try:
            yield
        except DeadlockError as deadlock:
            deadlock.expected = bool(self.expect.deadlock)
            raise
        except ScenarioError as error:
            raise (self._document.locate(error) if self._document else error) from None
