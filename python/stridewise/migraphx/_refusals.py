"""Errors, in a form that scripts written for either library catch."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from stridewise.errors import Error


class Refusal(Error, RuntimeError):
    """MIGraphX raises `RuntimeError`."""


@contextlib.contextmanager
def refusing(prefix: str = "") -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise Refusal(f"{prefix}{error}") from None


def unsupported(what: str, remedy: str) -> Refusal:
    return Refusal(f"stridewise.migraphx does not support {what}; {remedy}")


def left_out(name: str, remedy: str) -> Callable[..., NoReturn]:
    def refuse(*arguments: Any, **keywords: Any) -> NoReturn:
        raise unsupported(name, remedy)

    return refuse
