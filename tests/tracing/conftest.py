import pytest


@pytest.fixture
def kit():
    """Imported late, so that collecting these tests needs no torch."""
    import torch
    import traced_modules

    torch.manual_seed(0)
    return traced_modules
