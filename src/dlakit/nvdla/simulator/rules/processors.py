"""Rules of the SDP, PDP, CDP and RUBIK."""

from dlakit.nvdla.hardware.buffer import max_pooled_width
from dlakit.nvdla.simulator.decode import READ_ENGINES, Job
from dlakit.nvdla.simulator.layers import Rubik
from dlakit.nvdla.simulator.rules.rule import Breaches, Evidence, Rules

RULES = Rules()

_AXES = ("WIDTH", "HEIGHT", "CHANNEL")
_PARTS = ("FIRST", "MID", "LAST")
_LARGEST_WINDOW = 8


@RULES.add("SDP_RDMA", Evidence.RTL, "SDP_RDMA and SDP must agree on the size of the cube.")
def _(job: Job) -> Breaches:
    for axis in _AXES:
        yield from job["SDP_RDMA"].must_match(axis, job["SDP"])


@RULES.add(
    "SDP", Evidence.MODEL, "The SDP moves a cube of width and height 1 as one run, so its surfaces can have no gaps."
)
def _(job: Job) -> Breaches:
    sdp = job.sdp
    if sdp.shape[1:] == (1, 1):
        for cube in (sdp.source, *sdp.destinations[:1], *(operands.cube for operands in sdp.operands)):
            if cube:
                # Per-channel operands are held to this as well, although their stride is not used.
                run = cube.size // -(-sdp.shape[0] // job.config.atom_channels(1 + bool(job["SDP"]["PROC_PRECISION"])))
                is_operand = cube.port.address[:2] in READ_ENGINES
                yield from job[cube.port.unit].must_be(cube.port.surface_stride, run if is_operand else cube.line_bytes)


@RULES.add(
    "SDP", Evidence.READING, "A comparison (EW_ALU_ALGO 3) gives no data for the PDP, and fp16 operands take two bytes."
)
def _(job: Job) -> Breaches:
    sdp = job["SDP"]
    if job.sdp.compares:
        yield from sdp.must_be("OUTPUT_DST", 0)
    if sdp["PROC_PRECISION"] == 2:
        for operands in job.sdp.operands:
            yield from job["SDP_RDMA"].must_be(f"{READ_ENGINES[operands.stage.upper()]}_DATA_SIZE", 1)


@RULES.add(
    "PDP",
    Evidence.READING,
    "The PDP must agree on its input with the unit that feeds it, and cannot split what the SDP sends.",
)
def _(job: Job) -> Breaches:
    pdp = job["PDP"]
    if "SDP" in job.units:
        yield from pdp.must_be("SPLIT_NUM", 0, " on the fly")
        for axis in _AXES:
            yield from pdp.must_match(f"CUBE_IN_{axis}", job["SDP"], axis)
        return
    reader = job["PDP_RDMA"]
    fields = ["FLYING_MODE", "INPUT_DATA", "SPLIT_NUM", "CUBE_IN_HEIGHT", "CUBE_IN_CHANNEL"]
    if pdp["SPLIT_NUM"]:
        parts = _PARTS if pdp["SPLIT_NUM"] > 1 else _PARTS[::2]
        fields += ["KERNEL_WIDTH", "KERNEL_STRIDE_WIDTH", *(f"PARTIAL_WIDTH_IN_{part}" for part in parts)]
    else:
        fields.append("CUBE_IN_WIDTH")
    for field in fields:
        yield from reader.must_match(field, pdp)


@RULES.add("PDP", Evidence.READING, "A pooling window is at most 8 x 8, and larger than the padding before it.")
def _(job: Job) -> Breaches:
    pdp = job["PDP"]
    for axis, side in (("WIDTH", "LEFT"), ("HEIGHT", "TOP")):
        yield from pdp.must_not_exceed(f"KERNEL_{axis}", _LARGEST_WINDOW - 1)
        yield from pdp.must_not_exceed(f"PAD_{side}", pdp[f"KERNEL_{axis}"])


