"""Small files written byte by byte from the formats' specifications, and seeded damage to them."""

import json
import math
import re
import struct

# Elements and bytes in a block, for the types that damage can lead to and the readers accept.
_BLOCKS = {"F32": (1, 4), "F16": (1, 2), "BF16": (1, 2), "Q4_0": (32, 18), "Q8_0": (32, 34)}
_EDGES = [0, 1, 2, 3, 8, 9, 31, 32, 255, 256, 2**16 - 1, 2**22, 2**31, 2**32 - 1, 2**63, 2**64 - 1]
_JSON_VALUES = [
    *(None, True, False, "", "x", "\ud800", "../x", [], {}, [[]], [None], {"a": 1}),
    *(0, -1, 1, 3, 0.5, 1e-320, 1e308, math.nan, math.inf, 2**24, 2**31, 2**64, 10**400),
]


def gguf_string(text):
    return struct.pack("<Q", len(text.encode())) + text.encode()


def gguf_bytes(entries, tensors, data):
    """Entries are (key, type number, bytes); tensors are (name, shape, type number, offset)."""
    header = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(entries))
    for key, kind, value in entries:
        header += gguf_string(key) + struct.pack("<I", kind) + value
    for name, shape, kind, offset in tensors:
        header += gguf_string(name)
        header += struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)
    return header + bytes(-len(header) % 32) + data


def small_gguf(part=None):
    """Every kind of value, and three tensors. With `part`, one of the two parts of a model."""
    entries = [
        ("general.alignment", 4, struct.pack("<I", 32)),
        ("name", 8, gguf_string("small")),
        ("words", 9, struct.pack("<IQ", 8, 2) + gguf_string("a") + gguf_string("é")),
        ("scores", 9, struct.pack("<IQ2f", 6, 2, 0.5, -1)),
        ("flag", 7, b"\1"),
    ]
    if part is not None:
        entries += [
            ("split.no", 2, struct.pack("<H", part)),
            ("split.count", 2, struct.pack("<H", 2)),
            ("split.tensors.count", 5, struct.pack("<i", 6)),
        ]
    tensors = [(f"a{part}", [8], 0, 0), (f"b{part}", [32, 3], 2, 32), (f"c{part}", [4, 2], 1, 96)]
    return gguf_bytes(entries, tensors, bytes(128))


def safetensors_bytes(header, data):
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def small_safetensors():
    header = {
        "__metadata__": {"format": "pt"},
        "a": {"dtype": "F32", "shape": [2, 3], "data_offsets": [0, 24]},
        "b": {"dtype": "BF16", "shape": [4], "data_offsets": [24, 32]},
        "c": {"dtype": "I64", "shape": [], "data_offsets": [32, 40]},
    }
    return safetensors_bytes(header, bytes(40))


def check_tensors(tensors):
    """What a reader accepts lies within its file, and no two tensors share a byte."""
    ends = {}
    for tensor in sorted(tensors.values(), key=lambda tensor: tensor.offset):
        if tensor.type in _BLOCKS and (elements := math.prod(tensor.shape)):
            assert tensor.offset >= ends.get(tensor.path, 8)
            block, block_bytes = _BLOCKS[tensor.type]
            ends[tensor.path] = tensor.offset + elements // block * block_bytes
            assert elements % block == 0
            assert ends[tensor.path] <= tensor.path.stat().st_size


def mutate_bytes(data, random, within=None):
    """One to three changes to the first `within` bytes."""
    data = bytearray(data)
    for _ in range(random.randint(1, 3)):
        at, kind = random.randrange(min(len(data), within or len(data)) or 1), random.random()
        if kind < 0.4:
            data[at : at + 1] = random.randbytes(1)
        elif kind < 0.85:
            width = random.choice([1, 4, 8])
            data[at : at + width] = (random.choice(_EDGES) % 256**width).to_bytes(width, "little")
        elif kind < 0.95:
            data[at : at + random.randrange(9)] = random.randbytes(random.randrange(9))
        else:
            del data[at:]
    return bytes(data)


def mutate_gguf_value(data, random):
    """Changes the type or the value after a metadata key, which random places seldom hit."""
    keys = re.finditer(rb"(general|llama|tokenizer)\.[a-z_.]+", data)
    at = random.choice([key.end() for key in keys])
    if random.random() < 0.25:
        return data[:at] + struct.pack("<I", random.randrange(13)) + data[at + 4 :]
    floats = [struct.pack("<f", x) for x in (math.nan, math.inf, -1, 1e-45, 3e38)]
    value = random.choice([*floats, *(struct.pack("<I", edge % 2**32) for edge in _EDGES)])
    return data[: at + 4] + value + data[at + 8 :]


def mutate_json(value, random):
    """A copy with one value somewhere within it replaced or left out."""
    if not isinstance(value, dict | list) or not value or random.random() < 0.1:
        return random.choice(_JSON_VALUES)
    copy = value.copy()
    key = random.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
    if random.random() < 0.1:
        del copy[key]
    else:
        copy[key] = mutate_json(copy[key], random)
    return copy


def mutate_safetensors_header(data, random):
    end = 8 + int.from_bytes(data[:8], "little")
    return safetensors_bytes(mutate_json(json.loads(data[8:end]), random), data[end:])
