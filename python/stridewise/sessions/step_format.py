"""A session's steps as JSON, beside a list of programs. Reading raises KeyError, TypeError or ValueError."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from stridewise.runtime.bundle import Bundle, Member
from stridewise.runtime.cubin import with_cubin
from stridewise.runtime.executable import Executable
from stridewise.runtime.file_header import Json, count, typed
from stridewise.runtime.plan import Plan
from stridewise.sessions import values, version_format
from stridewise.sessions.directed import DirectedStep
from stridewise.sessions.functions import Functions
from stridewise.sessions.stage import Stage, Step
from stridewise.sessions.steps import Body, Node, Steps
from stridewise.sessions.version_format import items
from stridewise.sessions.versions import Version


class Writer:
    def __init__(self) -> None:
        self.members: list[Member] = []

    def steps(self, steps: Steps) -> Json:
        return {"steps": self._listed(steps.steps), "outputs": list(steps.outputs)}

    def stage(self, stage: Stage) -> Json:
        return {
            "inputs": list(stage.inputs),
            "versions": list(map(self._version, stage.versions)),
            "parts": None if stage.parts is None else self._listed(stage.parts),
        }

    def _listed(self, steps: Sequence[Step]) -> list[Json]:
        """A stage that has only parts gives way to them, so that many cuts do not nest deeply."""
        entries, pending = [], list(reversed(steps))
        while pending:
            match pending.pop():
                case Stage(parts=parts, versions=versions) if parts is not None and not versions:
                    pending += reversed(parts)
                case Stage() as stage:
                    entries.append(self.stage(stage))
                case DirectedStep(node=node):
                    entries.append(self._node(node))
        return entries

    def _version(self, version: Version) -> Json:
        first, program = len(self.members), version.program
        self.members += [Member(plan, program.shared) for plan in program.plans]
        return {**version_format.encode(version), "programs": list(range(first, len(self.members)))}

    def _node(self, node: Node) -> Json:
        bodies = {
            attribute: {
                "name": body.name,
                "inputs": list(body.inputs),
                "has_axes": list(body.has_axes),
                "graph": body.steps and self.steps(body.steps),
            }
            for attribute, body in node.bodies.items()
        }
        return {
            "label": node.label,
            "op_type": node.op_type,
            "inputs": list(node.input),
            "outputs": list(node.output),
            "attributes": dict(node.attributes),
            "bodies": bodies,
            "idle": node.idle and self.stage(node.idle),
        }


class Reader:
    def __init__(self, members: Sequence[Member], functions: Functions) -> None:
        self._members, self._functions, self._engine = members, functions, functions.engine

    def steps(self, entry: Json) -> Steps:
        return Steps(list(map(self._step, entry["steps"])), names(entry["outputs"]))

    def stage(self, entry: Json) -> Stage:
        stage = Stage(self._engine, names(entry["inputs"]), None)
        stage.versions = list(map(self._version, entry["versions"]))
        stage.parts = None if entry["parts"] is None else list(map(self._step, entry["parts"]))
        return stage

    def _step(self, entry: Json) -> Step:
        return DirectedStep(self._node(entry), self._functions) if "op_type" in entry else self.stage(entry)

    def _version(self, entry: Json) -> Version:
        by_chip = {
            member.plan.target: member for member in (self._members[count(n)] for n in entry["programs"])
        }
        members = [by_chip[chip] for chip in self._engine.chips]
        if any(member.shared != members[0].shared for member in members):
            raise ValueError("a stage has other weights for each chip")
        return version_format.decode(
            entry, Executable([member.plan for member in members], members[0].shared)
        )

    def _node(self, entry: Json) -> Node:
        attributes = {
            name: [typed(each, int) for each in value] if isinstance(value, list) else typed(value, int)
            for name, value in items(entry["attributes"])
        }
        return Node(
            typed(entry["label"], str),
            typed(entry["op_type"], str),
            names(entry["inputs"]),
            names(entry["outputs"]),
            (),
            attributes,
            {name: self._body(each) for name, each in items(entry["bodies"])},
            None if entry["idle"] is None else self.stage(entry["idle"]),
        )

    def _body(self, entry: Json) -> Body:
        steps = None if entry["graph"] is None else self.steps(entry["graph"])
        has_axes = [typed(each, bool) for each in entry["has_axes"]]
        return Body(typed(entry["name"], str), names(entry["inputs"]), has_axes, steps)


def of_plan(plan: Plan, chips: int) -> Json:
    """The steps of a file that holds one program."""
    inputs, outputs = (dict.fromkeys(each, values.TENSOR) for each in (plan.inputs, plan.outputs))
    version = version_format.encode(Version(inputs, plan.dims, {}, outputs, {}, {}, Executable(plan)))
    stage = {"inputs": list(inputs), "versions": [version | {"programs": list(range(chips))}], "parts": None}
    return {"steps": [stage], "outputs": list(outputs)}


def with_cubins(bundle: Bundle) -> Bundle:
    members = [member._replace(plan=with_cubin(member.plan)) for member in bundle.members]
    return dataclasses.replace(bundle, members=members)


def names(entry: Any) -> list[str]:
    return [typed(name, str) for name in typed(entry, list)]


def text_or_none(entry: Any) -> str | None:
    return None if entry is None else typed(entry, str)
