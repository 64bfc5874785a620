"""`sw.Generator`."""

import math
import numbers
import os
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from stridewise.errors import Error, needing_compiler, needing_memory
from stridewise.generation import decoder as decoders
from stridewise.generation.decoder import Decoder
from stridewise.generation.decoding import Decoding, Sampling
from stridewise.runtime import devices
from stridewise.sessions import saved
from stridewise.support import files, forking

# Kernels divide by it in f32.
_TEMPERATURES = 1e-30, 1e30


class Generator:
    """A decoder whose cache stays on the device. The model is a folder, an ONNX file or a saved .swx."""

    def __init__(
        self, model: Any, *, max_length: int | None = None, device: str | None = None, **compile_keywords: Any
    ) -> None:
        if max_length is not None:
            max_length = _integer(max_length, "max_length", 2)
        self._compilations = 0
        self._files: list[Path] = []
        if isinstance(model, str | os.PathLike) and saved.is_saved(model):
            self._decoder = _opened(model, max_length, compile_keywords)
        else:
            with needing_compiler(), needing_memory():
                from stridewise.generation.compiling.compiler import compile_decoder

                compiled = compile_decoder(model, max_length, device, compile_keywords)
            self._decoder, self._compilations, self._files = compiled
        self._max_length, self._device_name = max_length or self._decoder.max_length, device
        self._lock = forking.lock()
        self._decoding: Decoding | None = None
        # The tokens that the device is set to go on with.
        self._current: Iterator[int] | None = None

    @property
    def compilations(self) -> int:
        """How many programs it has compiled, apart from those that it read from the disk cache or a file."""
        return self._compilations

    @property
    def max_length(self) -> int:
        """The most tokens that a text may have, with its prompt."""
        return self._max_length

    @property
    def stop(self) -> tuple[int, ...]:
        """The tokens that end a text, by the model's own settings."""
        return tuple(self._decoder.stop)

    def generate(
        self,
        ids: Iterable[int],
        *,
        max_new_tokens: int,
        temperature: float = 0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: Iterable[int] | None = None,
    ) -> Iterator[int]:
        """The tokens that follow `ids`, as they are made, up to and with the first that is in `stop`.

        `ids` is the whole text so far. The part of it that is already cached is not computed again.
        """
        text, vocabulary = _tokens(ids, "ids"), self._decoder.vocabulary
        if not text:
            raise Error("`ids` is empty; a text starts with one token at least, such as the model's first")
        if strays := [token for token in (min(text), max(text)) if not 0 <= token < vocabulary]:
            raise Error(f"`ids` holds {strays[0]}, but the model's tokens are from 0 to {vocabulary - 1}")
        count = _integer(max_new_tokens, "max_new_tokens", 0)
        if len(text) + bool(count) > self._max_length:
            raise self._too_long(f"`ids` has {len(text):,} tokens")
        sampling = _sampling(temperature, top_k, top_p, seed, vocabulary)
        return self._generate(
            text, count, sampling, set(self.stop if stop is None else _tokens(stop, "stop"))
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file with one copy of the weights, which opens as a generator with no compiler."""
        files.require_apart(path, self._files)
        decoders.write(self._decoder, path)

    def __repr__(self) -> str:
        targets = ", ".join(plan.target for plan in self._decoder.step.plans)
        return f"<Generator for {targets}: up to {self._max_length:,} tokens>"

    def _generate(
        self, text: list[int], count: int, sampling: Sampling | None, stop: Collection[int]
    ) -> Iterator[int]:
        end, tokens = len(text) + count, None
        while len(text) < end:
            if len(text) == self._max_length:
                raise self._too_long(f"the text has reached {len(text):,} tokens")
            device = self._decoder.step.device(devices.requested_name(self._device_name), None)
            with self._lock, device.current():
                self._decoding = self._decoding or Decoding(self._decoder, device)
                # Another text may have taken the caches since the last token.
                if tokens is None or tokens is not self._current:
                    left = min(end, self._max_length) - len(text)
                    tokens = self._current = self._decoding.tokens(list(text), left, sampling)
                token = next(tokens)
            text.append(token)
            yield token
            if token in stop:
                return

    def _too_long(self, reason: str) -> Error:
        return Error(
            f"{reason}, and `max_length` is {self._max_length:,}, which leaves no room for another; "
            "shorten the text, or make the generator with a greater `max_length`"
        )


def _opened(path: Any, max_length: int | None, keywords: dict[str, Any]) -> Decoder:
    target = keywords.pop("target", None)
    if given := [name for name, value in keywords.items() if value not in (None, False, (), [], {})]:
        raise Error(f"a .swx file is already compiled, so it cannot take `{given[0]}`")
    decoder = decoders.read(
        path, [x.strip() for x in target.split(",")] if isinstance(target, str) else target
    )
    if max_length and max_length > decoder.max_length:
        raise Error(
            f'"{path}" was compiled with a `max_length` of {decoder.max_length:,}, so it takes no more'
        )
    return decoder


def _integer(value: Any, name: str, least: int) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < least:
        raise Error(f"`{name}` must be an integer of {least} or more, not {value!r:.80}")
    return int(value)


def _tokens(given: Any, name: str) -> list[int]:
    """An array may be a batch of one, as tokenizers give it."""
    try:
        array = np.asarray(list(given) if isinstance(given, Iterator | set | frozenset) else given)
    except (RuntimeError, TypeError, ValueError):
        array = np.asarray(None)
    if array.shape[:-1] not in ((), (1,)) or (array.size and array.dtype.kind not in "iu"):
        raise Error(f"`{name}` must be one list of token ids, which are integers, not {given!r:.80}")
    return array.ravel().tolist()


def _sampling(temperature: Any, top_k: Any, top_p: Any, seed: Any, vocabulary: int) -> Sampling | None:
    """None for the likeliest token."""
    if not isinstance(temperature, numbers.Real) or not 0 <= float(temperature) < math.inf:
        raise Error(f"`temperature` must be a finite number of 0 or more, not {temperature!r:.80}")
    if top_p is not None and not (isinstance(top_p, numbers.Real) and 0 < float(top_p) <= 1):
        raise Error(f"`top_p` must be more than 0 and at most 1, not {top_p!r:.80}")
    most = vocabulary if top_k is None else min(_integer(top_k, "top_k", 1), vocabulary)
    entropy = np.random.SeedSequence(None if seed is None else _integer(seed, "seed", 0))
    if not temperature:
        return None
    key = entropy.generate_state(1, np.uint64).item()
    return Sampling(float(np.clip(float(temperature), *_TEMPERATURES)), most, float(top_p or 1), key)
