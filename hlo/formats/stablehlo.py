"""Reads a StableHLO module: its functions, regions and signature. MLIR ends here."""

import re
from collections.abc import Sequence
from typing import Any

from jax_kiln.hlo.builder import Builder
from jax_kiln.hlo.devices import Devices
from jax_kiln.hlo.formats import (  # noqa: F401
    mlir,
    shardy,
    stablehlo_calls,
    stablehlo_devices,
    stablehlo_kernels,
    stablehlo_ops,
)
from jax_kiln.hlo.formats.bytecode import Code, SplitBytecode
from jax_kiln.hlo.formats.stablehlo_operation import CONVERTERS, Operation
from jax_kiln.hlo.ir import Computation, Instruction, Module, Source
from jax_kiln.hlo.literal import Array
from jax_kiln.hlo.shape import Dims, Shape
from jax_kiln.hlo.sharding import check_device_count
from jax_kiln.support import interrupts
from jax_kiln.support.errors import InvalidArgument, Unimplemented


class _Reader:
    def __init__(
        self,
        module: Any,
        devices: Devices,
        is_annotated: bool,
        constants: Sequence[Array],
        with_callers: bool,
    ) -> None:
        self.with_callers = with_callers
        self.devices, self.meshes = devices, shardy.Meshes(module, devices.partitions)
        self.is_annotated, self.constants = is_annotated, constants
        operations = (each.operation for each in module.body.operations)
        functions = (each for each in operations if each.name == "func.func")
        self.functions = {each.attributes["sym_name"].value: each for each in functions}
        self._read: dict[str, Computation | None] = {}
        self._shapes: dict[Any, Shape] = {}
        self._sources: dict[Any, Source] = {}

    def shape(self, mlir_type: Any) -> Shape:
        if (shape := self._shapes.get(mlir_type)) is None:
            shape = self._shapes[mlir_type] = mlir.shape_of(mlir_type)
        return shape

    def source(self, location: Any) -> Source:
        if (source := self._sources.get(key := location.attr)) is None:
            source = self._sources[key] = mlir.source_of(location, self.with_callers)
        return source

    def function(self, name: str) -> Computation:
        if name not in self._read:
            self._read[name] = None
            self._read[name] = _Region(self, None).read(name, self.functions[name].regions[0])
        if (computation := self._read[name]) is None:
            raise InvalidArgument(f"The function {name} calls itself.")
        return computation


class _Region:
    """Reads one region. What it uses from outside becomes extra parameters, in `captured`."""

    def __init__(self, reader: _Reader, outer: "_Region | None") -> None:
        self.reader = reader
        self.outer = outer
        self.devices, self.meshes, self.constants = reader.devices, reader.meshes, reader.constants
        self.sent: dict[Any, Instruction] = {}
        self.builder: Builder = Builder(outer.builder.source if outer else Source())
        self.values: dict[Any, Instruction] = {}
        self.captured: list[Instruction] = []

    def lookup(self, value: Any) -> Instruction:
        if (found := self.values.get(value)) is None:
            assert self.outer is not None
            outside = self.outer.lookup(value)
            if outside.opcode == "constant":
                found = self.builder.append(outside.clone([]))
            else:
                found = self.builder.parameter(outside.shape)
                self.captured.append(outside)
            self.values[value] = found
        return found

    def read(self, name: str, region: Any) -> Computation:
        block, b = region.blocks[0], self.builder
        try:
            for argument in block.arguments:
                self.values[argument] = b.parameter(self.reader.shape(argument.type))
        except Unimplemented as missing:
            raise Unimplemented(f"kiln cannot compile {missing}, an argument of {name}.") from None
        *body, terminator = (each.operation for each in block.operations)
        for operation in body:
            interrupts.check()
            self._read_operation(operation)
        return b.finish(name, b.one_or_tuple([self.lookup(x) for x in terminator.operands]))

    def _read_operation(self, operation: Any) -> None:
        b, name = self.builder, operation.name
        source = b.source = self.reader.source(operation.location)
        operands, results = [self.lookup(x) for x in operation.operands], list(operation.results)
        try:
            if name not in CONVERTERS:
                raise Unimplemented(f"the operation {name}")
            shapes = [self.reader.shape(result.type) for result in results]
            made = CONVERTERS[name](b, Operation(operation, operands, shapes, self))
        except Unimplemented as missing:
            if str(missing).startswith("kiln"):  # Already reported, from a nested region.
                raise
            raise Unimplemented(f"kiln cannot compile {missing}, used by {source}.") from None
        if isinstance(made, Instruction):
            made = [made] if len(results) == 1 else b.unpack(made)[: len(results)]
        if self.reader.is_annotated and not name.startswith("sdy."):
            made = self._annotated(made, operation.attributes.get("sdy.sharding"))
        self.values.update(zip(results, made, strict=True))

    def _annotated(self, results: Sequence[Instruction], per_value: Any) -> list[Instruction]:
        attributes = shardy.each_of(per_value, len(results))
        if len(attributes) != len(results):  # An op without results, or with one tuple.
            return list(results)
        pairs = zip(results, attributes, strict=True)
        return [stablehlo_devices.constrained(self.builder, self.meshes, *pair) for pair in pairs]

    def function(self, name: str) -> Computation:
        return self.reader.function(name)

    def closure(self, name: str, region: Any) -> tuple[Computation, Sequence[Instruction]]:
        inner = _Region(self.reader, self)
        return inner.read(name, region), inner.captured


