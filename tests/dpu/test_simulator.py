import numpy as np
import pytest

import dlakit
from dlakit.dpu import Simulator
from dlakit.dpu.architecture import NAMED, resolve_target
from dlakit.dpu.code import encode
from support.dpu_files import DENSE_PARAMETERS, ISA1, dense_layer, dense_result, op

CODE, WEIGHTS, WORK = 0x3828_0000, 0x3830_0000, 0x8_0000_0040


def ready(registers="vivado", core=0, code=None):
    chip = Simulator(ISA1, registers=registers)
    chip.write_memory(CODE, encode(code or dense_layer(), 1))
    chip.write_memory(WEIGHTS, DENSE_PARAMETERS)
    chip.write_memory(WORK, bytes([1, 2, 3, 4]))
    writes = {0x20C: CODE >> 12, 0x224: WEIGHTS, 0x22C: 0x40, 0x230: 8}
    if registers == "vitis":
        writes = {0x50: CODE, 0x60: WEIGHTS, 0x68: 0x40, 0x6C: 8}
    for offset, value in writes.items():
        chip.write_register(offset + 0x100 * core, value)
    return chip


def result(chip):
    return np.frombuffer(chip.read_memory(WORK + 16, 2), np.int8).tolist()


@pytest.mark.parametrize("core", range(4))
def test_a_core_finishes_and_is_cleared(core):
    chip, bit, start = ready(core=core), 1 << core, 0x220 + 0x100 * core
    assert (chip.interrupt, chip.read_register(0x608)) == (False, 0)
    chip.write_register(start, 1)
    assert result(chip) == [20, -3]
    assert (chip.interrupt, chip.read_register(0x600), chip.read_register(0x608)) == (True, bit, bit)
    assert [chip.read_register(offset + 0x100 * core) for offset in range(0x264, 0x284, 4)] == [0, 2, 1, 4] * 2
    chip.write_register(0x604, bit)
    assert (chip.interrupt, chip.read_register(0x600), chip.read_register(0x608)) == (False, 0, bit)
    for offset, value in ((0x604, 0), (0x60C, bit), (start, 0), (0x60C, 0)):
        chip.write_register(offset, value)
    assert (chip.interrupt, chip.read_register(0x608)) == (False, 0)


def test_the_vitis_map():
    chip = ready("vitis")
    assert chip.read_register(0) == 4
    chip.write_register(0, 1)
    assert (result(chip), chip.interrupt) == ([20, -3], False)
    assert [chip.read_register(0), chip.read_register(0), chip.read_register(0x184)] == [6, 4, 4]
    for clear in (0x40, 0x0C):
        for offset in (0x04, 0x08, 0x00):
            chip.write_register(offset, 1)
        assert chip.interrupt
        chip.write_register(clear, 1)
        assert not chip.interrupt


def test_a_second_start_sees_new_input_weights_and_code():
    chip = ready()
    chip.write_register(0x220, 1)
    chip.write_memory(WORK, bytes([9, 0, 0, 1]))
    chip.write_register(0x220, 1)
    assert [result(chip)] == dense_result([9, 0, 0, 1]).tolist()
    chip.write_memory(WEIGHTS, bytes(8))
    chip.write_register(0x220, 1)
    assert result(chip) == [5, -5]
    # The banks still hold the weights and biases.
    chip.write_memory(CODE, encode([*dense_layer()[3:4], op("CONVINIT"), *dense_layer()[5:]], 1))
    chip.write_register(0x220, 1)
    assert result(chip) == [5, -5]
    chip.write_memory(CODE, encode([op("SAVE", const_en=1, channel=2, reg_id=1, ddr_addr=16), op("END")], 1))
    chip.write_register(0x220, 1)
    assert result(chip) == [0, 0]


def test_reset_clears_the_interrupt_and_holds_the_core():
    chip = ready()
    chip.write_register(0x220, 1)
    chip.write_register(0x004, 0)
    assert not chip.interrupt
    with pytest.raises(dlakit.Error, match=r"core 0 is started while it is held in reset\. Write all ones to 0x004"):
        chip.write_register(0x220, 1)
    chip.write_register(0x004, 0xFFFFFFFF)
    chip.write_register(0x220, 1)
    assert chip.interrupt


