"""Gives every stored array a layout, and copies where two requirements meet.

Kernels read and write any layout, so only the program's signature, constraints, custom calls,
transfers and updates in place require one.
"""

import collections
import math
from collections.abc import Container, Iterator, Sequence

from jax_kiln.codegen.analysis import dataflow
from jax_kiln.codegen.analysis.dataflow import (
    Output,
    array_of,
    inputs_of,
    made_by,
    overwritten_inputs,
)
from jax_kiln.codegen.analysis.loop_state import state_number
from jax_kiln.codegen.target import Target
from jax_kiln.hlo.builder import Builder, rewrite_all
from jax_kiln.hlo.ir import Computation, Instruction, Module
from jax_kiln.hlo.ops import OPS
from jax_kiln.hlo.ops.collectives import TRANSFERS
from jax_kiln.hlo.ops.indexing import colliding_dims, scatter_window
from jax_kiln.hlo.shape import Dims, Shape
from jax_kiln.support.errors import InvalidArgument

_CAUSE = "it is needed in another layout"


def with_minor(shape: Shape, order: list[int]) -> Shape:
    others = [dim for dim in reversed(range(shape.rank)) if dim not in order]
    return shape.with_layout([*order, *others])


def _preferred(shape: Shape, target: Target, stepped: Container[int] = ()) -> Shape:
    """Row-major, unless rows are too short to fill a vector and an earlier dimension can.

    One of the `stepped` dimensions cannot, since a kernel has only one position along it.
    """
    varying = [dim for dim, size in enumerate(shape.dims) if size > 1]
    long = [dim for dim in varying if shape.dims[dim] >= 16 and dim not in stepped]
    if not long or shape.dims[varying[-1]] >= target.shortest_row:
        return shape.without_layout()
    return with_minor(shape, long[-1:])


def _for_fusion(fusion: Instruction, shape: Shape, target: Target, multiplied: set[Dims]) -> Shape:
    root = fusion.called[0].root
    if root.opcode == "fft-stage" and target.shortest_row:
        # Vectors then run across independent transforms, where every stage is contiguous.
        others = [dim for dim in reversed(range(shape.rank)) if dim != root["dimension"]]
        if shape.size >= target.shortest_row * shape.dims[root["dimension"]]:
            return with_minor(shape, others)
    if shape.dims[-2:] in multiplied and _is_made_from_rows(fusion, shape):
        return shape.without_layout()
    return _preferred(shape, target)


def _multiplied_matrices(module: Module) -> set[Dims]:
    """The sizes of those that are multiplied in batches, and whose rows can be vectors."""
    sizes = (x.dims[-2:] for x in module.instructions() if x.opcode == "dot" and x.shape.rank > 2)
    return {each for each in sizes if min(each) > 2}


def _is_made_from_rows(fusion: Instruction, shape: Shape) -> bool:
    return {x.shape.layout for x in fusion.operands if x.shape.rank == shape.rank} == {None}


def _scatters_rows(x: Instruction) -> bool:
    """Whether it updates whole rows in turn, each of which should then be one piece of memory."""
    root = x.called[0].root if x.opcode == "fusion" else x
    if root.opcode != "scatter" or not colliding_dims(root):
        return False
    return scatter_window(root)[-1:] > (1,)


def _packed_images(x: Instruction, target: Target) -> list[Instruction]:
    """Its operands that a convolution copies patches from, a row of the window at a time."""
    members = x.called[0].instructions if x.opcode == "fusion" else ()
    images = (y.operands[0] for y in members if y.opcode == "convolution" and target.is_tiled(y))
    return [x.operands[y["number"]] for y in images if y.opcode == "parameter"]


