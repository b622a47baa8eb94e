import fsspec
import pytest
from trial_store import Store

from workbench.runs.mirror import mirroring


@pytest.fixture
def trial(tmp_path, monkeypatch):
    """The URL of an empty `Store`."""
    fsspec.register_implementation("trial", Store, clobber=True)
    monkeypatch.setattr(Store, "before", lambda *_: None)
    monkeypatch.setattr(mirroring, "FIRST_RETRY_SECONDS", 0.01)
    return f"trial://bucket/{tmp_path.name}"
