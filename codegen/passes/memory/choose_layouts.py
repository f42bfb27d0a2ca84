"""`Layout.AUTO`: gives such parameters and results the layouts that the cost model likes best."""

import itertools

from jax_kiln.codegen.analysis.dataflow import Output, array_of, inputs_of
from jax_kiln.codegen.cost.model import access_seconds, compute_seconds, memory_seconds
from jax_kiln.codegen.kernel.lowering import lower
from jax_kiln.codegen.passes.memory.assign_layouts import required_inputs, signature, with_minor
from jax_kiln.codegen.target import Target
from jax_kiln.hlo.ir import Instruction, Module
from jax_kiln.hlo.shape import Shape


def _kernel_seconds(fusion: Instruction, shapes: dict[Output, Shape], target: Target) -> float:
    operands = [Instruction("parameter", shapes.get(array_of(x), x.shape)) for x in fusion.operands]
    trial, leaves = fusion.clone(operands), enumerate(fusion.shape.leaves())
    trial.shape = fusion.shape.with_leaves(shapes.get(Output(fusion, n), x) for n, x in leaves)
    kernel = lower(trial, target)
    loops = sum(len(nest.grid) for nest in kernel.nests)  # They merge where layouts agree.
    return access_seconds(target, kernel) + compute_seconds(target, loops)


def _best(
    array: Output, users: list[Instruction], shapes: dict[Output, Shape], target: Target
) -> Shape:
    """Row-major wins a tie."""
    maker, plain = array.instruction, array.shape.without_layout()
    fusions = [x for x in (maker, *users) if x.opcode == "fusion"]
    needs = [
        shape
        for user in users
        for n, shape in required_inputs(user, target).items()
        if array_of(inputs_of(user)[n]) == array
    ]
    if maker.opcode == "custom-call":
        needs.append(plain.with_layout(maker["result_layouts"][array.leaf]))
    elif maker.opcode == "layout-constraint":
        needs.append(plain.with_layout(maker["layout"]))

    def seconds(shape: Shape) -> float:
        copies = sum(need != shape for need in needs) * memory_seconds(target, 4 * shape.nbytes)
        return copies + sum(_kernel_seconds(x, shapes | {array: shape}, target) for x in fusions)

    minors = (with_minor(plain, [dim]) for dim in range(plain.rank) if plain.dims[dim] > 1)
    orders = itertools.permutations(range(plain.rank)) if plain.rank <= 4 else ()
    candidates = dict.fromkeys([plain, *needs, *minors, *map(plain.with_layout, orders)])
    return min(candidates, key=seconds)


def choose_layouts(module: Module, target: Target) -> bool:
    if not module.free_parameter_layouts | module.free_result_layouts:
        return False
    entry, (parameters, results) = module.entry, signature(module)
    users: dict[Output, list[Instruction]] = {}
    for each in entry.instructions:
        for array in dict.fromkeys(map(array_of, inputs_of(each))):
            users.setdefault(array, []).append(each)
    sides = (
        (entry.results, results, module.free_result_layouts, module.result_layouts),
        (entry.parameters, parameters, module.free_parameter_layouts, module.parameter_layouts),
    )
    shapes = {
        array_of(x): shape
        for values, given, free, _ in sides
        for n, (x, shape) in enumerate(zip(values, given, strict=True))
        if n not in free
    }
    for values, _, free, layouts in sides:
        for number in sorted(free):
            array = array_of(values[number])
            if array not in shapes:
                shapes[array] = _best(array, users.get(array, []), shapes, target)
            layouts[number] = shapes[array].minor_to_major
        free.clear()
    return True