@pytest.mark.parametrize(
    ("target", "fingerprint"),
    [
        ("DPUCZDX8G_ISA1_B4096", 0x101000056010407),
        (" dpuczdx8g_isa1_b512", 0x101000056010200),
        ("DPUCZDX8G_ISA0_B4096_MAX_BG2", 0x1000020F6014407),
        ("DPUCZDX8G_ISA0_B1152_MIN", 0x100002022010103),
        ("DPUCZDX8G_ISA1_B3136_0101000016010406", 0x101000016010406),
        ("0x101000016010406", 0x101000016010406),
        (np.uint64(0x101000016010406), 0x101000016010406),
    ],
)
def test_the_fingerprint_registers(target, fingerprint):
    chip = Simulator(target)
    chip.write_register(0x1F0, 0)
    assert chip.read_register(0x1F4) << 32 | chip.read_register(0x1F0) == fingerprint
    assert resolve_target(resolve_target(target).name).fingerprint == fingerprint


def test_names_are_distinct():
    assert [resolve_target(name).name for name in NAMED] == list(NAMED)


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("nv_small", "'nv_small' is not a DPU target. Pass program.target"),
        (4096, "4096 is not a DPU target"),
        (None, "None is not a DPU target"),
        (0x603000B56011861, "the target is a DPUCVDX8G .*simulates only the DPUCZDX8G"),
        (0x102000056010407, "no known DPUCZDX8G: it has ISA 2"),
    ],
)
def test_bad_targets(target, message):
    with pytest.raises(dlakit.Error, match=message):
        Simulator(target)


@pytest.mark.parametrize(
    ("registers", "offset", "value", "message"),
    [
        ("vivado", 0x20C, CODE, r"must start at a 40-bit .* holds 0x38280000, and takes the code's address >> 12"),
        ("vivado", 0x20C, 0x100, "no code at 0x100000: that memory holds only zeros"),
        ("vitis", 0x50, CODE + 4, "multiple of 4096. The register at 0x50 holds 0x38280004"),
        ("vivado", 0x228, 0x100, r"instruction 0 \(LOAD.*reads bytes 0x0 to 0x4 of REG_0, which has 0x0 bytes"),
    ],
)
def test_wrong_addresses(registers, offset, value, message):
    chip = ready(registers)
    chip.write_register(offset, value)
    with pytest.raises(dlakit.Error, match=message):
        chip.write_register(0x220 if registers == "vivado" else 0, 1)
    assert not chip.interrupt


def test_code_that_is_overwritten_or_never_ends():
    chip = ready()
    chip.write_register(0x22C, CODE)
    chip.write_register(0x230, 0)
    with pytest.raises(dlakit.Error, match=r"instruction 6 \(SAVE.*writes bytes 0x10 to 0x12 of REG_1, over the code"):
        chip.write_register(0x220, 1)
    with pytest.raises(dlakit.Error, match="the code at 0x38280000 has no END"):
        ready(code=dense_layer()[:-1]).write_register(0x220, 1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda chip: chip.read_register(0x8F000220), "no register at 0x8f000220. Offsets from its base"),
        (lambda chip: chip.write_register(0x222, 1), "no register at 0x222"),
        (lambda chip: chip.write_register(0x224, 1 << 32), "holds 32 bits, and cannot take 0x100000000"),
        (lambda chip: chip.write_register(0x224, 1.5), "value must be a whole number"),
        (lambda chip: chip.write_register(0x720, 1), "softmax unit, which is not simulated"),
        (lambda chip: chip.read_memory(1 << 40, 1), "outside the DPU's 40-bit addresses"),
        (lambda chip: chip.write_memory(0, "text"), "data must be bytes"),
        (lambda chip: Simulator(ISA1, registers="petalinux"), "Choose from: vivado, vitis"),
    ],
)
def test_bad_calls(call, message):
    with pytest.raises(dlakit.Error, match=message):
        call(Simulator(ISA1))
