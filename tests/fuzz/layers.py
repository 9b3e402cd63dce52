"""Register accesses that run random, mostly legal NVDLA layers."""

from dlakit.nvdla.hardware.pixels import PIXEL_FORMATS
from dlakit.nvdla.simulator.decode import READ_ENGINES
from support.rig import BASE, Rig, sizes


class _Recorder:
    """Notes each access as (offset, value), with None for the value of a read."""

    def __init__(self):
        self.accesses = []

    def read_register(self, offset):
        self.accesses.append((offset, None))
        return 0

    def write_register(self, offset, value):
        self.accesses.append((offset, value))

    def write_memory(self, address, data):
        pass


def random_accesses(config, rng):
    recorder = _Recorder()
    rig = Rig(config, rng.randrange(3) * config.v1, gap=rng.choice((0, 0, 2)), chip=recorder)
    kinds = [_convolution, _convolution, _image, _pointwise, _pooling, _normalization]
    layer = rng.choice(kinds + [_copy, _rearrangement] * config.v1)(rig, rng)
    if "SDP" in layer:
        _add_arithmetic(rig, layer, rng)
    rig.run(layer)
    return recorder.accesses


def _shape(rng, least=1):
    return rng.choice((1, 8, 64, rng.randint(1, 70))), rng.randint(least, 9), rng.randint(least, 12)


def _pair(rng, most):
    return rng.randint(1, most), rng.randint(1, most)


def _convolution(rig, rng):
    kernel, dilation = _pair(rng, 3), rng.choice(((1, 1), _pair(rng, 2)))
    shape = _shape(rng, (max(kernel) - 1) * max(dilation) + 1)
    pad = [rng.randrange(3) * rng.randrange(2) for _ in range(4)]
    batch = rng.choice((1, 1, min(rig.config.max_batch, 3)))
    layer = rig.convolution(shape, (rng.randint(1, 70), *kernel), _pair(rng, 3), dilation, pad, batch)
    for field in ("SKIP_DATA_RLS", "SKIP_WEIGHT_RLS", "DATA_REUSE", "WEIGHT_REUSE"):
        layer["CDMA"][field] = layer["CSC"][field] = rng.random() < 0.2
    if batch == 1 and rng.random() < 0.3:
        sdp = layer["SDP"]
        size = [sdp[axis] + 1 for axis in ("CHANNEL", "HEIGHT", "WIDTH")]
        return rig.pooling(size, (min(size[1], 2), min(size[2], 3)), after=layer)
    return layer


def _image(rig, rng):
    precision = rig.config.precisions[rig.precision]
    code = rng.choice([code for code, pixels in PIXEL_FORMATS.items() if pixels.precision == precision])
    kernel, pad = (rng.randint(1, 20), *_pair(rng, 3)), [rng.randrange(3) for _ in range(4)]
    fitting = [rows for rows in (2, 4) if rows * kernel[2] * PIXEL_FORMATS[code].channels <= rig.config.atomic_c]
    return rig.image(code, _shape(rng, 3)[1:], kernel, _pair(rng, 2), pad, rng.randrange(2), rng.choice([1, *fitting]))


def _pointwise(rig, rng):
    return rig.sdp(_shape(rng), rng.randrange(4), out=rng.choice((None, None, 1 if rig.config.v1 else 0)))


def _add_arithmetic(rig, layer, rng):
    for stage in READ_ENGINES:
        if rig.config.has_stage(stage) and rng.randrange(2):
            roles = rng.choice((("ALU",), ("MUL",), ("ALU", "MUL")))
            size = 2 if rig.precision else rng.randint(1, 2)
            rig.add_operands(layer, stage, roles, rng.random() < 0.3, size, rng.randrange(16))
            if stage == "EW" and rng.randrange(2):
                layer["SDP"] |= {"EW_LUT_BYPASS": 0} | _random_fields(rig, "SDP", rng, "S_LUT_")


def _random_fields(rig, unit, rng, *prefixes):
    return {
        name: field.decode(rng.getrandbits(rng.choice((4, 32))))
        for register in rig.registers
        if register.unit == unit and register.name.startswith(prefixes)
        for name, field in register.fields.items()
    }


def _pooling(rig, rng):
    kernel, stride = _pair(rng, 5), _pair(rng, 3)
    pad = [rng.randrange(size) for size in kernel * 2]
    return rig.pooling(_shape(rng, 5), kernel, stride, pad, rng.randrange(3))


def _normalization(rig, rng):
    shape = _shape(rng)
    cdp = _random_fields(rig, "CDP", rng, "S_LUT_", "D_DATIN", "D_DATOUT", "D_LRN", "D_FUNC")
    return {
        "CDP_RDMA": sizes("", shape) | rig.port("SRC", shape) | {"INPUT_DATA": rig.precision},
        "CDP": cdp | rig.port("DST", shape) | {"INPUT_DATA_TYPE": rig.precision},
    }


def _copy(rig, rng):
    return rig.bdma((BASE, 128, 1024, 1), (BASE + 8192, 256, 2048, rng.randrange(2)), (*_pair(rng, 4), 3))


def _rearrangement(rig, rng):
    mode = rng.choice(("contract", "split", "merge"))
    if mode == "contract":
        return rig.rubik(mode, (32, *_pair(rng, 5)), _pair(rng, 3))
    return rig.rubik(mode, _shape(rng))
