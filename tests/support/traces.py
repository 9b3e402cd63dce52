"""A small trace in each format, and a hardware specification of each release."""

import zlib

DOUBLED = bytes([2, 4, 6, 0, 0, 0, 0, 0])
CFG = f"""// doubles one atom
mem_init(pri_mem, 0x200, 8, ALL_ONE);
mem_load(pri_mem, 0x100, "in.dat");
reg_write(NVDLA_SDP_RDMA.D_FEATURE_MODE_CFG_0, 0x0);
reg_write(NVDLA_SDP_RDMA.D_SRC_BASE_ADDR_LOW_0, 0x100);
reg_write(NVDLA_SDP_RDMA.D_SRC_SURFACE_STRIDE_0, 8);
reg_write(NVDLA_SDP_RDMA.D_SRC_DMA_CFG_0, 1);
reg_write(NVDLA_SDP.D_DST_BASE_ADDR_LOW_0, 0x200);
reg_write(NVDLA_SDP.D_DST_SURFACE_STRIDE_0, 8);
reg_write(NVDLA_SDP.D_DST_DMA_CFG_0, 1);
reg_write(NVDLA_SDP.D_CVT_SCALE_0, 2);
reg_write(NVDLA_SDP.D_OP_ENABLE_0, 1);
reg_write(NVDLA_SDP_RDMA.D_OP_ENABLE_0, 1);
intr_notify(SDP_0, done);
check_crc(done, 1, 0x200, 8, {zlib.crc32(DOUBLED):#x});
"""
RECORDS = "{\n{offset:0x0, size:8, payload:0x01 0x2 0x03} ,\n}"
TXN = """# copies one atom to SRAM
load_mem 0x80000000 0x20 in.dat
write_reg 0xffff1000 0x80000000
write_reg 0xffff1002 0x50000000
write_reg 0xffff1005 0x1 # from DRAM
read_reg 0xffff1005 0x3 0x1
write_reg 0xffff100c 0x1
write_reg 0xffff100d 0x1
wait
dump_mem 0x50000000 0x20 out.dat
"""
DUMP = "a title\n" + "".join(f" {value:#04x}" for value in range(32)) + "\n"

SETTINGS = """FEATURE_DATA_TYPE_INT8 MAC_ATOMIC_C_SIZE_32 MAC_ATOMIC_K_SIZE_8 MEMORY_ATOMIC_SIZE_8 CBUF_BANK_NUMBER_32
CBUF_BANK_WIDTH_32 CBUF_BANK_DEPTH_128 MEM_ADDRESS_WIDTH_32 PRIMARY_MEMIF_WIDTH_64 SDP_BS_ENABLE SDP_BN_ENABLE
SDP_EW_DISABLE SDP_LUT_DISABLE SDP_EW_THROUGHPUT_x PDP_ENABLE CDP_ENABLE SECONDARY_MEMIF_DISABLE BDMA_DISABLE
RUBIK_DISABLE RUBIK_CONTRACT_DISABLE BATCH_DISABLE MAX_BATCH_SIZE_x"""
SPEC = "".join(f"#define {setting}\n" for setting in SETTINGS.split()) + '#include "projects.spec"\n'
V1_SPEC = SPEC.replace("#define FEATURE_DATA_TYPE_INT8", "").replace("#define MEM_ADDRESS_WIDTH_32", "")
for old, new in ("C_SIZE_32", "C_SIZE_64"), ("SIZE_8", "SIZE_32"), ("WIDTH_32", "WIDTH_64"), ("ER_32", "ER_16"):
    V1_SPEC = V1_SPEC.replace(old, new)
