"""A table of a framework's settings, which `write` fills from a job and `read` turns back.

    value("num-layers", "model.transformer.layers")
    switch("bf16", on={"model.dtype": "bf16"})

Rows are read in order, so a later one overrides the keys of an earlier one.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from pipesim.job import Job
from pipesim.model.families.blocks import Sizes
from pipesim.partition.stages import Partition

Settings = Mapping[str, Any]
"""By the framework's own names. A flag that takes no value is True."""
Keys = Mapping[str, Any]
"""By dotted scenario key. `runtime.overlap.data` says whether that traffic is in the list."""

_OVERLAP = "runtime.overlap."


class SplitJob(NamedTuple):
    """What settings are written from."""

    job: Job
    partition: Partition

    @property
    def sizes(self) -> Sizes:
        """Wherever the model came from."""
        assert self.partition.graph and self.partition.graph.transformer
        return self.partition.graph.transformer

    def get(self, key: str) -> Any:
        """None where the key's section is absent."""
        if key.startswith(_OVERLAP):
            traffic: Any = key.removeprefix(_OVERLAP)
            return getattr(self.job.parallel, traffic) > 1 and self.job.runtime.overlaps(traffic)
        name = key.removeprefix("model.transformer.")
        found: Any = self.job if name == key else self.sizes
        for part in name.split("."):
            found = None if found is None else getattr(found, part)
        return found

    def states(self, key: str) -> bool:
        section, _, name = key.rpartition(".")
        return bool((found := self.get(section)) and found.states(name))


Condition = Callable[[SplitJob], object]


class Flag(NamedTuple):
    name: str
    write: Callable[[SplitJob], Any]
    """None leaves the flag out."""
    read: Callable[[Any, Settings], Keys] = lambda found, settings: {}
    """From its value, or None if it is absent, and all the settings."""


def value(
    name: str,
    key: str,
    *,
    when: Condition = lambda source: True,
    write: Callable[[SplitJob], Any] | None = None,
    absent: Any = None,
) -> Flag:
    """A flag whose value is one key's. `absent` is what the framework assumes without it."""

    def written(source: SplitJob) -> Any:
        return (write(source) if write else source.get(key)) if when(source) else None

    def read(found: Any, settings: Settings) -> Keys:
        return {key: absent if found is None else found}

    return Flag(name, written, read)


def switch(name: str, on: Keys, off: Keys | None = None, when: Condition | None = None) -> Flag:
    """A flag with no value, which means the keys `on`. By default it is written if they hold."""

    def write(source: SplitJob) -> bool | None:
        holds = when(source) if when else all(source.get(key) == on[key] for key in on)
        return True if holds else None

    return Flag(name, write, lambda found, settings: on if found else off or {})


def choice(name: str, key: str, words: Mapping[Any, str], absent: Any = None) -> Flag:
    """`words` has the framework's word for each value of the key. Others leave the flag out."""
    values = {word: each for each, word in words.items()}
    return Flag(
        name,
        lambda source: words.get(source.get(key)),
        lambda found, settings: {key: absent if found is None else values.get(found, found)},
    )


def write(table: Sequence[Flag], job: Job, partition: Partition) -> dict[str, Any]:
    source = SplitJob(job, partition)
    return {flag.name: found for flag in table if (found := flag.write(source)) is not None}


def read(table: Sequence[Flag], settings: Settings) -> dict[str, Any]:
    """The dotted keys that `load` takes. Values may still be text, which it converts."""
    keys: dict[str, Any] = {}
    for flag in table:
        found = flag.read(settings.get(flag.name), settings)
        keys |= {key: each for key, each in found.items() if each is not None}
    if kinds := [key for key in keys if key.startswith(_OVERLAP)]:
        keys["runtime.overlap"] = [key.removeprefix(_OVERLAP) for key in kinds if keys.pop(key)]
    return keys
