import signal

import pytest


@pytest.fixture
def interruptible():
    """A shell makes its background jobs ignore Ctrl-C, and their children would inherit that."""
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, earlier)


@pytest.fixture
def toy_family(monkeypatch):
    """Adds `family: toy`, whose blocks differ. The scenario generator then draws it too."""
    from toy_family import TOY

    from pipesim.model.families import FAMILIES

    monkeypatch.setitem(FAMILIES, "toy", TOY)
    return TOY
