"""Small DPU programs, and the two kinds of file that hold them."""

import struct

import numpy as np

from dlakit.dpu.architecture import resolve_target
from dlakit.dpu.code import Instruction, encode
from dlakit.dpu.xir import graph_class

ISA0, ISA1 = "DPUCZDX8G_ISA0_B4096_MAX_BG2", "DPUCZDX8G_ISA1_B4096"
WEIGHT_BANK, BIAS_BANK = 16, 33
XINT, FLOAT = (2, 8), (4, 32)


def op(name, **fields):
    return Instruction(name, fields)


def dense_layer(source=(1, 0), result=(1, 16)):
    """Four inputs to two outputs, halved. `DENSE_PARAMETERS` is REG_0; the arguments are (region, offset)."""
    return [
        op("LOAD", bank_id=WEIGHT_BANK, channel=4, ddr_addr=0),
        op("LOAD", bank_id=WEIGHT_BANK + 1, channel=4, ddr_addr=4),
        op("LOAD", bank_id=BIAS_BANK, channel=2, ddr_addr=8),
        op("LOAD", channel=4, reg_id=source[0], ddr_addr=source[1], releases=4),
        op("CONVINIT", shift_cut=1, shift_bias=1),
        op("CONV", bank_id_out=8, waits_for=1, releases=2),
        op("SAVE", bank_id=8, channel=2, reg_id=result[0], ddr_addr=result[1], waits_for=4),
        op("END"),
    ]


DENSE_PARAMETERS = np.array([1, 2, 3, 4, -1, 0, 0, 1, 10, -10], np.int8).tobytes()


def dense_result(stored):
    """What `dense_layer` makes of stored inputs."""
    sums = np.reshape(stored, (-1, 4)).astype(int) @ [[1, -1], [2, 0], [3, 0], [4, 1]] + [10, -10]
    return np.clip((sums + 1) // 2, -128, 127)


def elf_file(sections):
    """A 64-bit object file with sections of these names and contents."""
    sections = {**sections, ".shstrtab": b"\0" + "".join(f"{name}\0" for name in (*sections, ".shstrtab")).encode()}
    body, table = b"", bytes(64)
    for name, contents in sections.items():
        label = sections[".shstrtab"].index(f"\0{name}\0".encode()) + 1
        table += struct.pack(
            "<IIQQQQIIQQ", label, 1 + 2 * (name == ".shstrtab"), 0, 0, 64 + len(body), len(contents), 0, 0, 1, 0
        )
        body += contents
    counts = len(sections) + 1, len(sections)
    header = struct.pack("<HHIQQQIHHHHHH", 1, 183, 1, 0, 0, 64 + len(body), 0, 64, 0, 0, 64, *counts)
    return b"\x7fELF\x02\x01\x01".ljust(16, b"\0") + header + body + table


def kernel_sections(*layers, name="net", abi=0x20001, split_io=0, workspace=32):
    """The sections of a kernel with `dense_layer`'s tensors. Several layers make one that is for debugging."""

    def words(*values):
        return np.array(values, "<u4").tobytes()

    codes = [encode(layer, 0) for layer in layers or [dense_layer()]]
    configurable = np.zeros(68, "<u4")
    configurable[[17, 18, 19, 20, 26, 27, 28, 58]] = 2, 8, 16, 16, 2048, 2048, 2048, 4
    configurable[[33, 39, 40, 46, 51, 57]] = 1
    starts = np.cumsum([0, *map(len, codes)])
    sections = {
        "strtab": b"\0x:0\0y:0\0fc\0",
        "metadata": words(0, 0, len(codes) > 1, len(codes), 52, workspace, 0, 0, 0, abi, 0, split_io, 0),
        "configurable": configurable.tobytes(),
        "tensor": words(2, 1, 1, 4, 0, 4, 8, 2, 4, 1, 0, 0, 0) + words(4, 1, 1, 2, 16, 2, 8, 1, 2, 5, 0, 0, 0),
        "node": b"".join(
            words(1, 9, 0, 0, 0, 1, 0, 1, 1, 1, start, len(code), 0, 4, 0, 0, 0)
            for start, code in zip(starts, codes, strict=False)
        ),
        "parameter": DENSE_PARAMETERS,
        "code": b"".join(codes),
    }
    return {f".deephi.{kind}.{name}": contents for kind, contents in sections.items()}


class Xmodel:
    """Starts as `dense_layer` from "x" to "y", to which CPU operators can be added."""

    def __init__(self, instructions=None, **changes):
        self.graph = graph_class()(name="net")
        self.graph.root.name = "root"
        self._host = self.graph.root.children.add(name="host")
        set_attributes(self._host, device="CPU")
        self.add("x", "data-fix", (1, 1, 1, 4), fix_point=2)
        dpu = self.graph.root.children.add(name="dense")
        self.add("up", "upload", (1, 1, 1, 4), "x", fix_point=2, place=(2, 0), part=dpu)
        self.add("fc", "conv2d-fix", (1, 2), "up", fix_point=1, place=(3, 0), part=dpu)
        self.add("y", "download", (1, 2), "fc", fix_point=1, part=dpu)
        attributes = {
            "device": "DPU",
            "dpu_name": ISA1,
            "dpu_fingerprint": resolve_target(ISA1).fingerprint,
            "mc_code": encode(instructions or dense_layer((2, 0), (3, 0)), 1),
            "reg_id_to_size": {"REG_0": 10, "REG_2": 4, "REG_3": 2},
            "reg_id_to_parameter_value": {"REG_0": DENSE_PARAMETERS},
        }
        set_attributes(dpu, **{key: value for key, value in (attributes | changes).items() if value is not None})

    def add(self, name, kind, shape, /, *sources, fix_point=None, place=None, part=None, **attributes):
        operator = self.graph.operators.add(name=name, kind=kind)
        operator.arguments.add(name="input", operators=sources)
        set_attributes(operator, **attributes)
        tensor = operator.output
        tensor.name, (tensor.type, tensor.bits) = name, FLOAT if fix_point is None else XINT
        tensor.shape.extend(shape)
        if fix_point is not None:
            set_attributes(tensor, fix_point=fix_point)
        if place:
            set_attributes(tensor, reg_id=place[0], ddr_addr=place[1])
        (self._host if part is None else part).operators.append(name)
        return self

    def __bytes__(self):
        return self.graph.SerializeToString()


def set_attributes(message, **attributes):
    kinds = {bool: "bool", int: "int64", float: "double", str: "string"}
    for key, value in attributes.items():
        held = message.attributes.add(key=key).value
        if isinstance(value, bytes):
            held.bytes.value = value
        elif isinstance(value, dict):
            for name, entry in value.items():
                if isinstance(entry, bytes):
                    held.map_Bytes.value.add(key=name).value.value = entry
                else:
                    held.map_int32.value.add(key=name, value=entry)
        elif isinstance(value, list):
            getattr(held, f"list_{kinds[type(value[0])]}").value.extend(value)
        else:
            setattr(held, kinds[type(value)], value)
