"""A module's distinct kernels. Equal fusions are lowered, and so compiled, once."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

from jax_kiln.codegen.kernel.ir import Kernel, mask_of, reachable
from jax_kiln.codegen.kernel.lowering import lower
from jax_kiln.codegen.target import Target
from jax_kiln.hlo.ir import Instruction
from jax_kiln.support import interrupts

AnyTarget = TypeVar("AnyTarget", bound=Target)


class KernelTable:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.kernels: list[Kernel] = []
        self.fusions: list[Instruction] = []
        """For each kernel, the first fusion that needed it."""
        self.variant_of: Callable[[Instruction], int] = lambda fusion: 0
        """Which schedule a fusion gets. Autotuning replaces this."""
        self._by_structure: dict[tuple[Any, ...], int] = {}
        self._by_fusion: dict[Instruction, int] = {}
        self._shareable: dict[int, set[tuple[int, int]]] = {}

    def number(self, fusion: Instruction) -> int:
        if fusion not in self._by_fusion:
            interrupts.check()
            structure = fusion.called[0].structure()
            if structure not in self._by_structure:
                self._by_structure[structure] = len(self.kernels)
                self.kernels.append(lower(fusion, self.target))
                self.fusions.append(fusion)
            self._by_fusion[fusion] = self._by_structure[structure]
        return self._by_fusion[fusion]

    def name(self, number: int) -> str:
        """Made from opcodes alone, so none of the user's text reaches generated code."""
        return self.fusions[number].name.replace("-", "_")

    def target_of(self, number: int, target: AnyTarget) -> AnyTarget:
        variant = self.variant_of(self.fusions[number])
        return dataclasses.replace(target, variant=variant) if variant else target

    def may_share(self, fusion: Instruction, operand: int, result: int) -> bool:
        number = self.number(fusion)
        kernel = self.kernels[number]
        if number not in self._shareable:
            self._shareable[number] = _shareable(kernel)
        return (operand, kernel.operand_count + result) in self._shareable[number]


def _shareable(kernel: Kernel) -> set[tuple[int, int]]:
    """Pairs of buffers where each point of the grid reads only the element that it then writes."""
    if len(kernel.nests) != 1:
        return set()
    (nest,) = kernel.nests
    values = nest.values()
    folds = [value for value in values if value.op in ("reduce", "dot", "scan", "argsort")]
    folded = {value.attr.buffer for value in reachable(folds) if value.op == "load"}
    offsets: dict[int, set[Any]] = {}
    for value in values:
        if value.op == "load":
            offsets.setdefault(value.attr.buffer, set()).add(value.args[0])
    stored = [store.buffer for store in nest.stores]
    return {
        (operand, store.buffer)
        for store in nest.stores
        if store.offset.free == mask_of(nest.grid) and stored.count(store.buffer) == 1
        for operand, read in offsets.items()
        if operand not in folded
        and read <= {store.offset + n for n in range(len(store.values))}
        and kernel.buffers[operand].size == kernel.buffers[store.buffer].size
        and kernel.buffers[operand].dtype.itemsize == kernel.buffers[store.buffer].dtype.itemsize
    }
