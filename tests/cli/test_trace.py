"""`dlakit trace`, and both trace formats, on small traces written here."""

import json
import shutil
import zlib

import pytest

from support.commands import dlakit
from support.traces import CFG, DUMP, RECORDS, TXN


@pytest.fixture
def cfg(tmp_path):
    def play(text=CFG, *options, records=RECORDS):
        (tmp_path / "in.dat").write_text(records)
        (tmp_path / "out.dat").write_text("{offset:0x1, size:2, payload:0x04 0x07}")
        (tmp_path / "t.cfg").write_bytes(text.encode())
        return dlakit("trace", tmp_path / "t.cfg", *options, "--target", "nv_small")

    return play


@pytest.fixture
def txn(tmp_path):
    def play(text=TXN, golden=DUMP, target="nv_full"):
        (tmp_path / "in.dat").write_text(DUMP)
        (tmp_path / "out.dat").write_text(golden)
        (tmp_path / "input.txn").write_bytes(text.encode())
        return dlakit("trace", tmp_path / "input.txn", "--target", target)

    return play


def moved_to_top(text, start):
    return "".join(sorted(text.splitlines(keepends=True), key=lambda line: not line.startswith(start)))


@pytest.mark.parametrize(
    "text",
    [
        CFG,
        "\ufeff" + CFG.replace("\n", "\r\n\r\n").replace(", ", " ,\t"),
        CFG.lower().replace("//", "#"),
        CFG.replace(";\nreg", "; reg"),
        moved_to_top(CFG, ("intr", "check")),
        moved_to_top(CFG, "reg"),
        CFG.replace("intr_notify(SDP_0, ", "intr_notify("),
        "sync_wait(NVDLA_SDP, go);\n" + CFG.replace("intr_", "sync_notify(NVDLA_SDP_RDMA, go);\nintr_"),
    ],
)
def test_a_cfg_passes(cfg, tmp_path, text):
    assert cfg(text).text == f"PASS {tmp_path / 't.cfg'} (1 check): 138 cycles (estimated), 0.138 us at 1000 MHz\n"


def test_every_file_gets_its_own_verdict(cfg, tmp_path):
    result = cfg(CFG, tmp_path / "absent.cfg", "--json")
    good, bad = json.loads(result.out)
    expected = {"file": str(tmp_path / "t.cfg"), "passed": True, "cycles": 138, "checks": 1, "errors": []}
    assert {key: good[key] for key in expected} == expected
    assert (result.status, bad["passed"], bad["cycles"]) == (1, False, None)
    assert "cannot read" in bad["errors"][0]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("SCALE_0, 2", "SCALE_0, 3", "line 15: the CRC of 8 bytes at dram address 0x200 is 0x"),
        ("check_crc", 'check_file(done, pri_mem, 0x200, 8, "out.dat"); //', "address 0x202: found 0x06, expected 0x07"),
        ("check_crc", "reg_read_check(NVDLA_SDP.D_CVT_SCALE_0, 3); //", "is 0x2, expected 0x3"),
        ("SDP_0, done", "SDP_1, done", "line 14: nothing can end the wait for intr_notify(SDP_1, done). No layer"),
        ("check_crc(done", "check_crc(dome", "line 15: nothing can end the wait for check_crc(dome"),
        ("RDMA.D_OP_ENABLE_0, 1", "RDMA.D_OP_ENABLE_0, 0", "SDP cannot start: SDP_RDMA.D_OP_ENABLE is 0 in group 0"),
        ("// doubles", "reg_write(NVDLA_CDP.D_OP_ENABLE_0, 1); //", "ends with work that can never finish"),
        ("0x100);", "0x104);", "line 13: SDP_RDMA.D_SRC_BASE_ADDR_LOW is 0x104, but must be a multiple of 8"),
        ("CVT_SCALE", "CVT_SCAL", "line 11: there is no register SDP.D_CVT_SCAL. Did you mean SDP.D_CVT_SCALE?"),
        ("SCALE_0, 2", "SCALE_0, two", "line 11: 'two' is not a number"),
        ("SCALE_0, 2", "SCALE_0", "line 11: reg_write takes (register, value)"),
        ("mem_load", "mem_read", "line 3: 'mem_read' is not a valid trace command"),
        ("// doubles", "doubles", "line 1: 'doubles one atom' is not a command"),
        ('"in.dat"', '"absent.dat"', "line 3: cannot read"),
        (CFG, "// nothing", "holds no commands"),
        ("check_crc", "// ", "t.cfg seems to be cut short: no check follows its write in line 13"),
        (CFG, "mem_init(pri_mem, 0, 8, ALL_ONE);", "seems to be cut short: it holds no check"),
        ('"in.dat"', '"../in.dat"', "line 3: the data file ../in.dat is outside the trace's folder"),
        ('"in.dat"', '"/in.dat"', "outside the trace's folder"),
        ('"in.dat"', r'"sub\..\..\in.dat"', "outside the trace's folder"),
        ("SCALE_0, 2", "SCALE_0, " + "9" * 5000, "is not a number of up to 64 bits"),
    ],
)
def test_a_cfg_fails(cfg, old, new, message):
    result = cfg(CFG.replace(old, new))
    assert message in result.refusal
    assert result.out.startswith("FAIL")


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ("{offset:0x0, size:1, payload:0x01 0x02}", "the size is 1, and the payload has 2 bytes"),
        ("{offset:0x0, size:1, payload:0x100}", "'0x100' is not a byte"),
        ("0x01 0x02", "a record looks like"),
    ],
)
def test_a_faulty_data_file_is_refused(cfg, records, message):
    assert f"in.dat, line 1: {message}" in cfg(records=records).refusal


