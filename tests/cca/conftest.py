import pytensor
import pytest


@pytest.fixture
def uncompiled():
    """Run graphs in Python: for a few evaluations, compiling them would take most of the time."""
    with pytensor.config.change_flags(mode="FAST_COMPILE"):
        yield
