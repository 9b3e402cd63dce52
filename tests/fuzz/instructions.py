"""Random DPU code, and changes to it that keep it decodable."""

from dlakit.base.errors import HardwareError
from dlakit.dpu.code import Code, Instruction, encode
from dlakit.dpu.encodings import ENCODINGS
from fuzz.mutations import mutate_bytes
from support.dpu_files import op

_SETTINGS = {"CONV": "CONVINIT", "POOL": "POOLINIT", "DPTWISE": "DWINIT", "ALU": "ALUINIT", "ELEW": "ELEWINIT"}
_SELDOM_LEGAL = ("waits_for", "mode_avg", "broadcast", "operand", "stride_offset_in")


def random_code(architecture, rng):
    geometry, formats = architecture.geometry, ENCODINGS[architecture.isa]
    banks = (0, geometry.weight_bank, geometry.depthwise_bank, geometry.bias_bank)
    code = [op("LOAD", bank_id=bank, channel=16, jump_read=16, length=8) for bank in banks]
    name = rng.choice([name for name in _SETTINGS if name in formats])
    if name == "ELEW":
        code += [op("ELEWINIT", operand=operand) for operand in range(4)]
    code += [_random_instruction(formats[each], rng) for each in (_SETTINGS[name], name, "SAVE")]
    return encode([*code, op("END")], architecture.isa)


def _random_instruction(format, rng):
    fields = {
        label: field.least + rng.randrange(2)
        for label, field in format.fields.items()
        if label not in _SELDOM_LEGAL and rng.randrange(2)
    }
    return Instruction(format.name, fields)


def mutate_code(data, architecture, rng):
    try:
        code = list(Code(data, architecture.isa, "the code").instructions)
    except HardwareError:
        return rng.choice((mutate_bytes(data, rng), random_code(architecture, rng)))
    formats, at, choice = ENCODINGS[architecture.isa], rng.randrange(len(code)), rng.randrange(20)
    if choice == 0:
        return mutate_bytes(data, rng)
    if choice == 1:
        del code[at]
    elif choice == 2:
        code.insert(at, rng.choice((rng.choice(code), _random_instruction(rng.choice(list(formats.values())), rng))))
    else:
        # By field, so that the long instructions get their share.
        at, label = rng.choice([(at, label) for at, each in enumerate(code) for label in each.fields])
        field = formats[code[at].name].fields[label]
        width = field.bits.width
        raw = rng.choice((0, 2**width - 1, 2047, rng.getrandbits(width), *(rng.randrange(10) for _ in range(3))))
        code[at] = Instruction(code[at].name, {**code[at].fields, label: raw % 2**width + field.least})
    return encode(code, architecture.isa)
