"""What the fuzz tests share."""

import signal
from contextlib import contextmanager, suppress

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

import pipesim

_HANG_CPU_S = 30

quick = settings(
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)


def joined(*pieces, most=6):
    return st.lists(st.sampled_from(pieces) | st.text(max_size=2), max_size=most).map("".join)


def keys_of(node, prefix=""):
    children = enumerate(node) if isinstance(node, list) else node.items()
    for key, child in children:
        yield f"{prefix}{key}"
        if isinstance(child, dict | list):
            yield from keys_of(child, f"{prefix}{key}.")


@contextmanager
def result_or_refusal():
    """Any other exception fails the test, and so does a hang."""
    earlier = signal.signal(signal.SIGPROF, lambda *_: pytest.fail("This input does not end."))
    signal.setitimer(signal.ITIMER_PROF, _HANG_CPU_S)
    try:
        with suppress(pipesim.ScenarioError, pipesim.DeadlockError):
            yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, earlier)
