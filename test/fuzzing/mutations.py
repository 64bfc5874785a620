"""Changes to bytes, to text and to the structure of a .swx file. Each takes its choices from a `Random`."""

import json
import re
import struct
import zlib
from random import Random

SMALL = (-100, -5, -3, -2, -1, -1, 0, 0, 0, 1, 1, 2, 2, 3, 4, 5, 7, 8, 16, 33)
HUGE = (10**5, 2**24, 2**31 - 1, 2**31, 2**32, 2**40, 2**62, 2**63 - 1, -(2**31), -(2**63))
REALS = (0.0, -0.0, -1.0, 0.5, 2.5, 1e-40, 1e9, 3e38, float("inf"), float("-inf"), float("nan"))
NAMES = (
    "",
    " ",
    "x",
    "y",
    "a/b",
    "../a",
    "/",
    '"',
    "\\",
    "a\nb",
    "\0",
    "名前",
    "%s{0}",
    "</script>",
    "n" * 300,
)
_TOKEN = re.compile(r'"[^"\n]*"|-?\d+(?:\.\d+(?:e[-+]\d+)?)?|[%@#!]?[^\W\d][\w.]*|%\d+|\s+|.')
_JSON_VALUES = (None, True, 1.5, float("inf"), 2**64, -(2**70), "\ud800", [], {}, [[]], [1], {"a": 1})
_PREAMBLE = struct.Struct("<8sIIQQ")


def integer(random: Random, near: int = 0) -> int:
    near = max(-(2**62), min(near, 2**62 - 1))
    choices = random.choices([SMALL, (near - 1, near + 1, -near, near * 2), HUGE], [6, 3, 1])[0]
    return random.choice(choices)


def of_bytes(content: bytes, random: Random) -> bytes:
    data = bytearray(content)
    for _ in range(random.choice((1, 1, 1, 2, 4))):
        at, length = random.randrange(len(data) or 1), random.choice((1, 1, 2, 4, 16))
        old = data[at : at + length]
        match random.randrange(10):
            case 0:
                del data[at:]
            case 1:
                del data[at : at + length]
            case 2:
                data[at:at] = old
            case 3:
                data[at : at + length] = random.choice((b"\0", b"\xff", b"\x7f")) * len(old)
            case 4 | 5:
                data[at : at + 1] = random.randbytes(1)
            case _ if data:
                data[at] ^= 1 << random.randrange(8)
    return bytes(data)


def of_text(text: str, random: Random, other: str) -> str:
    """Most changes keep the syntax, by putting a token or a line where a similar one was."""
    if random.random() < 0.2:
        lines = text.split("\n")
        at = random.randrange(len(lines))
        line = random.choice(random.choice((lines, other.split("\n"))))
        lines[at : at + 1] = random.choice(([], [line], [line, lines[at]]))
        return "\n".join(lines)
    tokens = _TOKEN.findall(text)
    at = random.choice([n for n, token in enumerate(tokens) if len(token) > 1 or token.isalnum()])
    old = tokens[at]
    similar = [token for token in (*tokens, *_TOKEN.findall(other)) if _class(token) == _class(old)]
    if random.random() < 0.15:
        new = random.choice(("", "1", "-1", "1.5", "true", "unit", '"a"', "[]", "f32", "i1", "index", "?"))
    elif re.fullmatch(r"-?\d+", old):
        new = str(integer(random, int(old)))
    elif _is_expression(old) and random.random() < 0.7:
        new = f'"{of_expression(old[1:-1], random)}"'
    elif old[0] == '"' and random.random() < 0.3:
        new = random.choice([*(json.dumps(name, ensure_ascii=False) for name in NAMES), r'"\FF"'])
    else:
        new = random.choice(similar)
    # Changing every use keeps a value's type the same wherever it is spelled out.
    everywhere = random.random() < 0.4
    return "".join(new if n == at or (everywhere and t == old) else t for n, t in enumerate(tokens))


