import pytest

from support.demo import SCALE, compile_demo


@pytest.fixture(scope="session")
def lenet(tmp_path_factory):
    """The demo's network as a loadable."""
    return compile_demo(tmp_path_factory.mktemp("lenet") / "lenet.nvdla", *SCALE)
