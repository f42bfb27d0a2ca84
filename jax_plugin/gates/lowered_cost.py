"""`cost_analysis()` on a program that is lowered but not compiled. kiln compiles it to find out."""

from collections.abc import Sequence
from typing import Any

from jax._src.interpreters import pxla

from jax_kiln.platforms import is_kiln


def open_gate(platforms: Sequence[str]) -> None:
    original = pxla.MeshComputation.cost_analysis

    def cost_analysis(self: Any) -> Any:
        is_ours = is_kiln(self.compile_args["backend"])
        return self.compile().cost_analysis() if is_ours else original(self)

    pxla.MeshComputation.cost_analysis = cost_analysis
