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
    chooses,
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

# The outputs of one way to choose a token, or none.
Choice = tuple[str, ...]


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
        self._pruned: dict[Choice, Plan] = {}

    def choosing(self, choice: Choice) -> Plan:
        """Without the launches that only the other ways need."""
        if choice not in self._pruned:
            others = [name for name in (*LIKELIEST, *DRAWN) if name not in choice and chooses(self.plan)]
            self._pruned[choice] = without_outputs(self.plan, others)
        return self._pruned[choice]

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
        self._graphs: dict[tuple[Choice, int], Enqueue] = {}
        # The tokens whose keys and values the caches hold, once the stream is idle.
        self._cached: list[int] = []
        # The last prompt with its sampling, and the token that followed.
        self._last_asked: tuple[Sequence[int], Sampling | None] | None = None
        self._last_answer = NO_TOKEN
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
                self._cached, self._last_asked, self._is_spoilt = [], None, False
            yield from self._steps(ids, count, sampling)
        except Exception:
            self._is_spoilt = True
            raise

    def _steps(self, ids: Sequence[int], count: int, sampling: Sampling | None) -> Iterator[int]:
        if sampling:
            for half in self._halves:
                self._write(half, SAMPLING, [sampling.temperature, sampling.top_k, sampling.top_p])
                self._write(half, KEY, [sampling.key])
        choice = DRAWN if sampling else LIKELIEST
        if self._last_asked == (ids, sampling):
            # A step rounds otherwise than a prefill, and might choose another token.
            del self._cached[len(ids) :]
            self._write(self._halves[1], TOKENS, [self._last_answer])
            self._write(self._halves[1], POSITION, [len(ids)])
        else:
            self._last_asked = None
            self._read_prompt(ids, choice)
        # A GPU starts on the next token while the host takes this one.
        ahead, ends = int(isinstance(self._device, GpuDevice)), [self._mark()]
        token = NO_TOKEN
        for number in range(count):
            while len(ends) <= min(number + ahead, count - 1):
                self._enqueue(choice, len(ends) % 2)
                ends.append(self._mark())
            if number:
                self._cached.append(token)
            token, ends[number] = self._read(1 - number % 2, ends[number]), None
            if token == NO_TOKEN:
                raise Error(
                    f"after {len(self._cached):,} tokens, the model's logits hold NaN or infinity; if it "
                    'overflows in f16, export it in f32 and compile that, or use precision="bf16"'
                )
            if not number:
                self._last_asked, self._last_answer = (ids, sampling), token
            yield token

    def _read_prompt(self, ids: Sequence[int], choice: Choice) -> None:
        """Caches what is new in it, and leaves the next token in the second half."""
        pairs = enumerate(zip(ids[:-1], self._cached))
        del self._cached[next((n for n, (a, b) in pairs if a != b), len(ids) - 1) :]
        plan = self._prefill.plan if self._prefill else None
        resumes = plan is not None and PAST in (dim.name for dim in plan.dims)
        # One that starts only from nothing is still quicker than many steps.
        if plan and not resumes and len(ids) - 1 > 2 * len(self._cached):
            self._cached = []
        while (past := len(self._cached)) < len(ids):
            new = ids[past : past + 1]
            if plan and (resumes or not past):
                most = sizes.greatest(plan.inputs[TOKENS].shape[0])
                new = ids[past : len(ids) - (not chooses(plan))][:most] or new
            is_last = past + len(new) == len(ids)
            self._write(self._halves[0], POSITION, [past + len(new) - 1])
            if len(new) > 1:
                self._fill(new, {PAST: past} if resumes else {}, choice if is_last else ())
            else:
                self._write(self._halves[0], TOKENS, new)
                self._enqueue(choice if is_last else LIKELIEST, 0)
            self._cached += new

    def _fill(self, new: Sequence[int], given: Mapping[str, int], choice: Choice) -> None:
        assert self._prefill
        ids, program = np.array(new, np.int32), self._prefill
        shapes = [ids.shape if name == TOKENS else spec.shape for name, spec in program.plan.inputs.items()]
        plan = sizing.for_shapes(program.choosing(choice), shapes, given)
        self._device.upload(self._prompt.reserve(ids.nbytes).address, ids.view(np.uint8), self._stream)
        addresses = program.addresses(plan, self._memories(choice, 0) | {TOKENS: self._prompt.memory})
        self._device.invalidate(program.arena.memory)
        program.launcher.enqueue_each(addresses, self._stream, plan)

    def _enqueue(self, choice: Choice, half: int) -> None:
        """One step."""
        if (choice, half) not in self._graphs:
            plan = self._step.choosing(choice)
            addresses = self._step.addresses(plan, self._memories(choice, half))
            self._graphs[choice, half] = self._step.launcher.record(addresses, plan)
        self._device.invalidate(self._step.arena.memory)
        self._graphs[choice, half](self._stream)

    def _memories(self, choice: Choice, half: int) -> dict[str, Memory]:
        """Of a run that reads this half."""
        later = self._halves[1 - half]
        results = dict(zip((*LIKELIEST, *DRAWN), self._unread * 2))
        results |= zip(choice, (later[TOKENS], later[POSITION]))
        return self._caches | self._halves[half] | results

    def _mark(self) -> Event | None:
        """The point at which all that is enqueued ends."""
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