def _joined_rows(x: Instruction) -> Iterator[tuple[Instruction, Shape]]:
    """Its operands whose rows it reorders and joins into longer ones, with the layouts in which
    they are those already. Otherwise each element's place takes a division, and a gather."""
    for y in x.called[0].instructions if x.opcode == "fusion" else ():
        if y.opcode != "reshape" or (moved := y.operands[0]).opcode != "transpose":
            continue
        (source,), order = moved.operands, moved["dimensions"]
        keeps_rows = order[-1] == len(order) - 1 and math.prod(y.dims[-1:]) > moved.dims[-1]
        if source.opcode == "parameter" and keeps_rows:
            yield x.operands[source["number"]], source.shape.with_layout(order[::-1])


def _stepped_dimensions(loop: Instruction) -> dict[int, set[int]]:
    """For each part of the state, the dimensions along which the body takes or puts thin slices."""
    body, stepped = loop.called[1], collections.defaultdict[int, set[int]](set)
    for fusion in (x for x in body.instructions if x.opcode == "fusion"):
        for x in fusion.called[0].instructions:
            if (
                x.opcode in ("dynamic-slice", "dynamic-update-slice")
                and x.operands[0].opcode == "parameter"
            ):
                number = state_number(body, fusion.operands[x.operands[0]["number"]])
                part = x.dims if x.opcode == "dynamic-slice" else x.operands[1].dims
                if number is not None:
                    stepped[number] |= {dim for dim, size in enumerate(part) if size < 8}
    return stepped


def _for_state(loop: Instruction, target: Target) -> dict[int, Shape]:
    """For the parts that change, and for those that are read a slice at a time."""
    inputs, stepped = inputs_of(loop), _stepped_dimensions(loop)
    numbers = [*overwritten_inputs(loop), *stepped]
    return {n: _preferred(inputs[n].shape, target, stepped.get(n, ())) for n in numbers}


def required_inputs(x: Instruction, target: Target) -> dict[int, Shape]:
    """The shapes that `x` needs its inputs to have, as far as they are known beforehand."""
    inputs = inputs_of(x)
    if x.opcode == "custom-call":
        layouts = enumerate(x["operand_layouts"])
        return {n: inputs[n].shape.with_layout(layout) for n, layout in layouts}
    if x.opcode in (*TRANSFERS, "layout-constraint"):
        return {0: inputs[0].shape.with_layout(x.attrs.get("layout"))}
    if x.opcode == "while":
        shapes = _for_state(x, target)
        return {n: shapes[n] for n in overwritten_inputs(x)}
    return {}


