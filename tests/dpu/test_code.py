import numpy as np
import pytest

import dlakit
from dlakit.dpu.code import Code, encode
from dlakit.dpu.encodings import ENCODINGS
from support.dpu_files import op


@pytest.mark.parametrize("isa", [0, 1])
def test_any_fields_survive_encoding(isa):
    rng = np.random.default_rng(isa)
    formats = [format for format in ENCODINGS[isa].values() if format.name != "END"] * 20 + [ENCODINGS[isa]["END"]]
    instructions = [
        op(format.name, **{name: int(rng.integers(1 << f.bits.width)) + f.least for name, f in format.fields.items()})
        for format in formats
    ]
    assert Code(encode(instructions, isa), isa, "the test").instructions == instructions


@pytest.mark.parametrize("isa", [0, 1])
def test_fields_stay_inside_their_words(isa):
    for format in ENCODINGS[isa].values():
        assert (format.fields["releases"].bits.low, format.fields["waits_for"].bits.high) == (20, 27)
        assert max(field.bits.high for field in format.fields.values()) < 32


def test_a_value_that_does_not_fit_raises():
    with pytest.raises(dlakit.Error, match=r"LOAD\.bank_id cannot hold 64"):
        encode([op("LOAD", bank_id=64)], 1)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (
            [0] * 4 + [0x3000_0001],
            r"instruction 1 \(at byte 0x10 of it\) has the unknown opcode 0x3, in the word 0x3000",
        ),
        ([0x1000_0000] * 7, "unknown opcode 0x1.*another architecture than this ISA0 one"),
        ([0x7000_0010], r"instruction 0 \(END, at byte 0x0 of it\) sets the bits 0x00000010 of its word 0"),
        ([0] * 6, "it has no END in its 2 instructions"),
        ([], "it has no END in its 0 instructions"),
    ],
)
def test_refusals(words, message):
    with pytest.raises(dlakit.Error, match=message):
        Code(np.array(words, "<u4").tobytes(), 0, "it")
