"""Runs an application's `main`, and pickles its result with the nodes that ONNX Runtime ran on each provider.

python watched.py APPLICATION.py RESULT.pickle [ARGUMENT ...]
"""

import collections
import json
import pickle
import runpy
import sys
from pathlib import Path

import onnxruntime


def watch(folder):
    sessions, original = [], onnxruntime.InferenceSession.__init__

    def profiled(session, path_or_bytes, sess_options=None, *arguments, **keywords):
        options = sess_options or onnxruntime.SessionOptions()
        options.enable_profiling, options.profile_file_prefix = True, str(folder / str(len(sessions)))
        original(session, path_or_bytes, options, *arguments, **keywords)
        sessions.append(session)

    onnxruntime.InferenceSession.__init__ = profiled
    return sessions


def operators_by_provider(sessions):
    found = collections.defaultdict(set)
    for session in sessions:
        for event in json.loads(Path(session.end_profiling()).read_text()):
            if provider := event.get("args", {}).get("provider"):
                found[provider].add(event["args"]["op_name"])
    return dict(found)


if __name__ == "__main__":
    _, application, output, *arguments = sys.argv
    sessions = watch(Path(output).parent)
    results = runpy.run_path(application)["main"](*arguments)
    Path(output).write_bytes(pickle.dumps((results, operators_by_provider(sessions))))
