"""Takes sizes apart into factors and terms, from which kernels build and bound their indices."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

from stridewise.support.sizes.algebra import (
    Int,
    Size,
    divisor,
    from_terms,
    known,
    long_division,
    maximum,
    quotient,
    rank,
    terms_of,
)


def gcd(*values: Int) -> int:
    return math.gcd(*map(divisor, values))


def split(a: Int, b: Int) -> tuple[Int, Int]:
    """(q, r) with a == q * b + r, where q takes what it can without a quotient of its own."""
    if isinstance(b, Size):
        return long_division(a, b)
    if not isinstance(a, Size):
        return divmod(a, b)
    whole = from_terms({atoms: f // b for atoms, f in terms_of(a).items() if f % b == 0 or not atoms})
    return whole, a - whole * b


def greatest_quotient(a: Int, b: Int) -> Int:
    """A size that a // max(b, 1) never exceeds. It is short where `a` is a multiple of `b`, rounded up."""
    if isinstance(b, Size):
        unrounded = a
        for atoms, factor in terms_of(a).items():
            is_rounded = len(atoms) == 1 and atoms[0].kind == "//" and factor > 0
            if is_rounded and (times := quotient(factor, atoms[0].operands[1])) is not None:
                unrounded += times * atoms[0].operands[0] - Size({atoms: factor})
        whole, rest = long_division(unrounded, b)
        if known(whole >= 0) and isinstance(rest, int):
            return whole + rest // maximum(b, 1)
    return a // maximum(b, 1)


def doubtful_divisors(x: Any) -> Iterator[Int]:
    """What a size, or a tuple of them, divides by that is not known to be positive."""
    if isinstance(x, tuple | list):
        for each in x:
            yield from doubtful_divisors(each)
    for atom in (atom for atoms in terms_of(x) for atom in atoms) if isinstance(x, Size) else ():
        yield from doubtful_divisors(atom.operands)
        match list(terms_of(atom.operands[1]).items()) if atom.kind == "//" else None:
            case [((clamp,), 1)] if clamp.kind == "max" and clamp.operands[1] == 1:
                yield clamp.operands[0]


def monomials(x: Int) -> list[tuple[Int, int]]:
    """The products that it is a sum of, each with its factor."""
    return [(from_terms({atoms: 1}), terms_of(x)[atoms]) for atoms in sorted(terms_of(x), key=rank)]


def factors(product: Int) -> list[tuple[str, tuple[Int, ...]]]:
    """Of one of `monomials`' products: each one's kind, and its operands."""
    ((atoms, _),) = terms_of(product).items()
    return [(atom.kind, atom.operands) for atom in atoms]


def envelope(values: Iterable[Int]) -> Int:
    """One size that none of these exceeds in magnitude."""
    largest: dict[Int, int] = {}
    for product, factor in (term for x in values for term in monomials(x)):
        largest[product] = max(largest.get(product, 0), abs(factor))
    return sum(abs(product) * factor for product, factor in largest.items())