def test_an_empty_data_file_loads_nothing_and_is_named_if_a_check_fails(cfg, tmp_path):
    assert f"{tmp_path / 'in.dat'} is empty: copy it again" in cfg(records="").refusal
    on_zeros = cfg(CFG[: CFG.rindex("0x")] + f"{zlib.crc32(bytes(8))});", records="")
    assert (on_zeros.status, "in.dat is empty, so it loads nothing" in on_zeros.err) == (0, True)


def test_a_trace_that_loses_its_last_lines_does_not_pass(data, tmp_path):
    """Here three interrupts are awaited, each with a check_nothing, before the one whose check compares."""
    folder = next(
        path for path in sorted(data.glob("nvdla/recorded_traces/nv_small/*/*.cfg")) if has_waits(path)
    ).parent
    (trace,) = shutil.copytree(folder, tmp_path / "t", copy_function=shutil.copyfile).glob("*.cfg")
    lines = trace.read_text().strip().splitlines()
    for lost in range(1, 10):
        trace.write_text("\n".join(lines[:-lost]))
        assert str(trace) in dlakit("trace", trace, "--target", "nv_small").refusal


def has_waits(path):
    text = path.read_text()
    return (text.count("check_nothing"), text.count("check_crc")) == (3, 1)


def test_a_txn_passes(txn):
    assert txn().text.endswith("(2 checks): 130 cycles (estimated, unvalidated), 0.13 us at 1000 MHz\n")


def test_what_depends_on_timing_is_a_notice(txn):
    result = txn(TXN + "write_reg 0xffff0003 0xffffffff\nwait\nread_reg 0xffff0003 0x40 0x40\n")
    assert result.text.startswith("PASS")
    assert "depend on the RTL's timing, and were passed over: 12, 13." in result.err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"golden": DUMP.replace("0x05", "0x55")}, "1 of 32 bytes differ, the first at sram address 0x50000005"),
        ({"golden": "0x00"}, "out.dat holds 1 bytes, and the trace needs 32"),
        ({"text": TXN.replace("0x3 0x1", "0x3 >= 0x2")}, "line 6: BDMA.CFG_CMD & 0x3 is 0x1, expected >= 0x2"),
        ({"text": TXN.replace("100d 0x1", "100d 0x0")}, "line 9: nothing can end the wait for the interrupt. BDMA has"),
        ({"text": TXN.replace("in.dat", "../in.dat")}, "outside the trace's folder"),
        ({"text": TXN.replace("out.dat", "/out.dat")}, "outside the trace's folder"),
        ({"text": TXN.replace("0x20 in.dat", "0x40 in.dat")}, "in.dat holds 32 bytes, and the trace needs 64"),
        ({"text": TXN[: TXN.index("write_reg 0xffff100c")]}, "cut short: it loads memory and runs no layer"),
        ({"text": "wait"}, "No layer is enabled"),
        ({"text": "write_reg 0x1"}, "write_reg takes ADDRESS VALUE"),
        ({"target": "nv_small"}, "Pass --target nv_full"),
    ],
)
def test_a_txn_fails(txn, change, message):
    assert message in txn(**change).refusal


def test_other_files_and_targets_are_refused():
    assert "is not a register trace" in dlakit("trace", "net.nvdla", "--target", "nv_small").refusal
    assert "Choose from: nv_small" in dlakit("trace", "t.cfg", "--target", "small").refusal