@RULES.add(
    "PDP",
    Evidence.RTL,
    "The output, and each split of it, has one element for each window that fits the padded input, and every window holds some input.",
)
def _(job: Job) -> Breaches:
    pdp, layer = job["PDP"], job.pdp
    yield from pdp.must_match("CUBE_OUT_CHANNEL", pdp, "CUBE_IN_CHANNEL")
    spans = [("CUBE_OUT_HEIGHT", 0, pdp["PAD_TOP"] + pdp.count("CUBE_IN_HEIGHT"), "PAD_BOTTOM")]
    kernel, stride = layer.kernel[1], layer.stride[1]
    if len(layer.splits) == 1:
        spans.append(("CUBE_OUT_WIDTH", 1, pdp["PAD_LEFT"] + layer.splits[0][0], "PAD_RIGHT"))
    else:
        spans.append(("PARTIAL_WIDTH_OUT_LAST", 1, layer.splits[-1][0] + kernel - stride, "PAD_RIGHT"))
    for field, axis, size, pad in spans:
        last = (size + pdp[pad] - layer.kernel[axis]) // layer.stride[axis]
        if last < 0:
            yield pdp.breach(pad, "the window is larger than the padded input")
        yield from pdp.must_be(field, last, " for this input, window and padding")
        if last * layer.stride[axis] >= size:
            yield pdp.breach(pad, "that puts the last window outside the input")


@RULES.add("PDP", Evidence.RTL, "A split must end where its last window does, so that the next one starts at a window.")
def _(job: Job) -> Breaches:
    pdp, layer = job["PDP"], job.pdp
    kernel, stride = layer.kernel[1], layer.stride[1]
    for part, (_, width), extra in zip(
        _PARTS[:2], layer.splits[:-1], (kernel - stride - layer.padding[1], 0), strict=False
    ):
        yield from pdp.must_be(f"PARTIAL_WIDTH_IN_{part}", width * stride + extra - 1, f" for {width} outputs")


@RULES.add(
    "PDP",
    Evidence.RTL,
    "The line buffer limits the width of the output or of a split: 128, 64, 32 or 16 as 1, 2, up to 4 or up to 8 output rows overlap.",
)
def _(job: Job) -> Breaches:
    pdp, layer = job["PDP"], job.pdp
    limit = max_pooled_width(layer.kernel[0], layer.stride[0])
    if not pdp["SPLIT_NUM"]:
        yield from pdp.must_not_exceed("CUBE_OUT_WIDTH", limit - 1, ", or the layer must be split (SPLIT_NUM)")
        return
    for part in _PARTS if pdp["SPLIT_NUM"] > 1 else _PARTS[::2]:
        yield from pdp.must_not_exceed(f"PARTIAL_WIDTH_OUT_{part}", limit - 1)


@RULES.add("CDP", Evidence.READING, "CDP_RDMA and CDP must agree on the precision.")
def _(job: Job) -> Breaches:
    yield from job["CDP_RDMA"].must_match("INPUT_DATA", job["CDP"], "INPUT_DATA_TYPE")


@RULES.add(
    "RBK",
    Evidence.READING,
    "RUBIK keeps the number of channels in a split, and a contraction's two extra strides follow from the others.",
)
def _(job: Job) -> Breaches:
    rubik, layer = job["RBK"], job.layer
    assert isinstance(layer, Rubik)
    if layer.mode == "split":
        yield from rubik.must_match("DATAOUT_CHANNEL", rubik, "DATAIN_CHANNEL")
    if layer.mode == "contract":
        if layer.stride != (1, 1):
            yield from rubik.must_be("CONTRACT_STRIDE_0", layer.destination.surfaces * rubik["DAIN_SURF_STRIDE"])
        if layer.source.height > 1:
            yield from rubik.must_be("CONTRACT_STRIDE_1", layer.stride[0] * rubik["DAOUT_LINE_STRIDE"])
