"""Whether each device holds what it should: its part of each weight, and the tensors it reads."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from pipesim.numerics.actions import MissingTensorError
from pipesim.numerics.device import Blueprint, VirtualDevice
from pipesim.ops.tensors import Array
from pipesim.parity.diagnosis.causes import Cause, Diagnosis
from pipesim.parity.diagnosis.findings import ErrorTable, Finding
from pipesim.parity.diagnosis.measures import relative_error


def wrong_weights(
    blueprint: Blueprint,
    devices: Sequence[Sequence[VirtualDevice]],
    weights: Mapping[str, Array],
    table: ErrorTable,
    when: str,
) -> Iterator[Finding]:
    """`weights` are the reference's. `when` starts the evidence."""
    owners: dict[str, int] = {}
    for device in (device for own in devices for device in own):
        for name, value in device.weights.items():
            wanted = blueprint.layout(name).local(weights[name], device.rank)
            is_same = value is wanted or np.array_equal(value, wanted, equal_nan=True)
            error = 0.0 if is_same else relative_error(value, wanted)
            if not (found := table.record("initial weights", name, device.pp_rank, error)):
                owners.setdefault(name, device.pp_rank)
                continue
            state = "has other values" if value.any() else "is all zero: it was never loaded"
            evidence = f"{when}, {name} on device {device.pp_rank} {state}."
            if is_copy := owners.get(name, device.pp_rank) != device.pp_rank:
                evidence += f" On device {owners[name]} it is right."
            cause = Cause.TIE_INIT_DIFFERS if is_copy else Cause.UNKNOWN
            yield Finding(found, Diagnosis(cause, evidence))


def missing_tensor(missing: MissingTensorError, table: ErrorTable) -> Finding:
    divergence = table.reject("activations", missing.tensor, missing.device, 1.0)
    evidence = f"Device {missing.device} reads {missing.tensor}, but never received it."
    return Finding(divergence, Diagnosis(Cause.TENSOR_NOT_SENT, evidence))
