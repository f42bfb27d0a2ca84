"""`cost_analysis()` on a program that is lowered but not compiled. kiln compiles it to find out."""

from collections.abc import Sequence
from typing import Any

from jax._src.interpreters import pxla


def open_gate(platforms: Sequence[str]) -> None:
    original = pxla.MeshComputation.cost_analysis

    def cost_analysis(self: Any) -> Any:
        is_ours = self.compile_args["backend"].platform in platforms
        return self.compile().cost_analysis() if is_ours else original(self)

    pxla.MeshComputation.cost_analysis = cost_analysis
