"""A session's own copy of its model, with the weights in files that it holds open."""

import contextlib
import copy
import os
import tempfile
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO

import onnx
from onnx import TensorProto, numpy_helper

from stridewise.dialects.weight_files import digest_of
from stridewise.errors import Error
from stridewise.frontends.onnx import model_file, snapshot, tensors
from stridewise.support import forking


class HeldModel:
    """Programs are compiled long after the model was given, and from the same weights every time."""

    def __init__(
        self, source: model_file.ModelSource, amend: Callable[[onnx.ModelProto], bool] | None
    ) -> None:
        """`amend` may replace weights, whose files then need not exist, and says whether it has."""
        self.proto, self._path = snapshot.load(source)
        # By the location that a tensor gives, a path that opens the file even once it is deleted.
        self.files: dict[str, Path] = {}
        self._held = contextlib.ExitStack()
        weakref.finalize(self, self._held.close)
        if self.proto is source:
            self.proto = copy.deepcopy(self.proto)
        self.sources = model_file.files_of(self.proto, self._path)
        is_amended = amend is not None and amend(self.proto)
        # Weights that were given in memory may be meant to stay there.
        self.is_on_disk = self._path is not None and not is_amended
        embedded = []
        for tensor in model_file.stored_tensors(self.proto):
            if tensor.data_location == TensorProto.EXTERNAL:
                self._open_data(tensor)
            elif tensor.data_type != TensorProto.STRING:
                embedded.append(tensor)
        try:
            self._spill(embedded)
        except OSError as error:
            raise Error(f"cannot keep the weights in {tempfile.gettempdir()}: {error.strerror}") from None

    def _open_data(self, tensor: TensorProto) -> None:
        location = tensors.external_entries(tensor).get("location", "")
        if location in self.files:
            return
        try:
            self._hold(location, tensors.data_file(location, self._path).open("rb"))
        except (Error, OSError, ValueError) as error:
            raise Error(f'tensor "{tensor.name}": {error}') from None

    @forking.postponed()
    def _spill(self, embedded: Iterable[TensorProto]) -> None:
        """Moves large tensors to a nameless file. In the IR, each compilation would copy and hash them."""
        file, location = None, "/"  # No model can name this location.
        for tensor in embedded:
            data = _raw_data(tensor)
            if len(data) <= model_file.INLINE_BYTES:
                continue
            file = file or tempfile.TemporaryFile()  # noqa: SIM115  (closed with the model)
            moved = TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type)
            moved.data_location = TensorProto.EXTERNAL
            offset = file.seek(-file.tell() % 64, os.SEEK_CUR)
            entries = {"location": location, "offset": offset, "length": len(data)}
            for key, value in (entries | {tensors.DIGEST: digest_of(data)}).items():
                moved.external_data.add(key=key, value=str(value))
            file.write(data)
            tensor.CopyFrom(moved)
        if file:
            file.flush()
            self._hold(location, file)
            # A message frees the memory of its cleared fields only when it goes itself.
            self.proto = copy.deepcopy(self.proto)

    def _hold(self, location: str, file: IO[bytes]) -> None:
        self._held.enter_context(file)
        self.files[location] = Path(f"/proc/self/fd/{file.fileno()}")


def _raw_data(tensor: TensorProto) -> bytes:
    """Nothing for a malformed tensor, which the importer refuses if it is used."""
    if tensor.HasField("raw_data"):
        return tensor.raw_data
    try:
        return numpy_helper.from_array(numpy_helper.to_array(tensor)).raw_data
    except (LookupError, TypeError, ValueError):
        return b""