class _Assigner:
    def __init__(self, module: Module, target: Target) -> None:
        self.target, self.multiplied = target, _multiplied_matrices(module)

    def _preferences(self, computation: Computation, results: list[Shape]) -> dict[Output, Shape]:
        preferred = dict(zip(map(array_of, computation.results), results, strict=True))
        for each in reversed(computation.instructions):
            inputs = inputs_of(each)
            if _scatters_rows(each) and self.target.shortest_row:
                for array in made_by(each):
                    preferred.setdefault(array, array.shape.without_layout())
            for array in map(array_of, _packed_images(each, self.target)):
                preferred.setdefault(array, array.shape.without_layout())
            for y, shape in _joined_rows(each) if self.target.shortest_row else ():
                is_free = y.opcode == "fusion" and not overwritten_inputs(y)
                if is_free and shape.dims[-1] >= self.target.shortest_row:
                    preferred.setdefault(array_of(y), shape)
            for leaf, number in overwritten_inputs(each).items():
                if Output(each, leaf) in preferred:
                    preferred[array_of(inputs[number])] = preferred[Output(each, leaf)]
            ask = _for_state if each.opcode == "while" else required_inputs
            for number, shape in ask(each, self.target).items():
                preferred[array_of(inputs[number])] = shape
        return preferred

    def assign(self, computation: Computation, results: list[Shape]) -> None:
        """The parameters have their layouts already."""
        b, preferred = Builder(), self._preferences(computation, results)
        only_read: dict[tuple[Instruction, Shape], Instruction] = {}  # Copies that users can share.
        for each in computation.instructions:
            inputs, required = inputs_of(each), required_inputs(each, self.target)
            if each.opcode in ("fusion", "conditional"):
                overwritten = overwritten_inputs(each).items()
                required = {
                    n: preferred.get(Output(each, k), inputs[n].shape) for k, n in overwritten
                }
            copies = {}
            for n, shape in required.items():
                if not _fits(inputs[n], shape):
                    made = {} if n in overwritten_inputs(each).values() else only_read
                    if (key := (inputs[n], shape)) not in made:
                        made[key] = dataflow.copy(b, *key, _CAUSE, each.source)
                    copies[n] = made[key]
            dataflow.replace_inputs(b, each, copies)
            self._assign_results(each, preferred)
            b.append(each)
        pairs = zip(computation.results, results, strict=True)
        finished = [x if _fits(x, y) else dataflow.copy(b, x, y, _CAUSE) for x, y in pairs]
        dataflow.replace_results(b, computation, finished)

    def _assign_results(self, x: Instruction, preferred: dict[Output, Shape]) -> None:
        if dataflow.is_plumbing(x) or x.opcode == "layout-constraint":
            x.shape = OPS[x.opcode].infer(x)
        elif x.opcode == "custom-call":
            leaves = map(Shape.with_layout, x.shape.leaves(), x["result_layouts"])
            x.shape = x.shape.with_leaves(leaves)
        elif x.opcode == "fusion":
            overwritten = overwritten_inputs(x)
            x.shape = x.shape.with_leaves(
                x.operands[array.leaf].shape
                if array.leaf in overwritten
                else preferred.get(array)
                or _for_fusion(x, array.shape, self.target, self.multiplied)
                for array in made_by(x)
            )
            (fused,) = x.called
            fused.root.shape = x.shape
            for parameter, operand in zip(fused.parameters, x.operands, strict=True):
                parameter.shape = operand.shape
        elif x.opcode == "while":
            condition, body = x.called
            x.shape = condition.parameters[0].shape = body.parameters[0].shape = x.operands[0].shape
            self.assign(condition, [condition.root.shape])
            self.assign(body, x.shape.leaves())
        elif x.opcode == "conditional":
            shapes = [preferred.get(a) or _preferred(a.shape, self.target) for a in made_by(x)]
            inputs = inputs_of(x)
            for leaf, number in overwritten_inputs(x).items():
                shapes[leaf] = inputs[number].shape
            x.shape = x.shape.with_leaves(shapes)
            for branch, argument in zip(x.called, x.operands[1:], strict=True):
                branch.parameters[0].shape = argument.shape
                self.assign(branch, x.shape.leaves())


def _fits(x: Instruction, shape: Shape) -> bool:
    """Where dimensions of size 1 go makes no difference to memory."""
    if x.shape.layout == shape.layout or not shape.nbytes:
        return True
    strides = zip(shape.dims, x.shape.strides, shape.strides, strict=True)
    return all(size == 1 or have == wanted for size, have, wanted in strides)


def _requested(shapes: Sequence[Shape], layouts: dict[int, Dims]) -> list[Shape]:
    for number, shape in enumerate(shapes):
        if sorted(layout := layouts.get(number, shape.minor_to_major)) != list(range(shape.rank)):
            raise InvalidArgument(f"The layout {layout} does not fit an array of shape {shape}.")
    return [shape.with_layout(layouts.get(number)) for number, shape in enumerate(shapes)]


def signature(module: Module) -> tuple[list[Shape], list[Shape]]:
    """The shapes of the parameters and results, with the layouts that the caller asked for."""
    parameters = _requested([x.shape for x in module.entry.parameters], module.parameter_layouts)
    return parameters, _requested(module.entry.root.shape.leaves(), module.result_layouts)


def assign_layouts(module: Module, target: Target) -> bool:
    parameters, results = signature(module)
    for parameter, shape in zip(module.entry.parameters, parameters, strict=True):
        parameter.shape = shape
    _Assigner(module, target).assign(module.entry, results)
    rewrite_all(
        module,
        lambda _, x: x.operands[0] if x.opcode == "layout-constraint" else None,
        ["layout-constraint"],
    )
    return True
