"""Puts all arithmetic into fusions. Each becomes one kernel; `codegen/fusion` decides which."""

import itertools

from jax_kiln.codegen.fusion.groups import Group
from jax_kiln.codegen.fusion.planner import Planner
from jax_kiln.codegen.target import Target
from jax_kiln.hlo.builder import Builder, remove_dead_code
from jax_kiln.hlo.ir import Computation, Instruction, Module, post_order
from jax_kiln.hlo.op import Category
from jax_kiln.hlo.ops import OPS


def _order_side_effects(computation: Computation) -> None:
    """From here on only dependencies order instructions."""
    effects = [each for each in computation.instructions if each.has_side_effect]
    for earlier, later in itertools.pairwise(effects):
        later.after += (earlier,)


def _outline(group: Group, members: list[Instruction]) -> Instruction:
    """A fusion whose operands are still the old instructions. Those updated in place come first."""
    root = group.results[0]
    b = Builder(root.source)
    operands = root.operands[: OPS[root.opcode].updated_operands(root)]
    updated = [b.parameter(x.shape) for x in operands]
    inside: dict[Instruction, Instruction] = {}
    for member in members:
        first = len(updated) if member is root else 0
        for operand in member.operands[first:]:
            if operand not in inside and operand not in group.reads:
                inside[operand] = b.full(0, operand.dtype, operand.dims)
            elif operand not in inside:
                inside[operand] = b.parameter(operand.shape)
                operands.append(operand)
        inputs = updated[:first] + [inside[x] for x in member.operands[first:]]
        inside[member] = b.append(member.clone(inputs))
    fused = b.finish("fused", b.one_or_tuple([inside[result] for result in group.results]))
    heavy = [x for x in members if OPS[x.opcode].category in (Category.REDUCTION, Category.WHOLE)]
    kind = "kOutput" if group.has_tiled_product else "kInput" if group.has_rows else "kLoop"
    attrs: dict[str, object] = {"kind": kind, "reason": group.reason}
    attrs |= {"has_side_effect": True} if root.has_side_effect else {}
    fusion = Instruction("fusion", fused.root.shape, operands, attrs, (fused,), root.source)
    fusion.name, fusion.after = f"{(heavy or [root])[-1].opcode}_fusion", root.after
    return fusion


def _fuse(computation: Computation, target: Target, policy: str) -> None:
    _order_side_effects(computation)
    places = {each: place for place, each in enumerate(computation.instructions)}
    stored: dict[Instruction, Instruction] = {}
    rewired = []
    for group in Planner(computation, target, policy).groups:
        if not group.members:
            stored[group.results[0]] = group.results[0]
            rewired.append(group.results[0])
        elif group.current() is group:
            fusion = _outline(group, sorted(set(group.members), key=places.__getitem__))
            rewired.append(fusion)
            elements = Builder(fusion.source).unpack(fusion) if len(group.results) > 1 else [fusion]
            stored.update(zip(group.results, elements, strict=True))
    for each in rewired:
        each.operands = [stored[operand] for operand in each.operands]
        each.after = tuple(stored[earlier] for earlier in each.after)
    in_old_order = [stored[each] for each in computation.instructions if each in stored]
    computation.instructions = post_order(in_old_order, lambda each: (*each.operands, *each.after))
    computation.root = stored[computation.root]
    remove_dead_code(computation)


def fuse(module: Module, target: Target, policy: str = "model") -> bool:
    for computation in module.host_computations():
        _fuse(computation, target, policy)
    return True
