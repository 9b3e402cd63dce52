"""Ways to damage an input. Each takes bytes and a random.Random, and returns bytes."""

import json
import re

from google.protobuf.message import DecodeError

EDGES = (
    0,
    1,
    -1,
    2,
    3,
    4,
    5,
    7,
    8,
    9,
    16,
    33,
    -2,
    127,
    255,
    256,
    65535,
    65536,
    2**31 - 1,
    2**31,
    2**32 - 1,
    2**40,
    2**63 - 1,
    -(2**31),
    -(2**63),
)
FLOAT_EDGES = (0.0, 1.0, -1.0, 0.5, 2.0, 1e-30, 1e-45, 1e9, 3e38, -3e38, float("inf"), float("-inf"), float("nan"))
_WORDS = (
    b"nan",
    b"inf",
    b"1e999",
    b"1e-320",
    b"0.5",
    b"0x",
    b"9" * 5000,
    b'"',
    b"\0",
    b"\xff",
    b"\r",
    "²".encode(),
    b"[" * 2000,
    b"{",
)
_TOKEN = re.compile(rb"[\w.+-]+|\s+|.", re.DOTALL)


def mutate_bytes(data, rng):
    data = bytearray(data)
    # Headers say the most, so half of the changes go there.
    at = rng.randrange(min(len(data), rng.choice((128, len(data)))) or 1)
    length = rng.choice((1, 2, 4, 8))
    match rng.randrange(8):
        case 0:
            del data[at:]
        case 1:
            del data[at : at + length]
        case 2:
            data[at:at] = rng.randbytes(length)
        case 3 if data:
            data[at] ^= 1 << rng.randrange(8)
        case 4:
            data[at : at + length] = rng.randbytes(length)
        case _:
            at -= at % length
            data[at : at + length] = (rng.choice(EDGES) % 256**length).to_bytes(length, rng.choice(("little", "big")))
    return bytes(data)


def mutate_text(data, rng):
    """Changes a number, a word or a line, so that most of the syntax survives."""
    choice = rng.randrange(10)
    if choice == 0 or not data:
        return mutate_bytes(data, rng)
    pieces = data.splitlines(keepends=True) if choice < 4 else _TOKEN.findall(data)
    numbers = [index for index, piece in enumerate(pieces) if piece[-1:].isdigit()]
    at = rng.choice(numbers) if numbers and choice > 6 else rng.randrange(len(pieces))
    if choice in (1, 4):
        del pieces[at]
    elif choice == 2:
        pieces.insert(at, rng.choice(pieces))
    elif choice in (3, 5):
        pieces[at] = rng.choice(pieces)
    elif choice in (6, 7):
        pieces[at] = rng.choice(_WORDS)
    else:
        pieces[at] = (hex if pieces[at].startswith(b"0x") else str)(rng.choice(EDGES)).encode()
    return b"".join(pieces)


def mutate_json(data, rng):
    """Gives one value another size or type, or drops it."""
    try:
        holder = [json.loads(data)]
    except (ValueError, RecursionError):
        return mutate_text(data, rng)
    places, waiting = [], [holder]
    while waiting:
        parent = waiting.pop()
        keys = list(parent) if isinstance(parent, dict) else range(len(parent))
        places += [(parent, key) for key in keys]
        waiting += [parent[key] for key in keys if isinstance(parent[key], dict | list)]
    (parent, key), (other, other_key) = rng.choice(places), rng.choice(places)
    if parent is not holder and rng.randrange(5) == 0:
        del parent[key]
    else:
        values = EDGES, FLOAT_EDGES, (None, True, "", "x", [], {}), [json.loads(json.dumps(other[other_key]))]
        parent[key] = rng.choice(rng.choice(values))
    return json.dumps(holder[0]).encode()


def message_mutator(message_type, words=()):
    """A mutation for a binary protobuf message, which raw changes would seldom leave readable."""

    def mutate(data, rng):
        try:
            message = message_type.FromString(data)
        except DecodeError:
            return mutate_bytes(data, rng)
        if rng.randrange(12) == 0:
            return mutate_bytes(data, rng)
        mutate_message(message, rng, words)
        return message.SerializeToString()

    return mutate


def mutate_message(message, rng, words=()):
    """Sets, clears, copies or drops one field, anywhere in the message. `words` are strings worth trying."""
    places = list(_fields_in_use(message))
    owner, field = rng.choice(places) if places else (message, None)
    if field is None or rng.randrange(4) == 0:
        field = rng.choice(list(owner.DESCRIPTOR.fields))
    current = getattr(owner, field.name)
    repeated = hasattr(current, "extend")
    if rng.randrange(10) == 0:
        owner.ClearField(field.name)
    elif repeated and current and rng.randrange(5) == 0:
        del current[rng.randrange(len(current))]
    elif field.message_type is not None:
        _mutate_child(current, repeated, [other for other, _ in places], rng, words)
    else:
        at = rng.randrange(len(current)) if repeated and current else None
        value = _scalar(field, current if not repeated else None if at is None else current[at], places, rng, words)
        if not repeated:
            setattr(owner, field.name, value)
        elif at is None or rng.randrange(4) == 0:
            current.append(value)
        else:
            current[at] = value


def _fields_in_use(message):
    for field, value in message.ListFields():
        yield message, field
        if field.message_type is not None and not field.message_type.GetOptions().map_entry:
            for child in value if hasattr(value, "extend") else [value]:
                yield from _fields_in_use(child)


def _mutate_child(current, repeated, messages, rng, words):
    if not repeated and not hasattr(current, "DESCRIPTOR"):  # A map.
        return
    child = current.add() if repeated else current
    alike = [other for other in messages if other.DESCRIPTOR is child.DESCRIPTOR]
    if alike and rng.randrange(3):
        child.ParseFromString(rng.choice(alike).SerializeToString())
    elif child.DESCRIPTOR.fields:
        mutate_message(child, rng, words)


def _scalar(field, old, places, rng, words):
    if field.enum_type is not None:
        return rng.choice(list(field.enum_type.values)).number
    if field.cpp_type == field.CPPTYPE_BOOL:
        return not old
    if field.cpp_type in (field.CPPTYPE_FLOAT, field.CPPTYPE_DOUBLE):
        return rng.choice(FLOAT_EDGES)
    if field.type == field.TYPE_BYTES:
        return (
            rng.choice(words).encode()
            if words and len(old or b"") < 24 and rng.randrange(2)
            else mutate_bytes(old or b"", rng)
        )
    if field.type == field.TYPE_STRING:
        values = [getattr(owner, other.name) for owner, other in places if other.type == field.TYPE_STRING]
        used = [
            text
            for value in values
            for text in (value if hasattr(value, "extend") else [value])
            if isinstance(text, str)
        ]
        return rng.choice(rng.choice((used, words)) or [""]) if rng.randrange(12) else ""
    value = rng.choice(EDGES) if rng.randrange(3) else (old or 0) + rng.choice((-1, 1))
    bits = 32 if field.cpp_type in (field.CPPTYPE_INT32, field.CPPTYPE_UINT32) else 64
    lowest = 0 if field.cpp_type in (field.CPPTYPE_UINT32, field.CPPTYPE_UINT64) else -(2 ** (bits - 1))
    return (value - lowest) % 2**bits + lowest
