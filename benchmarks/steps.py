"""Runs a step of a benchmark so that its failure loses nothing else."""

import contextlib
import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import Connection, wait
from typing import Any

# What was measured, or under "failure" why it was not.
Record = dict[str, Any]


class OutOfTime(BaseException):
    """Not an Exception, which the code that it interrupts might swallow."""


def attempt(step: Callable[..., Record], *arguments: Any) -> Record:
    try:
        return step(*arguments)
    except (Exception, OutOfTime) as error:
        traceback.print_exc()
        return {"failure": f"{type(error).__name__}: {error}".partition("\n")[0]}


def in_process(step: Callable[..., Record], *arguments: Any) -> Record:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return attempt(lambda: pool.submit(step, *arguments).result())


@contextlib.contextmanager
def interrupted_at(deadline: float) -> Iterator[None]:
    """The deadline is a value of `time.monotonic`."""

    def interrupt(*_: object) -> None:
        raise OutOfTime("the deadline passed")

    signal.signal(signal.SIGALRM, interrupt)
    signal.alarm(max(round(deadline - time.monotonic()), 1))
    try:
        yield
    finally:
        signal.alarm(0)


def in_workers(
    step: Callable[[Any], Record], items: Sequence[Any], workers: int, patience: float, deadline: float
) -> Iterator[tuple[Any, Record]]:
    """Gives each item with its record, as they end, and leaves out those that the deadline overtakes.

    A worker is replaced if it dies, takes more than `patience` seconds, or sets "spoilt" in a record.
    Workers are forked, so the caller must not have used the GPU.
    """
    waiting, busy = list(reversed(range(len(items)))), dict[Connection, _Worker]()
    idle = list[_Worker]()
    try:
        while (waiting or busy) and time.monotonic() < deadline:
            while waiting and len(busy) < workers:
                worker = idle.pop() if idle else _Worker(step, items)
                worker.give(waiting.pop())
                busy[worker.pipe] = worker
            oldest = min(busy.values(), key=lambda worker: worker.since)
            ready = wait(list(busy), min(oldest.since + patience, deadline) - time.monotonic())
            if ready or oldest.since + patience < deadline:
                worker = busy.pop(ready[0] if ready else oldest.pipe)
                record = worker.take()
                if record.pop("spoilt", False):
                    worker.stop()
                else:
                    idle.append(worker)
                yield items[worker.number], record
    finally:
        for worker in (*busy.values(), *idle):
            worker.stop()


class _Worker:
    def __init__(self, step: Callable[[Any], Record], items: Sequence[Any]) -> None:
        def serve() -> None:
            self.pipe.close()
            # In a group of their own, this process and its compilers can be ended together.
            os.setpgid(0, 0)
            os.dup2(2, 1)
            with contextlib.suppress(EOFError, BrokenPipeError):
                while True:
                    far_end.send(attempt(step, items[far_end.recv()]))

        self.pipe, far_end = multiprocessing.Pipe()
        self._process = multiprocessing.get_context("fork").Process(target=serve)
        self._process.start()
        far_end.close()

    def give(self, number: int) -> None:
        self.number, self.since = number, time.monotonic()
        # A worker that has died shows it by the end of its replies.
        with contextlib.suppress(OSError):
            self.pipe.send(number)

    def take(self) -> Record:
        if not self.pipe.poll():
            return {"failure": f"no result after {time.monotonic() - self.since:.0f} s", "spoilt": True}
        try:
            return self.pipe.recv()
        except (EOFError, OSError):
            self._process.join(1)
            return {"failure": f"its process ended with status {self._process.exitcode}", "spoilt": True}

    def stop(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.join()
        self.pipe.close()
