"""The registers of the convolution pipeline. Every value is the one that NVIDIA's driver writes."""

from dlakit.nvdla.driver.bus import Hardware, bit_pattern, ram_type, require
from dlakit.nvdla.loadable.descriptors import Conv, PixelFormat


def program_convolution(hardware: Hardware, op: Conv) -> None:
    converter = op.out_converter
    require(
        (converter.scale, converter.offset) == (1, 0),
        f"the accumulator can only shift, and is given the scale {converter.scale} and the offset {converter.offset}",
    )
    require(op.pixel_format <= PixelFormat.FEATURE, f"there is no pixel format {op.pixel_format}")
    for name in ("CMAC_A", "CMAC_B", "CACC"):
        hardware[name].set("D_MISC_CFG", CONV_MODE=op.winograd, PROC_PRECISION=op.out_precision)
    for name, in_precision in (("CSC", op.out_precision), ("CDMA", op.in_precision)):
        unit = hardware[name]
        unit.set(
            "D_MISC_CFG",
            CONV_MODE=op.winograd,
            IN_PRECISION=in_precision,
            PROC_PRECISION=op.out_precision,
            DATA_REUSE=op.data_reuse,
            WEIGHT_REUSE=op.weight_reuse,
            SKIP_DATA_RLS=op.keep_data,
            SKIP_WEIGHT_RLS=op.keep_weights,
        )
        unit.set("D_DATAIN_SIZE_EXT_0", DATAIN_WIDTH_EXT=op.input_width - 1, DATAIN_HEIGHT_EXT=op.input_height - 1)
        unit.set_value("D_BATCH_NUMBER", op.batch - 1)
        unit.set_value("D_ENTRY_PER_SLICE", op.entries_per_slice - 1)
        unit.set_value("D_WEIGHT_FORMAT", op.compressed)
        unit.set_value("D_WEIGHT_BYTES", op.weights.size)
        unit.set_value("D_ZERO_PADDING_VALUE", op.pad_value)
        unit.set("D_BANK", DATA_BANK=op.data_banks - 1, WEIGHT_BANK=op.weight_banks - 1)
    _accumulator(hardware, op)
    _sequencer(hardware, op)
    _input_fetch(hardware, op)
    _weight_fetch(hardware, op)


def _accumulator(hardware: Hardware, op: Conv) -> None:
    cacc, dst, atom = hardware["CACC"], op.dst, hardware.config.atom_bytes
    point = dst.width == dst.height == 1
    if point:
        require(dst.line_stride == atom, f"a 1 x 1 result needs the line stride {atom}, not {dst.line_stride}")
    cacc.set("D_DATAOUT_SIZE_0", DATAOUT_WIDTH=dst.width - 1, DATAOUT_HEIGHT=dst.height - 1)
    cacc.set_value("D_DATAOUT_SIZE_1", dst.channels - 1)
    cacc.set_value("D_BATCH_NUMBER", op.batch - 1)
    cacc.set("D_DATAOUT_MAP", LINE_PACKED=point, SURF_PACKED=point)
    cacc.set_value("D_CLIP_CFG", op.out_converter.shift)
    # The result always leaves on the fly, so these three do nothing, and what they cannot hold does not matter.
    address = hardware.address(dst.address, "result") + dst.offset if dst.address >= 0 else 0
    for name, value in (
        ("D_DATAOUT_ADDR", address),
        ("D_LINE_STRIDE", dst.line_stride),
        ("D_SURF_STRIDE", dst.surface_stride),
    ):
        cacc.set_value(name, value & cacc.registers[name].mask)


def _sequencer(hardware: Hardware, op: Conv) -> None:
    csc, dst = hardware["CSC"], op.dst
    csc.set_value("D_DATAIN_FORMAT", op.pixel_format != PixelFormat.FEATURE)
    csc.set_value("D_DATAIN_SIZE_EXT_1", op.input_channels - 1)
    csc.set_value("D_POST_Y_EXTENSION", op.y_extension)
    csc.set("D_WEIGHT_SIZE_EXT_0", WEIGHT_WIDTH_EXT=op.kernel_width - 1, WEIGHT_HEIGHT_EXT=op.kernel_height - 1)
    csc.set("D_WEIGHT_SIZE_EXT_1", WEIGHT_CHANNEL_EXT=op.kernel_channels - 1, WEIGHT_KERNEL=dst.channels - 1)
    csc.set_value("D_WMB_BYTES", op.weight_mask.size)
    csc.set("D_DATAOUT_SIZE_0", DATAOUT_WIDTH=op.output_width - 1, DATAOUT_HEIGHT=op.output_height - 1)
    csc.set_value("D_DATAOUT_SIZE_1", dst.channels - 1)
    csc.set_value("D_ATOMICS", dst.width * dst.height - 1)
    csc.set_value("D_RELEASE", op.release - 1)
    csc.set("D_DILATION_EXT", X_DILATION_EXT=op.dilation_x - 1, Y_DILATION_EXT=op.dilation_y - 1)
    csc.set_value("D_PRA_CFG", op.winograd_shift)
    if op.winograd:
        csc.set("D_CONV_STRIDE_EXT")
        csc.set("D_ZERO_PADDING")
    else:
        csc.set("D_CONV_STRIDE_EXT", CONV_X_STRIDE_EXT=op.stride_x - 1, CONV_Y_STRIDE_EXT=op.stride_y - 1)
        csc.set("D_ZERO_PADDING", PAD_LEFT=op.pad_left, PAD_TOP=op.pad_top)


