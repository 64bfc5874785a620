"""A decoder on one device, with its caches. The device must be current for every call."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from stridewise.errors import Error
from stridewise.generation.decoder import (
    DRAWN,
    KEY,
    LIKELIEST,
    NO_TOKEN,
    PAST,
    POSITION,
    SAMPLING,
    STEP_INPUTS,
    TOKENS,
    Decoder,
    caches_of,
)
from stridewise.runtime import sizing
from stridewise.runtime.device import Device, Enqueue, GrowingMemory, Memory
from stridewise.runtime.executable import Executable
from stridewise.runtime.gpu import Event, GpuDevice
from stridewise.runtime.launcher import Launcher
from stridewise.runtime.plan import Plan, span_bytes
from stridewise.runtime.pruning import without_outputs
from stridewise.runtime.status import Status, raise_failures
from stridewise.support import sizes


class Sampling(NamedTuple):
    temperature: float
    top_k: int
    top_p: float
    key: int


class _Loaded:
    def __init__(self, program: Executable, device: Device) -> None:
        loaded = program.load(device)
        self.plan, self.launcher, self.arena = loaded.plan, Launcher(loaded), GrowingMemory(device)
        self.statuses = [Status(device, self.plan.checks)] if self.plan.checks else []

    def addresses(self, plan: Plan, memories: Mapping[str, Memory]) -> list[int]:
        """`memories` has the inputs, and the outputs that are not caches."""
        results = {
            plan.outputs[name].buffer.position: memories[name] for name in plan.outputs if name in memories
        }
        given = [
            *(memories[name] for name in plan.inputs),
            *(results[n] for n in range(len(plan.result_bytes))),
        ]
        own = [*(status.memory for status in self.statuses), self.arena.reserve(plan.arena_bytes)]
        return [memory.address for memory in given + own]


class Decoding:
    """Steps take turns: each reads its token and position from one half, and writes the next to the other."""

    def __init__(self, decoder: Decoder, device: Device) -> None:
        self._device, self._stream, self._reading = device, device.create_stream(), device.create_stream()
        self._step = _Loaded(decoder.step, device)
        self._prefill = _Loaded(decoder.prefill, device) if decoder.prefill else None
        self._statuses = [*self._step.statuses, *(self._prefill.statuses if self._prefill else ())]
        self._caches = {name: self._zeros(span_bytes(x)) for name, x in caches_of(self._step.plan).items()}
        self._halves = [
            {name: self._zeros(span_bytes(x)) for name, x in STEP_INPUTS.items()} for _ in range(2)
        ]
        self._unread = [self._zeros(span_bytes(STEP_INPUTS[name])) for name in (TOKENS, POSITION)]
        self._prompt = GrowingMemory(device)
        self._graphs: dict[tuple[Sequence[str], int], Enqueue] = {}
        # The tokens whose keys and values the caches hold, once the stream is idle.
        self._cached: list[int] = []
        # A failure may leave NaN in any row, and a step that ran ahead of it writes over the last one.
        self._is_spoilt = False

    def tokens(self, ids: Sequence[int], count: int, sampling: Sampling | None) -> Iterator[int]:
        """So many that follow `ids`. Only the newest of these iterators may go on."""
        self._device.synchronize(self._stream)
        self._is_spoilt |= any([status.take() for status in self._statuses])  # noqa: C419  (clears each)
        try:
            if self._is_spoilt:
                for memory in self._caches.values():
                    self._clear(memory)
                self._cached, self._is_spoilt = [], False
            self._cache(ids[:-1])
            yield from self._steps(ids[-1], count, sampling)
        except Exception:
            self._is_spoilt = True
            raise

    def _cache(self, ids: Sequence[int]) -> None:
        pairs = enumerate(zip(ids, self._cached))
        del self._cached[next((n for n, (a, b) in pairs if a != b), len(ids)) :]
        plan = self._prefill.plan if self._prefill else None
        resumes = plan is not None and PAST in (dim.name for dim in plan.dims)
        # One that starts only from nothing is still quicker than many steps.
        if plan and not resumes and len(ids) > 2 * len(self._cached):
            self._cached = []
        while (past := len(self._cached)) < len(ids):
            if plan and (resumes or not past):
                new = ids[past : past + sizes.greatest(plan.inputs[TOKENS].shape[0])]
                self._fill(new, {PAST: past} if resumes else {})
            else:
                new = ids[past : past + 1]
                self._start_at(new[0])
                self._enqueue(LIKELIEST, 0)
            self._cached += new

    def _fill(self, new: Sequence[int], given: Mapping[str, int]) -> None:
        assert self._prefill
        ids, program = np.array(new, np.int32), self._prefill
        shapes = [ids.shape if name == TOKENS else spec.shape for name, spec in program.plan.inputs.items()]
        plan = sizing.for_shapes(program.plan, shapes, given)
        self._device.upload(self._prompt.reserve(ids.nbytes).address, ids.view(np.uint8), self._stream)
        addresses = program.addresses(plan, self._caches | {TOKENS: self._prompt.memory})
        self._device.invalidate(program.arena.memory)
        program.launcher.enqueue_each(addresses, self._stream, plan)

    def _steps(self, token: int, count: int, sampling: Sampling | None) -> Iterator[int]:
        self._start_at(token)
        if sampling:
            for half in self._halves:
                self._write(half, SAMPLING, [sampling.temperature, sampling.top_k, sampling.top_p])
                self._write(half, KEY, [sampling.key])
        choice, ends = DRAWN if sampling else LIKELIEST, list[Event | None]()
        # A GPU starts on the next token while the host takes this one.
        ahead = int(isinstance(self._device, GpuDevice))
        for number in range(count):
            while len(ends) <= min(number + ahead, count - 1):
                ends.append(self._enqueue(choice, len(ends) % 2))
            self._cached.append(token)
            token, ends[number] = self._read(1 - number % 2, ends[number]), None
            if token == NO_TOKEN:
                raise Error(
                    f"after {len(self._cached):,} tokens, the model's logits hold NaN or infinity; if it "
                    'overflows in f16, export it in f32 and compile that, or use precision="bf16"'
                )
            yield token

    def _start_at(self, token: int) -> None:
        self._write(self._halves[0], TOKENS, [token])
        self._write(self._halves[0], POSITION, [len(self._cached)])

    def _enqueue(self, choice: Sequence[str], half: int) -> Event | None:
        """One step, and the point at which it ends."""
        if (choice, half) not in self._graphs:
            other, later = LIKELIEST if choice == DRAWN else DRAWN, self._halves[1 - half]
            results = dict(zip((*choice, *other), (later[TOKENS], later[POSITION], *self._unread)))
            plan = without_outputs(self._step.plan, other)
            addresses = self._step.addresses(plan, self._caches | self._halves[half] | results)
            self._graphs[choice, half] = self._step.launcher.record(addresses, plan)
        self._device.invalidate(self._step.arena.memory)
        self._graphs[choice, half](self._stream)
        return Event(self._device, self._stream) if isinstance(self._device, GpuDevice) else None

    def _read(self, half: int, written: Event | None) -> int:
        """On a stream of its own, which does not wait for the step after."""
        token = np.zeros(1, np.int32)
        if written:
            written.hold_back(self._reading)
        self._device.download(token.view(np.uint8), self._halves[half][TOKENS].address, self._reading)
        raise_failures(self._statuses)
        return token.item()

    def _write(self, half: Mapping[str, Memory], name: str, values: Sequence[float]) -> None:
        image = np.array(values, STEP_INPUTS[name].dtype).view(np.uint8)
        self._device.upload(half[name].address, image, self._stream)

    def _zeros(self, nbytes: int) -> Memory:
        self._clear(memory := self._device.allocate(nbytes))
        return memory

    def _clear(self, memory: Memory) -> None:
        """A model that masks the unused part of its cache needs that to be finite."""
        self._device.upload(memory.address, np.zeros(memory.nbytes, np.uint8), self._stream)
