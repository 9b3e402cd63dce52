"""Makes our modules importable by the names of those that they replace, without installing anything."""

import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

_CAFFE = "dlakit.compat.caffe"


def caffe_modules() -> dict[str, ModuleType]:
    """pycaffe's modules by their old names. Imported under those, each would be run a second time."""
    importlib.import_module(_CAFFE)
    ours = (name for name in list(sys.modules) if f"{name}.".startswith(f"{_CAFFE}."))
    return {name.removeprefix("dlakit.compat."): sys.modules[name] for name in ours}


@contextmanager
def caffe_by_its_name() -> Iterator[None]:
    """For as long as it lasts `import caffe` gives ours, as the modules of Python layers expect."""
    modules = caffe_modules()
    before = {name: sys.modules[name] for name in modules if name in sys.modules}
    sys.modules.update(modules)
    try:
        yield
    finally:
        for name in modules:
            sys.modules.pop(name, None)
        sys.modules.update(before)
