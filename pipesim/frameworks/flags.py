"""A table of a framework's settings, which `write` fills from a job and `read` turns back.

    count("micro-batch-size", "batch.micro_batch_size")
    switch("bf16", on={"model.dtype": "bf16"})

Rows are read in order, so a later one overrides the keys of an earlier one. A table of a model's
sizes is written from an `Architecture`, and its keys are those of `model.transformer`.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from pipesim.errors import ScenarioError
from pipesim.frameworks.architecture import Architecture
from pipesim.frameworks.settings import JobSettings
from pipesim.job import Job
from pipesim.partition.stages import Partition

Keys = Mapping[str, Any]
"""By dotted scenario key. `runtime.overlap.data` says whether that traffic is in the list."""

_OVERLAP = "runtime.overlap."


class SplitJob(NamedTuple):
    """What settings are written from."""

    job: Job
    partition: Partition

    @property
    def arch(self) -> Architecture:
        """The same whether the model came from sizes or from a Hugging Face config."""
        assert self.partition.graph
        return Architecture.of(self.job, self.partition.graph)

    def get(self, key: str) -> Any:
        """None where the key's section is absent."""
        if key.startswith(_OVERLAP):
            traffic: Any = key.removeprefix(_OVERLAP)
            return traffic in self.job.framework.overlap_choices(self.job) and (
                self.job.runtime.overlaps(traffic)
            )
        name = key.removeprefix("model.transformer.")
        found: Any = self.job if name == key else self.arch.sizes
        for part in name.split("."):
            found = None if found is None else getattr(found, part)
        return found

    def states(self, key: str) -> bool:
        section, _, name = key.rpartition(".")
        return bool((found := self.get(section)) and found.states(name))


class Source(Protocol):
    def get(self, key: str) -> Any: ...


S = TypeVar("S", bound=Source)


class Flag(NamedTuple, Generic[S]):
    name: str
    write: Callable[[S], Any] = lambda source: None
    """None leaves the flag out."""
    read: Callable[[Any, JobSettings], Keys] = lambda found, settings: {}
    """From its value, or None if it is absent, and all the settings."""
    is_vital: bool = True
    """Whether a value that cannot be read is an error. Otherwise it is reported as left out."""


def value(
    name: str,
    key: str,
    *,
    when: Callable[[S], object] = lambda source: True,
    write: Callable[[S], Any] | None = None,
    absent: Any = None,
    kind: Callable[[JobSettings, str], Any] = JobSettings.get,
) -> Flag[S]:
    """A flag whose value is one key's. `absent` is what the framework assumes without it."""

    def written(source: S) -> Any:
        return (write(source) if write else source.get(key)) if when(source) else None

    def read(found: Any, settings: JobSettings) -> Keys:
        return {key: absent if found is None else kind(settings, name)}

    return Flag(name, written, read)


def count(name: str, key: str, **options: Any) -> Flag[Any]:
    return value(name, key, kind=JobSettings.count, **options)


def constant(name: str, key: str, **options: Any) -> Flag[Any]:
    """A number that decides no size, such as a learning rate."""
    return value(name, key, kind=JobSettings.number, **options)._replace(is_vital=False)


def switch(
    name: str, on: Keys, off: Keys | None = None, when: Callable[[S], object] | None = None
) -> Flag[S]:
    """A flag with no value, which means the keys `on`. By default it is written if they hold."""

    def write(source: S) -> bool | None:
        holds = when(source) if when else all(source.get(key) == on[key] for key in on)
        return True if holds else None

    return Flag(name, write, lambda found, settings: on if found else off or {})


def choice(name: str, key: str, meanings: Mapping[str, Any], absent: Any = None) -> Flag[Any]:
    """`meanings` has the key's value for each of the framework's words. The first word for a value
    is written, and a value without one leaves the flag out."""

    def write(source: Source) -> str | None:
        own = source.get(key)
        return next((word for word in meanings if own and meanings[word] == own), None)

    def read(found: Any, settings: JobSettings) -> Keys:
        return {key: absent if found is None else settings.meaning(name, meanings)}

    return Flag(name, write, read)


def only(holds: Callable[[S], object], is_on: str, *rows: Flag[S]) -> list[Flag[S]]:
    """Rows that are written only where `holds`, and read only beside the setting `is_on`. A log
    lists their defaults, whether they are in force or not."""

    def guarded(flag: Flag[S]) -> Flag[S]:
        return flag._replace(
            write=lambda source: flag.write(source) if holds(source) else None,
            read=lambda found, settings: flag.read(found, settings) if settings.get(is_on) else {},
        )

    return [*map(guarded, rows)]


def written(table: Sequence[Flag[S]], source: S) -> dict[str, Any]:
    """By name, the value of each flag that is not left out."""
    return {flag.name: found for flag in table if (found := flag.write(source)) is not None}


def write(table: Sequence[Flag[SplitJob]], job: Job, partition: Partition) -> dict[str, Any]:
    return written(table, SplitJob(job, partition))


def read(table: Sequence[Flag[S]], given: Mapping[str, Any]) -> dict[str, Any]:
    """The dotted keys that `load` takes."""
    settings = given if isinstance(given, JobSettings) else JobSettings(given)
    keys: dict[str, Any] = {}
    for flag in table:
        try:
            found = flag.read(settings.get(flag.name), settings)
        except ScenarioError as error:
            if flag.is_vital:
                raise
            settings.left_out[error.key] = f"It {error.message}"
        else:
            keys |= {key: each for key, each in found.items() if each is not None}
    if kinds := [key for key in keys if key.startswith(_OVERLAP)]:
        keys["runtime.overlap"] = [key.removeprefix(_OVERLAP) for key in kinds if keys.pop(key)]
    return keys
