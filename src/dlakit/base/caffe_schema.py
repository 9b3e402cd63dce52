"""Caffe's protobuf messages, built in a pool of our own so that they cannot clash with an installed Caffe's."""

import functools
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from dlakit.base.caffe_fields import ENUMERATIONS, MESSAGES

Message = Any
"""A message of the schema. Its class is made at run time, so its fields cannot be typed."""

_Field = descriptor_pb2.FieldDescriptorProto


def message_class(name: str) -> type[Message]:
    """The class of a message such as "NetParameter"."""
    return message_factory.GetMessageClass(_pool().FindMessageTypeByName(f"caffe.{name}"))


def enum_name(message: Message, field: str) -> str:
    """The name of the value that an enumerated field holds."""
    return str(message.DESCRIPTOR.fields_by_name[field].enum_type.values_by_number[getattr(message, field)].name)


@functools.cache
def _pool() -> descriptor_pool.DescriptorPool:
    file = descriptor_pb2.FileDescriptorProto(name="dlakit/caffe.proto", package="caffe", syntax="proto2")
    messages = {name: file.message_type.add(name=name) for name in MESSAGES}
    for path, values in ENUMERATIONS.items():
        owner, _, name = path.rpartition(".")
        enumeration = (messages[owner].enum_type if owner else file.enum_type).add(name=name)
        number = -1
        for value in values.split():
            label, _, start = value.partition(":")
            number = int(start or number + 1)
            enumeration.value.add(name=label, number=number)
    for name, runs in MESSAGES.items():
        fields = [_field(name, kind, entry) for kind, *entries in map(str.split, runs.split(";")) for entry in entries]
        messages[name].field.extend(sorted(fields, key=lambda field: field.number))
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool


def _field(owner: str, kind: str, entry: str) -> _Field:
    declaration, _, default = entry.partition("=")
    name, number = declaration.split(":")
    label = _Field.LABEL_REPEATED if kind.endswith("*") else _Field.LABEL_OPTIONAL
    field = _Field(name=name, number=int(number), label=label, default_value=default or None)
    if kind.endswith("**"):
        field.options.packed = True
    kind = kind.rstrip("*")
    if kind.islower():
        field.type = getattr(_Field, f"TYPE_{kind.upper()}")
    else:
        field.type = _Field.TYPE_MESSAGE if kind in MESSAGES else _Field.TYPE_ENUM
        field.type_name = f".caffe.{owner}.{kind}" if f"{owner}.{kind}" in ENUMERATIONS else f".caffe.{kind}"
    return field
