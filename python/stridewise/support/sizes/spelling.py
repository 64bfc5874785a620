"""Writes a size as an expression, which `size_text` reads back."""

import keyword
import math
from collections.abc import Sequence
from typing import Any


def spell_sum(terms: Sequence[tuple[Sequence[Any], int]]) -> str:
    """Each term is some atoms and their factor."""
    (is_negative, first), *others = [(factor < 0, _product(atoms, abs(factor))) for atoms, factor in terms]
    if is_negative:
        # A leading minus would otherwise bind to a quotient's numerator.
        first = f"-({first})" if "//" in first else f"-{first}"
    return first + "".join(f" {'-' if subtracts else '+'} {text}" for subtracts, text in others)


def _product(monomial: Sequence[Any], factor: int) -> str:
    words = []
    for atom in monomial:
        if atom.kind == "dim":
            name, step = atom.dim.name, atom.dim.multiple_of
            is_plain = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
            common = math.gcd(factor, step)
            factor //= common
            words.append(
                ((name if is_plain else repr(name)) + f"//{step // common}" * (step > common), step > common)
            )
        elif atom.kind == "//":
            a, b = (
                text if text.isalnum() or text.isidentifier() else f"({text})"
                for text in map(str, atom.operands)
            )
            words.append((f"{a}//{b}", True))
        else:
            words.append((f"{atom.kind}({', '.join(map(str, atom.operands))})", False))
    words = [(str(factor), False)] * (factor != 1 or not words) + words
    return "*".join(f"({word})" if is_quotient and len(words) > 1 else word for word, is_quotient in words)
