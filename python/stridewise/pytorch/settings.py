"""What `torch.compile(..., options=...)` may say, and the warnings that one compilation has given."""

import warnings
from collections.abc import Mapping
from typing import Any

from stridewise import api
from stridewise.dialects.ops import PRECISIONS
from stridewise.errors import Error
from stridewise.patterns.definition import as_patterns
from stridewise.targets import chips

_OPTIONS = ("target", "precision", "keep_f32", "patterns", "tune", "freeze")
# Inductor's modes. They differ in speed alone.
_MODES = ("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


class Settings:
    def __init__(self, options: Mapping[str, Any], mode: str | None) -> None:
        """Refuses bad options now: later, an error from the compiler only means falling back."""
        for name in options:
            if name not in _OPTIONS:
                raise Error(f'the backend has no option "{name}"; its options are {", ".join(_OPTIONS)}')
        if mode is not None and mode not in _MODES:
            raise Error(f'mode "{mode}" is not known; use one of {", ".join(_MODES)}')
        for name in ("tune", "freeze"):
            if options.get(name) not in (None, False, True):
                raise Error(f'the option "{name}" must be True or False, not {options[name]!r}')
        api.require_types(target=options.get("target"), keep_f32=options.get("keep_f32"))
        if options.get("precision") not in (None, *PRECISIONS):
            raise Error(
                f'precision "{options["precision"]}" is not known; use one of {", ".join(PRECISIONS)}'
            )
        self.keywords = dict(options)
        self.keywords["patterns"] = as_patterns(options.get("patterns", ()))
        self.keywords.setdefault("tune", bool(mode and mode.startswith("max-autotune")))
        self.freeze = bool(self.keywords.pop("freeze", False))
        self.target: str | None = self.keywords.pop("target", None)
        if self.target is not None:
            chips.find_target(self.target)
        self._warned_of: set[str] = set()

    @property
    def has_warned(self) -> bool:
        return bool(self._warned_of)

    def warn_of_too_many(self, count: int) -> None:
        self.warn_once(
            f"a graph has been compiled for {count} sets of sizes,",
            'and runs in PyTorch for any other; the "stridewise" logger says why at level INFO',
        )

    def warn_once(self, subject: str, message: str) -> None:
        if subject not in self._warned_of:
            self._warned_of.add(subject)
            warnings.warn(f"stridewise: {subject} {message}", RuntimeWarning, stacklevel=1)