def _layout(mode: str) -> Dims:
    if not re.fullmatch(r"\{[\d,]*\}", mode):
        raise Unimplemented(f"kiln cannot store the layout {mode}: it only permutes dimensions.")
    return tuple(map(int, re.findall(r"\d+", mode)))


def _read_signature(module: Module, main: Any, meshes: shardy.Meshes) -> None:
    m, entry = module, module.entry
    parameters = m.parameter_layouts, m.free_parameter_layouts, m.parameter_memories
    results = m.result_layouts, m.free_result_layouts, m.result_memories
    sides = {
        "arg_attrs": ([x.shape for x in entry.parameters], m.parameter_shardings, *parameters),
        "res_attrs": (entry.root.shape.leaves(), m.result_shardings, *results),
    }
    for side, (shapes, shardings, layouts, free_layouts, memories) in sides.items():
        for number, attrs in enumerate(main.attributes.get(side) or ()):
            if "tf.aliasing_output" in attrs:
                module.aliases[attrs["tf.aliasing_output"].value] = number
            if "jax.buffer_donor" in attrs and attrs["jax.buffer_donor"].value:
                module.donors.add(number)
            if "mhlo.memory_kind" in attrs:
                memories[number] = attrs["mhlo.memory_kind"].value
            mode = attrs["mhlo.layout_mode"].value if "mhlo.layout_mode" in attrs else "default"
            if mode == "auto":
                free_layouts.add(number)
            elif mode != "default" and (layout := _layout(mode)):
                layouts[number] = layout
            if module.partitions > 1 and "sdy.sharding" in attrs:
                shardings[number] = meshes.sharding(attrs["sdy.sharding"], shapes[number])
            elif module.partitions > 1 and "mhlo.sharding" in attrs:
                if "devices=" in attrs["mhlo.sharding"].value:
                    raise Unimplemented(f"kiln cannot compile {stablehlo_calls.GSPMD}.")


def _read_dynamic_dims(module: Module, main: Any) -> None:
    signature = main.attributes["function_type"].value
    if "?" in str(signature):
        parameters = (dims for each in signature.inputs for dims in mlir.dynamic_dims(each))
        results = (dims for each in signature.results for dims in mlir.dynamic_dims(each))
        module.dynamic_parameters = {n: dims for n, dims in enumerate(parameters) if dims}
        module.dynamic_results = {n: dims for n, dims in enumerate(results) if dims}


def _parse(code: Code) -> tuple[Any, Sequence[Array]]:
    if isinstance(code, SplitBytecode) and (parsed := mlir.parse_skeleton(code)) is not None:
        return parsed, code.constants
    return mlir.parse_module(bytes(code)), ()


def _main(functions: dict[str, Any]) -> str:
    visibilities = {name: x.attributes.get("sym_visibility") for name, x in functions.items()}
    public = [name for name, x in visibilities.items() if x is None or x.value == "public"]
    if "main" in functions or len(public) == 1:
        return "main" if "main" in functions else public[0]
    found = ", ".join(public) or "none"
    raise InvalidArgument(
        f"A StableHLO module needs a function called main, or just one public function: {found}."
    )


def read(
    code: Code,
    devices: Devices | None = None,
    is_partitioned: bool = False,
    with_callers: bool = False,
) -> Module:
    """By default the module says how many devices it is for. One that `is_partitioned` is each
    device's own program already."""
    parsed, constants = _parse(code)
    attributes = parsed.operation.attributes
    counts = (attributes.get(f"mhlo.num_{kind}") for kind in Devices._fields)
    devices = devices or Devices(*(1 if count is None else count.value for count in counts))
    for count in devices:
        check_device_count(count)
    if min(devices) > 1:
        raise Unimplemented("kiln cannot compile a program that has replicas and partitions too.")
    is_annotated = devices.partitions > 1 and not is_partitioned
    if is_annotated:
        shardy.propagate(parsed)
    reader = _Reader(parsed, devices, is_annotated, constants, with_callers)
    main = _main(reader.functions)
    name = attributes["sym_name"].value if "sym_name" in attributes else main
    module = Module(name, reader.function(main))
    module.replicas, module.partitions = devices
    arguments = reader.functions[main].regions[0].blocks[0].arguments
    for parameter, argument in zip(module.entry.parameters, arguments, strict=True):
        if with_callers:  # Only reports want their names.
            parameter.source = mlir.source_of(argument.location)
    _read_signature(module, reader.functions[main], reader.meshes)
    _read_dynamic_dims(module, reader.functions[main])
    return module
