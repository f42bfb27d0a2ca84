"""Cuts a unit's functions into the texts that LLVM compiles, each into an object of its own."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from jax_kiln import protos
from jax_kiln.codegen.llvm.templates import Template, template_of
from jax_kiln.codegen.llvm.writer import Unit
from jax_kiln.support.store import Store, key_of

_DECLARED = re.compile(r"^declare [^@]*@([\w.]+)", re.MULTILINE)


class Source(NamedTuple):
    template: Template
    routines: Mapping[str, str]
    """The text of each that it calls, directly or not."""


class Sources:
    """A routine whose text the store has is not written again."""

    def __init__(self, target_digest: bytes, store: Store) -> None:
        self.unit, self._target, self._store = Unit(self._find_routine), target_digest, store
        self._routines: dict[str, Mapping[str, str]] = {}
        """Each one's text, with those of all that it calls."""
        self._seen = 0

    def _find_routine(self, name: str) -> bool:
        if found := self._store.find(key_of("routine", self._target, name)):
            self._routines[name] = dict(protos.StoredRoutine.FromString(found).texts)
        return bool(found)

    def _routine(self, name: str) -> Mapping[str, str]:
        if name not in self._routines:
            text = self.unit.text([self.unit.functions[name]])
            self._routines[name] = texts = {name: text, **self._routines_in(text)}
            entry = protos.StoredRoutine(texts=texts).SerializeToString(deterministic=True)
            self._store.keep(key_of("routine", self._target, name), entry, f"routine {name}")
        return self._routines[name]

    def _routines_in(self, text: str) -> dict[str, str]:
        declared = _DECLARED.findall(text, 0, text.find("define "))
        direct = (name for name in declared if self.unit.functions.get(name) in self.unit.helpers)
        return {name: text for each in direct for name, text in self._routine(each).items()}

    def cut(self) -> Source:
        """The functions that were written since the last cut."""
        new, self._seen = self.unit.written[self._seen :], len(self.unit.written)
        text = self.unit.text([each for each in new if each not in self.unit.helpers])
        return Source(template_of(text), self._routines_in(text))
