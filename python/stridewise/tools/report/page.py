"""Puts a report's data, style and scripts into one HTML file.

Nothing from the model becomes markup here. It travels as JSON, which the scripts turn into text nodes.
"""

import base64
import hashlib
import json
import string
from importlib import resources
from typing import Any

_ASSETS = resources.files("stridewise.tools.report") / "assets"
# One scope, in which each may use those before it.
_SCRIPTS = ("data", "elements", "search", "list", "graph", "copies", "memory", "kernels", "overview", "main")


def render(data: dict[str, Any]) -> str:
    style, script = _read("page.css"), "\n".join(_read(f"{name}.js") for name in _SCRIPTS)
    return string.Template(_read("page.html")).substitute(
        policy=f"default-src 'none'; img-src data:; style-src {_hash(style)}; script-src {_hash(script)}",
        style=style,
        script=script,
        # Only a "<" can end the element that holds the JSON.
        data=json.dumps(data, separators=(",", ":")).replace("<", r"\u003c"),
    )


def _read(name: str) -> str:
    return (_ASSETS / name).read_text(encoding="utf-8")


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
