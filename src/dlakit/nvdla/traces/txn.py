"""Plays an `input.txn` trace, the format of the first release's test bench."""

import operator

from dlakit.base.errors import FileError, OptionError, check_choice
from dlakit.base.files import read_text
from dlakit.base.notices import notice
from dlakit.nvdla.traces.bench import Bench, Outcome
from dlakit.nvdla.traces.data_files import parse_number, read_dump

# What these hold at a given line depends on how far the RTL has got.
_TIMED_REGISTERS = ("D_OP_ENABLE", "S_INTR_STATUS", "S_CBUF_FLUSH_STATUS")
_COMPARISONS = {"==": operator.eq, "<=": operator.le, ">=": operator.ge}
_FORMS = {
    "write_reg": "ADDRESS VALUE",
    "read_reg": "ADDRESS MASK VALUE",
    "load_mem": "ADDRESS SIZE FILE",
    "dump_mem": "ADDRESS SIZE FILE",
    "wait": "no arguments",
}


def play_txn(bench: Bench) -> Outcome:
    if not bench.config.v1:
        raise OptionError(
            f"{bench.path} uses the register map of nv_full, which {bench.config.name} does not have. "
            "Pass --target nv_full."
        )
    lines = [line.partition("#")[0].split() for line in read_text(bench.path).split("\n")]
    if not any(lines):
        raise FileError(f"{bench.path} holds no commands. Check that it is the right file.")
    timed = []
    for number, words in enumerate(lines, 1):
        if words:
            with bench.at_line(number):
                if not _play(bench, number, [words[0].lower(), *words[1:]]):
                    timed.append(str(number))
    if timed:
        notice(f"{bench.path}: these lines depend on the RTL's timing, and were passed over: {', '.join(timed)}.")
    return bench.outcome()


def _play(bench: Bench, line: int, words: list[str]) -> bool:
    """Returns False if the line expects something that depends on timing, and did not find it."""
    match words:
        case ["write_reg", address, value]:
            bench.chip.write_register(_offset(address), parse_number(value))
        case ["read_reg", address, mask, value]:
            return _read(bench, line, address, mask, "==", value)
        case ["read_reg", address, mask, comparison, value, *tries] if comparison in _COMPARISONS and len(tries) < 2:
            return _read(bench, line, address, mask, comparison, value)
        case ["wait"]:
            if not bench.chip.interrupt:
                if bench.chip.pending() or not bench.chip.layers:
                    raise bench.endless_wait("the interrupt")
                return False
        case ["load_mem", address, size, file]:
            start = parse_number(address)
            bench.memory.write(start, read_dump(bench.path.parent / file)[: parse_number(size)], _space(start))
        case ["dump_mem", address, size, file]:
            start, length = parse_number(address), parse_number(size)
            expected = read_dump(bench.path.parent / file)[:length]
            if len(expected) < length:
                raise FileError(f"{file} holds {len(expected)} bytes, and dump_mem compares {length} with it.")
            bench.judge(line, bench.difference(start, expected, _space(start)))
        case _:
            check_choice("trace command", words[0], _FORMS)
            raise ValueError(f"{words[0]} takes {_FORMS[words[0]]}")
    return True


def _read(bench: Bench, line: int, address: str, mask: str, comparison: str, value: str) -> bool:
    register = bench.registers.at(_offset(address))
    found = bench.chip.read_register(register.offset) & parse_number(mask)
    holds: bool = _COMPARISONS[comparison](found, parse_number(value))
    if register.name in _TIMED_REGISTERS:
        return holds
    bench.judge(line, "" if holds else f"{register.full_name} & {mask} is {found:#x}, expected {comparison} {value}")
    return True


def _offset(address: str) -> int:
    """The lower half of a trace's address counts words; the upper half holds flags of the bus."""
    return (parse_number(address) & 0xFFFF) * 4


def _space(address: int) -> str:
    return "sram" if address >> 28 == 5 else "dram"
