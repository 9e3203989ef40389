import pytest

from nbconv.cuda.runtime import launches


@pytest.fixture
def launched(monkeypatch):
    """The kernel's name, variant and grid of each launch. Every call is planned afresh."""
    found, launch = [], launches.Launch.__call__

    def spy(self, place):
        found.append((self.kernel.build(self.variant).__name__, self.variant, self.grid[:2]))
        launch(self, place)

    monkeypatch.setattr(launches.Launch, "__call__", spy)
    monkeypatch.setattr("nbconv.dispatch.calls._programs", {})
    return found


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")
