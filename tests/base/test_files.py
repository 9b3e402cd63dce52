import io

import pytest

import dlakit
from dlakit.base.files import read_text, write_bytes


@pytest.mark.parametrize("given", [b"contents", io.BytesIO(), {"data": {"scale": 1}}, None])
@pytest.mark.parametrize("use", [dlakit.load_model, dlakit.load_program, read_text, lambda to: write_bytes(to, b"")])
def test_what_is_no_path_is_refused(use, given):
    with pytest.raises(dlakit.Error, match=f"a file's path is needed, not a {type(given).__name__} object"):
        use(given)
