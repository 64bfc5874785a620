"""One fresh process of load_time.py. It prints the seconds of each step as JSON."""

import json
import sys
import time

seconds: dict[str, float] = {}


def timed(owner: object, method: str, step: str) -> None:
    original = getattr(owner, method)

    def wrapper(*arguments: object) -> object:
        started = time.time()
        result = original(*arguments)
        seconds[step] = time.time() - started
        return result

    setattr(owner, method, wrapper)


def main(program_path: str, inputs_path: str, results_path: str, spawned: str) -> None:
    last = float(spawned)

    def lap() -> float:
        nonlocal last
        earlier, last = last, time.time()
        return last - earlier

    seconds["Python's start"] = lap()
    import numpy as np

    import stridewise as sw
    from stridewise.runtime import devices

    feeds = dict(np.load(inputs_path))
    seconds["imports"] = lap()
    program = sw.load(program_path)
    seconds["checksum and header"] = lap()
    if program.target.startswith("sm_"):
        import cuda.bindings.driver  # noqa: F401
    else:
        from hip import hip  # noqa: F401
    seconds["imports"] += lap()

    device = devices.choose([program._plan], devices.requested_name(None), None)
    with device.current():
        device.create_stream()
    driver = lap()

    timed(device, "load", "module load")
    timed(device, "place_constants", "upload")
    results = program.run(feeds)
    seconds["first run"] = lap() - seconds["module load"] - seconds["upload"]
    seconds["total"] = sum(seconds.values())
    seconds["(driver's start-up)"] = driver
    later = []
    for _ in range(20):
        program.run(feeds)
        later.append(lap())
    seconds["(a later run)"] = min(later)
    np.savez(results_path, **results)
    print(json.dumps(seconds))


if __name__ == "__main__":
    main(*sys.argv[1:])
