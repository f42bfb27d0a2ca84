"""Shardy's attributes as kiln's shardings, after jaxlib has propagated them to every value."""

import math
from collections.abc import Collection
from typing import Any

from jaxlib.mlir import ir, passmanager
from jaxlib.mlir.dialects import sdy, stablehlo

from jax_kiln.hlo.ops.annotations import Boundary
from jax_kiln.hlo.shape import Shape
from jax_kiln.hlo.sharding import WHOLE, Groups, Sharding, Split, joined
from jax_kiln.support.errors import InvalidArgument

_PROPAGATE = "builtin.module(sdy-propagation-pipeline)"
_REDUCTIONS = ("add", "maximum", "minimum")


def propagate(module: Any) -> None:
    try:
        passmanager.PassManager.parse(_PROPAGATE, module.context).run(module.operation)
    except ir.MLIRError as error:
        raise InvalidArgument(f"The program's shardings do not fit together: {error}") from None


def mesh_axes(sizes: dict[str, int], device_ids: Collection[int] = ()) -> dict[str, Split]:
    """`device_ids` lists the mesh's devices in row-major order, if they are not simply in order."""
    stride = count = math.prod(sizes.values())
    places = {device: place for place, device in enumerate(device_ids or range(count))}
    axes = {}
    for name, size in sizes.items():
        stride //= size
        axes[name] = Split.of(size, (places[device] // stride % size for device in range(count)))
    return axes


def _axis(axes: dict[str, Split], reference: Any) -> Split:
    split, part = axes[reference.name], reference.sub_axis_info
    if part is None:
        return split
    part = sdy.SubAxisInfoAttr(part)
    return split.major(part.pre_size * part.size).minor(part.size)


class Meshes:
    """Reads the sharding attributes of one module."""

    def __init__(self, module: Any, device_count: int) -> None:
        operations = (each.operation for each in module.body.operations)
        self.device_count = device_count
        self._named = {
            each.attributes["sym_name"].value: each.attributes["mesh"]
            for each in operations
            if each.name == "sdy.mesh"
        }
        self._shardings: dict[Any, Sharding] = {}

    def _mesh(self, mesh: Any) -> Any:
        is_named = isinstance(mesh, ir.FlatSymbolRefAttr)
        return sdy.MeshAttr(self._named[mesh.value] if is_named else mesh)

    def axes(self, mesh_or_name: Any) -> dict[str, Split]:
        mesh = self._mesh(mesh_or_name)
        sizes = {axis.name: axis.size for axis in map(sdy.MeshAxisAttr, mesh.axes)}
        if math.prod(sizes.values()) not in (1, self.device_count):
            raise InvalidArgument(f"The mesh {sizes} does not have {self.device_count} devices.")
        return mesh_axes(sizes, mesh.device_ids) if sizes else {}

    def _read(self, attribute: Any, manual: Collection[str] = (), only: bool = False) -> Sharding:
        """Leaves out the `manual` axes, or with `only` all the others."""
        sharding = sdy.TensorShardingAttr(attribute)
        axes = self.axes(sharding.mesh_or_ref)

        def split(references: Any) -> Split:
            named = map(sdy.AxisRefAttr, references)
            return joined(_axis(axes, each) for each in named if (each.name in manual) == only)

        dims = (split(sdy.DimensionShardingAttr(x).axes) for x in sharding.dimension_shardings)
        reduction = _REDUCTIONS[getattr(getattr(sharding, "reduction_op", None), "value", 0)]
        return Sharding(tuple(dims)).with_terms(split(sharding.unreduced_axes), reduction)

    def sharding(self, attribute: Any, shape: Shape) -> Sharding:
        """No attribute means replicated, and so does one for a single device."""
        if attribute is not None and attribute not in self._shardings:
            self._shardings[attribute] = self._read(attribute)
        found = self._shardings.get(attribute)
        return found if found and not found.is_replicated else Sharding.replicated(shape.rank)

    def only_device(self, per_value: Any) -> int | None:
        """The device that an op is pinned to, if it is."""
        for attribute in each_of(per_value, 0):
            mesh = self._mesh(sdy.TensorShardingAttr(attribute).mesh_or_ref)
            if not mesh.axes and mesh.device_ids:
                return int(mesh.device_ids[0])
        return None

    def manual_axes(self, attribute: Any, names: Collection[str]) -> Split:
        axes = self.axes(sdy.TensorShardingAttr(attribute).mesh_or_ref)
        return joined(axes.get(name, WHOLE) for name in names)

    def boundary(self, attribute: Any, shape: Shape, manual: Collection[str]) -> Boundary:
        outside, inside = self.sharding(attribute, shape), self._read(attribute, manual)
        if outside.is_replicated:
            return Boundary(outside, outside)
        for dim, size in enumerate(shape.dims):
            if size % outside.dims[dim].ways:  # The padding would lie in different places.
                outside = outside.with_dim(dim, self._read(attribute, manual, True).dims[dim])
                inside = inside.with_dim(dim, WHOLE)
        return Boundary(outside, inside)

    def groups(self, attribute: Any) -> Groups:
        """Replica groups that are given as a mesh and some of its axes."""
        details = stablehlo.ReplicaGroupMeshAxesAttr(attribute)
        if isinstance(details.mesh, ir.FlatSymbolRefAttr):
            axes = self.axes(details.mesh)
        else:
            listed = map(stablehlo.MeshAxisAttr, stablehlo.MeshAttr(details.mesh).axes)
            axes = mesh_axes({axis.name: axis.size for axis in listed})
        names = [stablehlo.AxisRefAttr(each).name for each in details.axes]
        varying = joined(axes[name] for name in names)
        if varying == WHOLE:
            return tuple((device,) for device in range(self.device_count))
        return varying.groups(joined(split for name, split in axes.items() if name not in names))


def each_of(per_value: Any, count: int) -> list[Any]:
    """The attributes in a list with one for each value, or else `count` times None."""
    if per_value is None:
        return [None] * count
    return list(sdy.TensorShardingPerValueAttr(per_value).shardings)
