"""The kinds of value that scenario keys take, and the base class of every section."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar, cast

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
)
from pydantic_core import CoreSchema, core_schema

from pipesim import limits
from pipesim.errors import suggest
from pipesim.formats import FloatName
from pipesim.scenario import units


class Section(BaseModel):
    """A mapping in the file. Descriptions go into the JSON Schema and the reference page."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        defer_build=True,
    )

    def states(self, key: str) -> bool:
        """Whether the user gave this key a value, as opposed to leaving it to its default."""
        return key in self.model_fields_set and getattr(self, key) is not None

    def given(self) -> dict[str, Any]:
        """The keys that are stated, with their values."""
        values = vars(self)
        return {key: values[key] for key in self.model_fields_set if values[key] is not None}

    def shown(self) -> dict[str, Any]:
        """Every value, stated or not, in JSON's types."""
        return self.model_dump(mode="json", exclude_none=True)

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        """A copy whose unstated keys take these values, or else their own defaults.

        They stay unstated, so a saved scenario follows a later change of framework.
        """
        stated = self.given()
        copy = _blank(type(self)).model_copy(update={**defaults, **stated})
        copy.model_fields_set.intersection_update(stated)
        return cast("Self", copy)


@cache
def _blank(section: type[Section]) -> Section:
    """With only its own defaults. Copying it is quicker than working them out again."""
    required = (key for key, field in section.model_fields.items() if field.is_required())
    return section.model_construct(**dict.fromkeys(required))  # which keeps them in their place


@dataclass(frozen=True)
class Registered:
    """Annotates a key whose choices are the names in a table, so that a new entry there needs no
    change here. The table is imported when a value is checked."""

    module: str
    attribute: str

    @property
    def table(self) -> Mapping[str, Any]:
        table: Mapping[str, Any] = getattr(import_module(self.module), self.attribute)
        return table

    def _checked(self, text: str) -> str:
        if (name := text.strip().lower()) not in self.table:
            raise ValueError(f"found {repr(text)[:80]}. {suggest(name, self.table)}")
        return name

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> CoreSchema:
        return core_schema.no_info_after_validator_function(self._checked, handler(source))

    def __get_pydantic_json_schema__(self, schema: CoreSchema, handler: Any) -> dict[str, Any]:
        return {"enum": list(self.table), "type": "string"}


def folder_of(info: ValidationInfo) -> Path:
    """The folder that relative paths start from."""
    folder: Path = (info.context or {}).get("folder", Path.cwd())
    return folder


def local_path(text: str | Path, info: ValidationInfo) -> Path:
    try:
        return folder_of(info) / Path(text).expanduser()
    except RuntimeError as error:  # ~someone who has no home folder
        raise ValueError(f"{error} Write the path in full.") from None


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _no_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"found {str(value).lower()}, but this takes a number.")
    return value


def _not_huge(value: int) -> int:
    if value > limits.DIMENSION:
        raise ValueError(f"is past the limit of {limits.DIMENSION:,}.")
    return value


def _quantity(dimension: units.Dimension) -> BeforeValidator:
    return BeforeValidator(dimension.parse, json_schema_input_type=float | str)


_T = TypeVar("_T")

Choice = Annotated[_T, BeforeValidator(_lower)]
"""Wraps a Literal, so that its words may be typed in any case."""

Whole = Annotated[int, Field(ge=0), BeforeValidator(_no_flag), AfterValidator(_not_huge)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_no_flag), AfterValidator(_not_huge)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_no_flag)]
Share = Annotated[float, Field(ge=0, lt=1), _quantity(units.NUMBER)]
Portion = Annotated[float, Field(gt=0, le=1), _quantity(units.NUMBER)]
Seconds = Annotated[float, Field(ge=0, le=1e9), _quantity(units.TIME)]
Bytes = Annotated[float, Field(ge=0), _quantity(units.SIZE)]
Bandwidth = Annotated[float, Field(ge=1), _quantity(units.BANDWIDTH)]
ComputeRate = Annotated[float, Field(ge=1), _quantity(units.COMPUTE_RATE)]
Watts = Annotated[float, Field(ge=1), _quantity(units.POWER)]
LocalPath = Annotated[Path, AfterValidator(local_path)]
FloatFormat = Choice[FloatName]