def _input_fetch(hardware: Hardware, op: Conv) -> None:
    cdma, src = hardware["CDMA"], op.src
    image = op.pixel_format != PixelFormat.FEATURE
    cdma.set(
        "D_DATAIN_FORMAT",
        DATAIN_FORMAT=image,
        PIXEL_FORMAT=op.pixel_format if image else 0,
        PIXEL_MAPPING=op.pixel_mapping,
        PIXEL_SIGN_OVERRIDE=op.signed_pixels,
    )
    cdma.set("D_DATAIN_SIZE_0", DATAIN_WIDTH=src.width - 1, DATAIN_HEIGHT=src.height - 1)
    cdma.set_value("D_DATAIN_SIZE_1", src.channels - 1)
    address = hardware.cube_address(src, "input")
    cdma.set_value("D_DAIN_RAM_TYPE", ram_type(src.memory))
    cdma.set_address("D_DAIN_ADDR_{}_0", address)
    cdma.set_address("D_DAIN_ADDR_{}_1", address + op.uv_offset)
    cdma.set_value("D_LINE_STRIDE", src.line_stride)
    cdma.set_value("D_SURF_STRIDE", src.surface_stride)
    cdma.set_value("D_LINE_UV_STRIDE", op.uv_line_stride)
    line = src.width * hardware.config.atom_bytes
    cdma.set("D_DAIN_MAP", LINE_PACKED=src.line_stride == line, SURF_PACKED=src.surface_stride == line * src.height)
    cdma.set_value("D_BATCH_STRIDE", op.batch_stride)
    cdma.set_value("D_FETCH_GRAIN", op.fetch_grain - 1)
    cdma.set_value("D_MEAN_FORMAT", op.use_mean)
    if op.use_mean:
        cdma.set("D_MEAN_GLOBAL_0", MEAN_RY=op.mean[0], MEAN_GU=op.mean[1])
        cdma.set("D_MEAN_GLOBAL_1", MEAN_BV=op.mean[2], MEAN_AX=op.mean[3])
    if op.in_converter.enable:
        cdma.set("D_CVT_CFG", CVT_EN=1, CVT_TRUNCATE=op.in_converter.shift)
        cdma.set_value("D_CVT_OFFSET", bit_pattern(op.in_converter.offset, 16))
        cdma.set_value("D_CVT_SCALE", op.in_converter.scale)
    else:
        cdma.set("D_CVT_CFG")
    cdma.set("D_CONV_STRIDE", CONV_X_STRIDE=op.stride_x - 1, CONV_Y_STRIDE=op.stride_y - 1)
    cdma.set(
        "D_ZERO_PADDING", PAD_LEFT=op.pad_left, PAD_RIGHT=op.pad_right, PAD_TOP=op.pad_top, PAD_BOTTOM=op.pad_bottom
    )


def _weight_fetch(hardware: Hardware, op: Conv) -> None:
    cdma = hardware["CDMA"]
    cdma.set_value("D_WEIGHT_SIZE_0", op.bytes_per_kernel - 1)
    cdma.set_value("D_WEIGHT_SIZE_1", op.dst.channels - 1)
    cdma.set_value("D_WEIGHT_RAM_TYPE", ram_type(op.weights.memory))
    unread = op.weight_reuse and op.weights.address < 0
    cdma.set_address("D_WEIGHT_ADDR_{}", 0 if unread else hardware.cube_address(op.weights, "block of weights"))
    if op.compressed:
        cdma.set_address("D_WGS_ADDR_{}", hardware.cube_address(op.weight_groups, "list of weight group sizes"))
        cdma.set_address("D_WMB_ADDR_{}", hardware.cube_address(op.weight_mask, "weight mask"))
        cdma.set_value("D_WMB_BYTES", op.weight_mask.size)
