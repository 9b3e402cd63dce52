import pytest

from dlakit.compat import caffe
from dlakit.compat.caffe._session import session
from dlakit.devices import CPU
from support.devices import DEVICES, require_device


@pytest.fixture(autouse=True)
def fresh_session(monkeypatch, tmp_path):
    monkeypatch.setattr(session, "device", CPU)
    monkeypatch.setattr(session, "chosen", 0)
    monkeypatch.chdir(tmp_path)
    caffe.set_random_seed(0)


@pytest.fixture(params=DEVICES)
def device(request, fresh_session):
    """pycaffe's mode, set to each device in turn."""
    session.device = require_device(request.param)
    return session.device
