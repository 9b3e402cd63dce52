import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

from support.reference import SHARED, require_shared


@pytest.fixture(scope="session")
def data():
    """The folder of reference data."""
    require_shared()
    return SHARED / "data"


@pytest.fixture(scope="session")
def full_size_model(tmp_path_factory):
    """Gives the path of a full-size ONNX network. DLAKIT_MODELS names a folder that keeps them between runs."""
    require_shared()
    kept = Path(os.environ.get("DLAKIT_MODELS") or tmp_path_factory.mktemp("models"))

    def path(name):
        model = kept / f"{name}.onnx"
        if not model.exists():
            # Made aside and moved, so that parallel workers never see half a file.
            scratch = kept / f"making-{os.getpid()}"
            subprocess.run([sys.executable, SHARED / "tools/make_models.py", scratch, name], check=True)
            (scratch / model.name).replace(model)
            scratch.rmdir()
        return model

    return path


@pytest.fixture
def ctrl_c_is_heard():
    """A shell's background job ignores it, and so would that job's children."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)
