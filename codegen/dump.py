"""`KILN_DUMP`: one folder for each compiled module, with a numbered file for each step."""

import itertools
import os
import re
from pathlib import Path

from jax_kiln.hlo.formats.text import to_text
from jax_kiln.hlo.ir import Module
from jax_kiln.support.errors import FailedPrecondition

_modules = itertools.count()


class Dump:
    def __init__(self, folder: str = "", module_name: str = "") -> None:
        name = re.sub(r"[^\w-]", "_", module_name)[:100]
        self.folder = Path(folder, f"{os.getpid()}.{next(_modules):04}.{name}") if folder else None
        self._steps = itertools.count()

    def __bool__(self) -> bool:
        return self.folder is not None

    def module(self, step: str, module: Module) -> None:
        if self:
            self.text(f"{step}.hlo", to_text(module))

    def text(self, name: str, text: str) -> None:
        if self.folder is None:
            return
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            (self.folder / f"{next(self._steps):02}.{name}").write_text(text)
        except OSError as error:
            raise FailedPrecondition(f"KILN_DUMP cannot be written to: {error}") from None
