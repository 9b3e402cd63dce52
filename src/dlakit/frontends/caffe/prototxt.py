"""Reads a net's definition from Caffe's text format."""

import re
from dataclasses import dataclass

from google.protobuf import text_format

from dlakit.base.caffe_schema import Message, message_class
from dlakit.base.errors import FileError
from dlakit.base.files import PathLike, read_bytes
from dlakit.frontends.caffe.upgrade import input_layer, modern_layers

_TOKEN = re.compile(r"""#.*|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|[{}<>\n]|\w+""")


@dataclass(frozen=True)
class Definition:
    layers: tuple[tuple[Message, int], ...]
    """In modern form, each with the line on which it starts."""
    state: Message
    unknown_field: FileError | None
    """A field of some other Caffe. It is raised only after any unknown layers, which explain it better."""


def read_definition(path: PathLike) -> Definition:
    # Caffe takes any bytes in a comment, and so do we.
    text = "\n".join(read_bytes(path).decode("utf-8-sig", errors="replace").splitlines())
    net, unknown_field = message_class("NetParameter")(), None
    try:
        text_format.Parse(text, net)
    except text_format.ParseError as error:
        unknown_field = _parse_error(path, text, error)
        try:
            net.Clear()
            text_format.Parse(text, net, allow_unknown_field=True)
        except (text_format.ParseError, RecursionError):
            raise unknown_field from None
    if not net.layer and not net.layers:
        raise unknown_field or FileError(f"{path} has no layers. Give the net's deploy prototxt.")
    layers = list(zip(modern_layers(net), _layer_lines(text), strict=True))
    if net.input:
        layers.insert(0, (input_layer(net), 1))
    return Definition(tuple(layers), net.state, unknown_field)


def is_included(layer: Message, state: Message) -> bool:
    """Whether the layer belongs to the net in this phase, level and set of stages."""

    def holds(rule: Message) -> bool:
        return (
            (not rule.HasField("phase") or rule.phase == state.phase)
            and (not rule.HasField("min_level") or state.level >= rule.min_level)
            and (not rule.HasField("max_level") or state.level <= rule.max_level)
            and set(rule.stage) <= set(state.stage)
            and set(rule.not_stage).isdisjoint(state.stage)
        )

    return (not layer.include or any(map(holds, layer.include))) and not any(map(holds, layer.exclude))


def _layer_lines(text: str) -> list[int]:
    lines, line, depth, field = [], 1, 0, ""
    for token in _TOKEN.findall(text):
        if token == "\n":
            line += 1
        elif token in "{<":
            if depth == 0 and field in ("layer", "layers"):
                lines.append(line)
            depth += 1
        elif token in "}>":
            depth -= 1
        elif depth == 0 and not token.startswith("#"):
            field = token
    return lines


def _parse_error(path: PathLike, text: str, error: text_format.ParseError) -> FileError:
    if re.search(r"(?m)^\s*(base_lr|max_iter|lr_policy)\s*:", text):
        net = re.search(r"""(?m)^\s*(?:train_)?net\s*:\s*["'](.*?)["']""", text)
        return FileError(f"{path} is a solver, not a net. Give the net's prototxt{f' ({net[1]})' if net else ''}.")
    where = f"{path}, line {error.GetLine()}" if error.GetLine() else f"{path}"
    reason = re.sub(r"^\d+:\d+ : ('.*': )?", "", str(error)).replace("caffe.", "").rstrip(".")[:200]
    way_out = "Correct it, or check that the file is a whole Caffe prototxt."
    if "no field named" in reason:
        way_out = "Correct it. Fields that only a fork of Caffe has are not supported."
    if "no value named SPATIAL" in reason:
        way_out = "Write INTEL_SPATIAL, or leave the engine out."
    return FileError(f"{where}: {reason}. {way_out}")
