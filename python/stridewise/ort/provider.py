"""The provider of one ONNX Runtime session: its options, what it claims, and what it says of the rest."""

import os
from collections.abc import Mapping
from pathlib import Path

from stridewise.errors import Error
from stridewise.frontends.onnx import model_file
from stridewise.ort import c_api, claims, initializers
from stridewise.ort.added_names import AddedNames
from stridewise.ort.c_api import Api, Handle
from stridewise.ort.graphs import WeightReader
from stridewise.ort.piece import Piece
from stridewise.sessions.compiling.weights import Weights
from stridewise.sessions.ort import providers
from stridewise.sessions.ort.providers import ANY_DEVICE_ID, NAME
from stridewise.targets import chips

_PREFIX = f"ep.{NAME.lower()}."


class Provider:
    def __init__(
        self, api: Api, config: Mapping[str, str], added_names: AddedNames, device_id: str, log: Handle
    ) -> None:
        """`config` has the entries of the session's options."""
        self._api, self._config, self._device_id, self._log = api, config, device_id, log
        self.added_names = added_names
        # Pieces share them, as the two branches of a merged decoder do.
        self._weights = Weights()
        self._reader: WeightReader | None = None
        # ONNX Runtime asks about all the graphs, the model's own last, and anew if it inlines functions.
        self._left: list[claims.Left] = []
        self._is_answered = False
        # It never asks about a model that it has folded to constants.
        self.has_nodes = False
        self._failure: Exception | None = None

    def claim(self, graph: Handle) -> list[list[Handle]]:
        """The nodes of each piece."""
        if self._is_answered:
            self._left = []
        try:
            self._is_answered = not self._api.Graph_GetParentNode(graph)
            pieces, left = claims.claim(self._api, graph)
        except Exception as error:
            # ONNX Runtime would go on with the CPU. It gives up only if a piece fails, so claim one.
            self._failure = error
            free = [x for x in self._api.listed("Graph_GetNodes", graph) if not self._api.Node_GetEpName(x)]
            return [free[:1]] if free else []
        self._left += left
        return pieces

    def piece(self, graph: Handle, node: Handle) -> Piece:
        """`node` stands for `graph` in the model."""
        if self._failure:
            raise self._failure
        if self._reader is None:
            added = initializers.added(self._config)
            path = None if added else _path_with_weights(self._api.Graph_GetModelPath(graph))
            self._reader = WeightReader(self._api, path, added, self.added_names)
        return Piece(self._reader, graph, node, self._settings(), self._weights)

    def report(self) -> None:
        """Says once what is left to other providers. Raises if that is not by our choice."""
        if self._failure:
            raise self._failure
        if self.has_nodes and not self._is_answered:
            raise Error("ONNX Runtime could not show it the model, and its log says why")
        left, self._left = self._left, []
        if left:
            message, level = _summary(left).encode(), c_api.ORT_LOGGING_LEVEL_WARNING
            self._api.Logger_LogMessage(self._log, level, message, b"stridewise", 0, b"")

    def _settings(self) -> providers.Settings:
        # The first device is also what a session gets that names none.
        options = {} if self._device_id == "0" else {"device_id": self._device_id}
        options |= {
            key.removeprefix(_PREFIX): x for key, x in self._config.items() if key.startswith(_PREFIX)
        }
        if ANY_DEVICE_ID in options:
            options["device_id"] = options.pop(ANY_DEVICE_ID)
        keywords = providers.from_keywords(None, None, None, False)
        return providers.settings(keywords, [(NAME, options)], None, chips.default_name)


def _summary(left: list[claims.Left]) -> str:
    labels: dict[tuple[str, str], list[str]] = {}
    for node in left:
        labels.setdefault((node.operator, node.reason), []).append(node.label)
    listed = "; ".join(
        f'{operator} (node "{first}"{f" and {len(others)} more" if others else ""}): {reason}'
        for (operator, reason), (first, *others) in labels.items()
    )
    return f"Stridewise leaves {len(left)} node{'s' * (len(left) > 1)} to the CPU provider. {listed}"


def _path_with_weights(name: bytes | None) -> Path | None:
    """None unless the whole model is on disk: weights given in memory may be meant to stay there."""
    try:
        model, path = model_file.load(os.fsdecode(name or b""))
    except Error:
        return None
    assert path
    entries = (entry for tensor in model_file.stored_tensors(model) for entry in tensor.external_data)
    locations = {entry.value for entry in entries if entry.key == "location"}
    return path if all((path.parent / each).exists() for each in locations - {model_file.OWN_FILE}) else None
