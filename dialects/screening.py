"""Refuses MLIR text that would kill the process, in MLIR's parser, or in the bindings afterwards."""

import re

from stridewise.errors import Error

_DEEPEST = 256
_GAP = r"(?:\s|//.*)*+"
_TOKEN = re.compile(
    rf"(?:(?<=tensor)|(?<=vector)|(?<=memref))(?={_GAP}<(?P<sizes>(?:{_GAP}[\d?x\[\]])++))"
    r'|//.*|(?P<path>\bfile\s*=\s*)?"(?P<string>(?:[^"\\\n]++|\\.)*+)"|->|[(\[{<>}\])]'
    r"|#0*(?P<result>[1-9]\d{6,})"
    rf"|\barray{_GAP}<{_GAP}(?P<element>index\b|![\w$.-]*)"
)
_ESCAPE = re.compile(rb"\\(?:([0-9A-Fa-f]{2})|.)")
_DEPTH_CHANGE = dict.fromkeys("([{<", 1) | dict.fromkeys(">}])", -1)


def screen(text: str) -> None:
    depth = 0
    for token in _TOKEN.finditer(text):
        depth = max(depth + _DEPTH_CHANGE.get(token[0], 0), 0)
        if depth > _DEEPEST:
            reason = f"brackets are nested more than {_DEEPEST} deep"
        elif token["result"]:
            # The parser would make room for that many results first.
            reason = f"no op has a result {token[0]:.80}"
        elif token["element"]:
            # The parser asserts that the type has a width. `index` has none, and an alias may stand for it.
            reason = f"an array's elements need a plain type such as i64, not {token['element']:.80}"
        elif token["sizes"] and _overflows(token["sizes"]):
            # The parser asserts that the count of a literal's elements fits in 64 bits.
            reason = f"a tensor of {token['sizes'].strip(' x'):.80} elements is too large"
        elif token["string"] and not token["path"] and not _is_utf8(token["string"]):
            reason = f"the escapes in {token[0]:.80} are not UTF-8"
        else:
            continue
        line = text.count("\n", 0, token.start()) + 1
        raise Error(f"line {line}: {reason}")


def _overflows(sizes: str) -> bool:
    count = 1
    for digits in re.findall(r"[1-9]\d{0,19}", re.sub(r"//.*", "", sizes)):
        if (count := count * int(digits)) >> 63:
            return True
    return False


def _is_utf8(string: str) -> bool:
    try:
        _ESCAPE.sub(lambda escape: bytes([int(escape[1] or b"0", 16)]), string.encode()).decode()
    except UnicodeError:
        return False
    return True
