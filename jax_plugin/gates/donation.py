"""Buffer donation."""

from collections.abc import Sequence

from jax._src.interpreters import mlir


def open_gate(platforms: Sequence[str]) -> None:
    mlir._platforms_with_donation.extend(platforms)
