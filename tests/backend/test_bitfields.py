import pytest

from dlakit.backend.bitfields import BitField
from dlakit.base.errors import HardwareError

PLAIN, SIGNED, ALIGNED = BitField("N", 11, 8), BitField("S", 11, 8, signed=True), BitField("A", 7, 0, unwired=5)


@pytest.mark.parametrize(
    ("field", "value", "word"), [(PLAIN, 15, 0xF00), (SIGNED, -8, 0x800), (SIGNED, 7, 0x700), (ALIGNED, 0xE0, 0xE0)]
)
def test_a_value_goes_to_its_bits_and_back(field, value, word):
    assert field.encode(value, "R") == word
    assert field.decode(word | ~field.mask) == value


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        (PLAIN, 16, "R.N cannot hold 16: it takes 0 to 15."),
        (PLAIN, -1, "R.N cannot hold -1: it takes 0 to 15."),
        (SIGNED, 8, "R.S cannot hold 8: it takes -8 to 7."),
        (ALIGNED, 8, "R.A cannot hold 8: it takes multiples of 32 from 0 to 224."),
    ],
)
def test_a_value_that_does_not_fit_raises(field, value, message):
    with pytest.raises(HardwareError) as error:
        field.encode(value, "R")
    assert str(error.value) == message
