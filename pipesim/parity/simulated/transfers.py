"""Whether a stage receives what was sent to it, and what became of a tensor that it does not."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pipesim.numerics.hooks import Address, Place
from pipesim.ops.tensors import stored_values
from pipesim.parity.diagnosis.causes import Cause, Diagnosis
from pipesim.parity.diagnosis.findings import ErrorTable, Finding
from pipesim.parity.diagnosis.measures import fit, stored_error


class TransferChecks:
    def __init__(self, table: ErrorTable, unit: str, count: int):
        """`unit` is what an address numbers, such as "micro-batch". There are `count` of them."""
        self._table, self._unit, self._count = table, unit, count
        self._sent: dict[tuple[int, Address], Mapping[str, Any]] = {}
        self._has_mixed_up = False

    def sent(self, place: Place, address: Address, payload: Mapping[str, Any]) -> None:
        self._sent[place.rank, address] = dict(payload)

    def received(
        self, place: Place, address: Address, payload: Mapping[str, Any]
    ) -> Finding | None:
        phase = "activation gradients" if address.is_gradient else "activations"
        for name, sent in self._sent.get((place.rank, address), {}).items():
            came = payload.get(name)
            error = 0.0 if came is sent else 1.0 if came is None else stored_error(came, sent)
            if error and (divergence := self._table.record(phase, name, place.pp_rank, error)):
                return Finding(divergence, self._why_changed(place, address, name, came))
        return None

    def _why_changed(self, place: Place, address: Address, name: str, came: Any) -> Diagnosis:
        subject = f"In place of {self._describe(name, address)}, stage {place.stage} has"
        if came is None:
            return Diagnosis(Cause.TENSOR_NOT_SENT, f"{subject} nothing.")
        count, sent = self._count, self._sent[place.rank, address][name]
        changed = np.mean(stored_values(came) != stored_values(sent))
        altered = f"{subject} a tensor in which {changed:.0%} of the values are not those sent."
        if source := self._source_of(came, place.rank, address, name):
            other_name, other = source
            # A queue that is out of step first hands over an earlier message, never a later one.
            is_later = other > address == other._replace(micro_batch=address.micro_batch)
            if is_later and other_name == name and not self._has_mixed_up:
                evidence = (
                    f"{altered} It starts with {self._unit} {other.micro_batch}'s, which the "
                    "sender computed while this one was still on its way."
                )
                return Diagnosis(Cause.TRANSFER_CORRUPTED, evidence)
            self._has_mixed_up = True
            return Diagnosis(Cause.MESSAGES_MISMATCHED, f"{subject} {self._describe(*source)}.")
        if address.is_gradient and fit(came, sent, 0).error(1 / count) <= self._table.tolerance:
            evidence = f"{subject} 1/{count} of it, and there are {count} micro-batches."
            return Diagnosis(Cause.LOSS_SCALED_PER_STAGE, evidence)
        return Diagnosis(Cause.TRANSFER_CORRUPTED, altered)

    def _source_of(
        self, came: Any, rank: int, due: Address, name: str
    ) -> tuple[str, Address] | None:
        """The last other tensor to have been sent that this one starts with."""
        for (sender, address), payload in reversed(self._sent.items()):
            for other, sent in payload.items():
                if sender == rank and (address, other) != (due, name) and _starts_alike(came, sent):
                    return other, address
        return None

    def _describe(self, name: str, address: Address) -> str:
        what = f"the gradient of {name}" if address.is_gradient else name
        return f"{what} for {self._unit} {address.micro_batch} from stage {address.source}"


def _starts_alike(a: Any, b: Any) -> bool:
    """A buffer that is filled from a message of another size shares its first values."""
    a, b = stored_values(a).ravel(), stored_values(b).ravel()
    count = min(len(a), len(b))
    return bool(a[:count].any()) and np.array_equal(a[:count], b[:count])