def _is_expression(token: str) -> bool:
    """Or a range, of the seeds' dimensions."""
    return token[0] == '"' and bool(re.search(r"\bn\b|the width|\d\.\.\d", token))


def of_expression(text: str, random: Random) -> str:
    numbers = list(re.finditer(r"\d+", text))
    if numbers and (".." in text or random.random() < 0.5):
        at = random.choice(numbers)
        return f"{text[: at.start()]}{integer(random, int(at[0]))}{text[at.end() :]}"
    other = random.choice((integer(random), "n", "(n - 1)", "(3 - n)", f"({text})"))
    forms = ("({}) + {}", "({}) - {}", "({})*{}", "({})//{}", "({})%{}", "min({}, {})", "max({}, {})")
    return random.choice(forms).format(text, other)


def of_attributes(text: str, random: Random) -> str:
    """Gives one attribute of MLIR text a value of another kind, or another name."""
    found = random.choice(list(re.finditer(r"([\w.]+) = (array<[^>]*>|dense<[^}]*|[^,}]*)(?=[,}])", text)))
    values = ("1", "-1", "1.5", "true", "unit", '"a"', "[]", "[1]", "array<i64>", "array<i64: 9>", "@main")
    values += ("array<f32: 1.0>", "array<i1: true>", "1 : i128", "dense<1> : tensor<2xi3>", "f32")
    names = ("precision", "saturate", "in_place", "remark", "nan_to_zero", "sw.schedule", "sw.kernel")
    added = f"{found[0]}, {random.choice(names)}" if random.random() < 0.3 else found[1]
    return f"{text[: found.start()]}{added} = {random.choice(values)}{text[found.end() :]}"


def _class(token: str) -> str:
    if re.fullmatch(r"x?(\d+x)*(b?f|u?i)\d+", token):
        return re.sub(r"(b?f|u?i)\d+$", "type", token)
    return token[:4] if token.startswith('"sw.') else "word" if token[0].isalpha() else token[0]


def of_program(content: bytes, random: Random) -> tuple[bytes, bool]:
    """A .swx file with the right lengths and checksum, and whether its sections are as they were."""
    magic, version, _, _, header_bytes = _PREAMBLE.unpack_from(content)
    end = _PREAMBLE.size + header_bytes
    header, body = content[_PREAMBLE.size : end], content[end + -end % 256 :]
    sections = json.loads(header)["sections"]
    choice = random.random()
    if choice < 0.15:
        body = of_bytes(body, random)
    elif choice < 0.3:
        header = of_bytes(header, random)
    else:
        fields = json.loads(header)
        for _ in range(random.choice((1, 1, 2))):
            _change_json(fields, random)
        header = json.dumps(fields).encode()
    is_intact = choice >= 0.15 and json.dumps(sections).encode() in header
    rest = header + bytes(-(_PREAMBLE.size + len(header)) % 256) + body
    checked = struct.pack("<QQ", _PREAMBLE.size + len(rest), len(header)) + rest
    return struct.pack("<8sII", magic, version, zlib.crc32(checked)) + checked, is_intact


def _change_json(root: dict, random: Random) -> None:
    places = list(_places(root))
    owner, key = random.choice(places)
    old, choice = owner[key], random.random()
    if choice < 0.1:
        del owner[key]
    elif choice < 0.15 and isinstance(owner, list):
        owner.append(old)
    elif choice < 0.3:
        owner[key] = json.loads(json.dumps(random.choice(_JSON_VALUES)))
    elif type(old) is int:
        owner[key] = integer(random, old)
    elif type(old) is str and _is_expression(f'"{old}"') and random.random() < 0.7:
        owner[key] = of_expression(old, random)
    else:
        similar = [each[name] for each, name in places if type(each[name]) is type(old)]
        owner[key] = json.loads(json.dumps(random.choice(similar + list(NAMES) * isinstance(old, str))))


def _places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])
