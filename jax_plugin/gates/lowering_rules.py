"""Linear algebra, and whatever else JAX or a library can lower only for `cpu`."""

from collections.abc import Sequence
from typing import Any

from jax._src.interpreters import mlir

# For these, the rule for `cpu` works around XLA's limits or calls out, and the general one is
# better.
_BETTER_IN_GENERAL = frozenset(
    (
        "conv_general_dilated",
        "digamma",
        "dot_general",
        "erfc",
        "lgamma",
        "random_gamma_grad",
        "threefry2x32",
    )
)


class _BorrowedRules(dict[Any, Any]):
    """Rules registered for kiln, and behind them a live view of those for `cpu`."""

    def __contains__(self, primitive: Any) -> bool:
        is_borrowed = (
            primitive in mlir._platform_specific_lowerings["cpu"]
            and primitive.name not in _BETTER_IN_GENERAL
        )
        return is_borrowed or super().__contains__(primitive)

    def __missing__(self, primitive: Any) -> Any:
        return mlir._platform_specific_lowerings["cpu"][primitive]


def open_gate(platforms: Sequence[str]) -> None:
    rules = mlir._platform_specific_lowerings
    for platform in platforms:
        rules[platform] = _BorrowedRules(rules[platform])
