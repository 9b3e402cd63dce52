"""What `dlakit inspect` shows of a DPU program."""

from collections.abc import Iterator, Sequence
from typing import Any

from dlakit.dpu.code import Code
from dlakit.dpu.dependencies import instruction_counts
from dlakit.dpu.host import is_custom
from dlakit.dpu.network import HostOperator, Network, Placed, Subgraph

Row = dict[str, Any]


def listing(network: Network, codes: Sequence[Sequence[Code]], disassemble: bool) -> dict[str, Any]:
    """`codes` has the pieces of each subgraph. `step` numbers the subgraphs and CPU operators as they run."""
    steps = list(enumerate(network.steps))
    subgraphs = [(step, subgraph) for step, subgraph in steps if isinstance(subgraph, Subgraph)]
    paired = [(step, subgraph, pieces) for (step, subgraph), pieces in zip(subgraphs, codes, strict=True)]
    listed: dict[str, Any] = {
        "format": network.format,
        "fingerprint": f"{network.architecture.fingerprint:#x}",
        "noted_mean": ",".join(map(str, network.means)) or None,
        "subgraphs": [_summary(*entry) for entry in paired],
        "regions": [
            {"step": step, "region": f"REG_{region}", "size": size, "holds": _holds(subgraph, region)}
            for step, subgraph in subgraphs
            for region, size in subgraph.sizes.items()
        ],
        "addresses": [
            _address(step, role, placed)
            for step, subgraph in subgraphs
            for role, tensors in (("input", subgraph.inputs), ("output", subgraph.outputs))
            for placed in tensors
        ],
        "cpu_operators": [
            {"step": step, "name": op.name, "op": op.kind, "shape": list(op.output.shape), "custom": is_custom(op)}
            for step, op in steps
            if isinstance(op, HostOperator)
        ],
    }
    if disassemble:
        listed["instructions"] = [row for entry in paired for row in _disassembly(*entry)]
    return listed


def _summary(step: int, subgraph: Subgraph, pieces: Sequence[Code]) -> Row:
    counts = [instruction_counts(code) for code in pieces]
    row = {"step": step, "name": subgraph.name, "code_size": sum(len(code.data) for code in pieces)}
    return row | {"instructions": sum(map(len, pieces))} | {name: sum(c[name] for c in counts) for name in counts[0]}


def _holds(subgraph: Subgraph, region: int) -> str:
    roles = [
        role
        for role, tensors in (("input", subgraph.inputs), ("output", subgraph.outputs))
        if any(placed.region == region for placed in tensors)
    ]
    return "weights" if region in subgraph.constants else " and ".join(roles) or "workspace"


def _address(step: int, role: str, placed: Placed) -> Row:
    value = placed.value
    row = {"step": step, "role": role, "name": value.name, "shape": list(value.shape), "fix_point": value.fix_point}
    return row | {"region": f"REG_{placed.region}", "offset": placed.offset, "strides": list(placed.strides)}


def _disassembly(step: int, subgraph: Subgraph, pieces: Sequence[Code]) -> Iterator[Row]:
    for piece, code in enumerate(pieces):
        layer = None
        for index, (start, instruction) in enumerate(zip(code.starts.tolist(), code.instructions, strict=True)):
            layer = subgraph.layers.get((piece, 4 * start), layer)
            row = {"step": step, "index": index, "offset": 4 * start, "op": instruction.name}
            yield row | ({"layer": layer} if layer else {}) | {"fields": instruction.fields}
