from dataclasses import replace

import pytest

from dlakit.base.errors import UnsupportedError
from dlakit.nvdla.loadable import descriptors as d
from dlakit.nvdla.loadable.codec import OPERATION_BYTES, SURFACE_BYTES, References, codec, disassemble
from dlakit.nvdla.loadable.container import read_container

CUBE = d.Cube(address=2, size=64, width=3, height=4, channels=5, line_stride=24, surface_stride=96)
POOL = d.Pdp(src=CUBE, dst=CUBE, method=d.Pooling.MAX, kernel_width=3, kernel_height=2)


def test_sizes_are_those_of_nvidias_structures():
    assert [codec(kind).size for kind in (d.Lut, d.Network, d.Dependencies, d.Cube)] == [700, 40, 36, 32]
    assert codec(d.Cube, old_layout=True).size == 28


@pytest.mark.parametrize("old_layout", [False, True])
def test_round_trip(old_layout):
    transfer = d.Transfer(
        src=1, dst=2, line_size=32, src_line_stride=32, dst_line_stride=64, src_surface_stride=1, dst_surface_stride=2
    )
    for operation in (POOL, d.Bdma(transfers=(transfer, replace(transfer, lines=7)))):
        table = codec(type(operation), old_layout)
        assert table.unpack(table.pack(operation, References()), References()) == operation


def test_nvidias_descriptors_pack_back_to_their_bytes(data):
    checked = set()
    for path in [*data.glob("nvdla/loadables/*/*/model.nvdla"), *data.glob("nvdla/loadables/lenet*/model.nvdla")]:
        blobs = {blob.name: bytes(blob.data) for blob in read_container(memoryview(path.read_bytes())).blobs}
        for index, engine in enumerate(blobs["task-0-dep_graph"][3::36]):
            stored = b"".join(
                blobs[f"task-0-{name}_list"][index * size :][:size]
                for name, size in (("surf", SURFACE_BYTES), ("op", OPERATION_BYTES))
            )
            table = codec(d.OPERATIONS[engine])
            assert table.pack(table.unpack(stored, References()), References()) == stored
            checked.add(engine)
    assert checked == set(d.Engine) - {d.Engine.BDMA}


@pytest.mark.parametrize(
    ("operation", "message"),
    [
        (replace(POOL, stride_x=256), "256 does not fit the field stride_x of a loadable's Pdp descriptor"),
        (replace(POOL, kernel_width=0), "0 does not fit the field kernel_width"),
        (replace(POOL, dst=replace(CUBE, width=70000)), "70000 does not fit the field dst.width"),
        (replace(POOL, pad_values=(1, 2)), r"\(1, 2\) does not fit the field pad_values"),
    ],
)
def test_a_value_that_does_not_fit_is_refused(operation, message):
    with pytest.raises(UnsupportedError, match=message):
        codec(d.Pdp).pack(operation, References())


def test_disassembly_names_values_and_shows_unknown_ones():
    fields = disassemble(replace(POOL, precision=9))
    assert (fields["method"], fields["precision"], fields["kernel_width"]) == ("MAX", 9, 3)
    assert (fields["src"]["memory"], fields["src"]["line_stride"]) == ("DRAM", 24)
