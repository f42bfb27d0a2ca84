"""Compiles sources into objects. LLVM sees only the templates that the store does not have."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jax_kiln.codegen.dump import Dump
from jax_kiln.codegen.llvm import machine_code
from jax_kiln.codegen.llvm.machine_code import Processor
from jax_kiln.codegen.llvm.sources import Source
from jax_kiln.codegen.llvm.writer import Unit
from jax_kiln.protos import Message
from jax_kiln.support.store import Store, key_of
from jax_kiln.support.teams import Team

STAGE = machine_code.__name__
"""Of a team that compiles objects."""


class Object(NamedTuple):
    code: bytes
    routines: Mapping[str, bytes]
    """The objects of all that it calls, directly or not."""


class Order(NamedTuple):
    source: Source
    key: bytes


class Objects:
    def __init__(self, processor: Processor, store: Store, team: Team) -> None:
        self._processor, self._store, self._team = processor, store, team
        self._setting = repr(processor)
        self._codes: dict[bytes, bytes] = {}
        """By the keys of their texts. One is empty until the team has compiled it."""
        self._routines: dict[str, bytes] = {}

    def _order_text(self, text: str, is_optimised: bool) -> bytes:
        key = key_of("template", self._setting, is_optimised, text=text)
        if key not in self._codes:
            self._codes[key] = self._store.find(key, is_of_source=True) or b""
            if not self._codes[key]:
                job = functools.partial(
                    machine_code.object_code, text, is_optimised, self._processor
                )
                self._team.add(STAGE, job, functools.partial(self._keep, key))
        return key

    def _keep(self, key: bytes, code: bytes) -> None:
        self._codes[key] = code
        self._store.keep(key, code, "template")

    def order(self, source: Source, is_optimised: bool) -> Order:
        for name, text in source.routines.items():
            if name not in self._routines:
                self._routines[name] = self._order_text(text, is_optimised=True)
        return Order(source, self._order_text(source.template.text, is_optimised))

    def collect(self, order: Order) -> Object:
        """Once the team has finished."""
        routines = {name: self._codes[self._routines[name]] for name in order.source.routines}
        return Object(order.source.template.filled_in(self._codes[order.key]), routines)


def put_into(executable: Message, objects: Sequence[Object], processor: Processor) -> None:
    routines = {name: code for each in objects for name, code in each.routines.items()}
    executable.triple, executable.cpu_features[:] = processor.triple, processor.features
    executable.objects.extend([each.code for each in objects])
    executable.objects.extend([routines[name] for name in sorted(routines)])


def dump_unit(unit: Unit, processor: Processor, dump: Dump) -> None:
    if dump.wants("code"):
        dump.code("code.ll", text := unit.text(unit.functions.values()))
        dump.code("code.s", machine_code.assembly(text, processor))
