"""Linear algebra, and whatever else JAX or a library can lower only for `cpu`."""

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jax._src.interpreters import mlir

# Their rules for `cpu` work around XLA's limits, or call out.
_BETTER_IN_GENERAL = frozenset(
    "conv_general_dilated digamma dot_general erfc lgamma random_gamma_grad threefry2x32".split()
)


class _BorrowedRules(Mapping[Any, Any]):
    """A live view of the rules for `cpu`, since libraries add theirs when they are imported."""

    def __getitem__(self, primitive: Any) -> Any:
        if primitive.name in _BETTER_IN_GENERAL:
            raise KeyError(primitive)
        return mlir._platform_specific_lowerings["cpu"][primitive]

    def __iter__(self) -> Iterator[Any]:
        return (each for each in mlir._platform_specific_lowerings["cpu"] if each in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)


def open_gate(platforms: Sequence[str]) -> None:
    rules = mlir._platform_specific_lowerings
    borrowed: Any = _BorrowedRules()  # A ChainMap writes only to its first map.
    for platform in platforms:
        rules[platform] = collections.ChainMap(rules[platform], borrowed)
