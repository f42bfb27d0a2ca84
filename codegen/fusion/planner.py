"""Decides which instructions each kernel computes.

It visits users before operands, so when it reaches an instruction it knows every demand for it.
The instruction is then recomputed wherever it is demanded, or becomes one more result of a kernel
that computes it anyway, or gets a kernel of its own.
"""

import collections
from typing import NamedTuple

from jax_kiln.codegen.analysis.contiguity import contiguous_dimension
from jax_kiln.codegen.cost.model import compute_seconds, memory_seconds
from jax_kiln.codegen.expansions.atomic_scatters import is_atomic
from jax_kiln.codegen.expansions.factors import is_narrowing
from jax_kiln.codegen.fusion.demands import Demand, Probe
from jax_kiln.codegen.fusion.groups import Group
from jax_kiln.codegen.fusion.overwrites import Overwrites
from jax_kiln.codegen.kernel.lowering import without_reshapes, writes_own_loops
from jax_kiln.codegen.kernel.values import Axis, mask_of, terms, varying, volume
from jax_kiln.codegen.target import Target, TileTarget
from jax_kiln.hlo.ir import Computation, Instruction
from jax_kiln.hlo.op import Category
from jax_kiln.hlo.ops import OPS
from jax_kiln.hlo.ops.indexing import scatter_window
from jax_kiln.hlo.scalar import Index
from jax_kiln.support import interrupts

_CODE_BUDGET = 600  # Instructions in a kernel. LLVM's time grows faster than a block's size.
_DUPLICATION_BUDGET = 160  # Instructions that recomputing one value may add to the program.
_DEPTH_BUDGET = 48  # Nested index maps. Lowering recurses on them.
_MOST_DIVISIONS = 4  # Nested in one index. By then a copy costs less than the arithmetic.
_HIDDEN_WORK = 4  # Instructions that a scatter does while it waits for memory.
_MOST_RESULTS = 8
_MOST_INLINED_PIECES = 4
_TINY_FOLD = 4  # Steps. A reduction this short is treated as elementwise.
_SMALL_REDUCTION = 8192  # Elements that are cheap for one thread to fold, and even to fold again.
_SHORT_SCALAR_CODE = 24
_GENERATED = ("broadcast", "iota", "constant")
_FREE = (*_GENERATED, "reshape", "transpose", "slice", "reverse", "dynamic-slice", "load")

_NEEDED = "it must be in memory: it is a result, or control flow, a call or an update reads it"


class _Weight(NamedTuple):
    """The cost of computing an instruction from what is likely to be in memory."""

    work: float
    code_size: float
    input_bytes: float
    follows_product: bool
    """Whether it could be the epilogue of a tiled product."""


def _passes_reads_on(x: Instruction) -> bool:
    return _is_fusible(x) and OPS[x.opcode].category is not Category.WHOLE


def _subject(x: Instruction) -> Instruction:
    """A reduction with several results is fused through each of them."""
    if x.opcode == "get-tuple-element" and OPS[x.operands[0].opcode].category is Category.REDUCTION:
        return x.operands[0]
    return x


def _is_fusible(x: Instruction) -> bool:
    if x.opcode == "constant":
        return not x.dims
    return OPS[_subject(x).opcode].category is not Category.HOST


def _code_size(x: Instruction) -> float:
    op = OPS[x.opcode]
    return 12 if op.category is Category.REDUCTION else op.work(x)


def _per_tile(demand: Demand) -> int:
    """A GPU's tile has all of a short axis, and computes once what does not depend on that."""
    free, grid = mask_of(demand.position), () if demand.packed else demand.group.grid or ()
    short = (x for x in grid if x in demand.loops and x.extent <= _TINY_FOLD and not x.free & free)
    return demand.evaluations // volume(short)


def _picks_pieces(x: Instruction, demands: list[Demand]) -> bool:
    """Whether `x` is a concatenation of which each demand reads one known piece, at no cost."""
    if x.opcode != "concatenate":
        return False
    return not any(each.position[x["dimension"]].free for each in demands)


class Planner:
    def __init__(self, computation: Computation, target: Target, policy: str = "model") -> None:
        """`policy` may also be "never" or "always", to show what the model is worth."""
        self.target, self.policy = target, policy
        self.code_budget = _CODE_BUDGET * (2 if isinstance(target, TileTarget) else 1)
        self.groups: list[Group] = []
        self.probe = Probe()
        self.demands: dict[Instruction, list[Demand]] = collections.defaultdict(list)
        self.readers: dict[Instruction, list[Group]] = collections.defaultdict(list)
        """Groups that need an instruction in memory, whatever it costs."""
        self.pinned = {y for x in computation.instructions if x.after for y in (x, *x.after)}
        self.pinned |= {x for x in computation.instructions if x.has_side_effect}
        self.root = computation.root
        self.weights = self._weigh(computation)
        self.overwrites = Overwrites(computation, _passes_reads_on, _GENERATED)
        for instruction in reversed(computation.instructions):
            interrupts.check()
            self._place(instruction)

    def _is_long_fold(self, x: Instruction) -> bool:
        op = OPS[x.opcode]
        if op.category is not Category.REDUCTION:
            return False
        if x.opcode == "reduce":
            return x.operands[0].shape.size // x.shape.leaves()[0].size > _TINY_FOLD
        return op.work(x) > _TINY_FOLD or self.target.is_tiled(x)

    def _weigh(self, computation: Computation) -> dict[Instruction, _Weight]:
        users, weights = computation.users(), dict[Instruction, _Weight]()
        for x in filter(_is_fusible, computation.instructions):
            subject = _subject(x)
            size = x.shape.leaves()[0].size
            work = OPS[subject.opcode].work(subject)
            code_size = _code_size(subject)
            input_bytes = 0.0
            repeats = work if OPS[subject.opcode].category is Category.REDUCTION else 1
            follows_product = self.target.is_tiled(x)
            for operand in dict.fromkeys(subject.operands):
                inner = weights.get(operand)
                if inner and inner.follows_product and operand.shape.size == size:
                    follows_product = True
                share = min(1.0, size * repeats / max(operand.shape.size, 1))
                if inner is None or self._is_likely_stored(operand, inner, len(users[operand])):
                    input_bytes += operand.shape.nbytes * share
                else:
                    work += inner.work * operand.shape.size * share / size
                    code_size += inner.code_size
                    input_bytes += inner.input_bytes * share
            weights[x] = _Weight(work, code_size, input_bytes, follows_product)
        return weights

    def _is_likely_stored(self, x: Instruction, weight: _Weight, user_count: int) -> bool:
        if x.opcode in _FREE:
            return False
        is_shared = user_count > 1 and weight.code_size > 8
        return (
            is_shared or OPS[x.opcode].category is Category.WHOLE or self._is_long_fold(_subject(x))
        )

    # Deciding

    def _place(self, x: Instruction) -> None:
        demands = self._current(self.demands.pop(x, []))
        if x.opcode not in _GENERATED and x not in self.pinned and self.policy != "never":
            demands = self._merge_siblings(x, demands)
        readers = [group.current() for group in self.readers.pop(x, [])]
        is_stored = bool(readers) or x is self.root or x in self.pinned
        if not _is_fusible(x):
            self._start_group(x, [*readers, *(each.group for each in demands)])
        elif not demands and not is_stored:
            return
        elif x.opcode in _GENERATED and not self._obstacle(x, demands):
            self._inline(x, demands)
            if is_stored:
                self._start_group(x, readers)
        elif not (reason := _NEEDED if is_stored else self._reason_to_store(x, demands)):
            if not (self._is_worth_a_store(x, demands) and self._join_as_result(x, demands, [])):
                self._inline(x, demands)
        elif self.policy == "never" or not self._join_as_result(x, demands, readers):
            self._start_group(x, [*readers, *(each.group for each in demands)])
            self.groups[-1].reason = reason

    @staticmethod
    def _current(demands: list[Demand]) -> list[Demand]:
        unique: dict[tuple[object, ...], Demand] = {}
        for each in demands:
            group = each.group.current()
            key = (group, each.position, each.loops, each.fold_depth, each.packed)
            if key not in unique:
                unique[key] = each if group is each.group else each._replace(group=group)
        return list(unique.values())

    def _merge_siblings(self, x: Instruction, demands: list[Demand]) -> list[Demand]:
        """Kernels that walk the same grid and read `x` in the same way become one."""
        if len(demands) < 2:
            return demands
        size, latest = x.shape.leaves()[0].size, dict[tuple[object, ...], Group]()
        for demand in demands:
            group = demand.group.current()
            if group.grid is None or group.has_tiled_product or group.results[0] in self.pinned:
                continue
            if demand.evaluations != size or volume(group.grid) > size:
                continue
            way = group.grid, demand.position, demand.fold_depth
            other = latest.setdefault(way, group).current()
            if other is group or other.reaches(group) or group.reaches(other):
                continue
            has_room = len(other.results) + len(group.results) <= _MOST_RESULTS
            if has_room and other.code_size + group.code_size <= _CODE_BUDGET / 2:
                other.absorb(group)
        return self._current(demands)

    def _reason_to_store(self, x: Instruction, demands: list[Demand]) -> str | None:
        if x.shape.is_tuple:  # Its elements have decided already.
            return (
                None if OPS[x.opcode].category is Category.REDUCTION else "it has loops of its own"
            )
        if self.policy == "never" and x.opcode not in _FREE:
            return "fusion is turned off"
        if obstacle := self._obstacle(x, demands):
            return obstacle
        is_fold = OPS[_subject(x).opcode].category is Category.REDUCTION
        if is_fold and self.target.has_fast_threads and x.shape.size > _SMALL_REDUCTION:
            if any(each.together for each in demands) and self.policy != "always":
                return "it is a reduction, with which threads could not share its user"
        if self._is_long_fold(_subject(x)):
            return None if len(demands) == 1 else "it is a reduction that is used more than once"
        if x.opcode in _FREE or _picks_pieces(x, demands):
            return None if len(demands) <= 64 else "too many places read it"
        # One kernel's passes over a row share their values, so they count once.
        distinct = {(d.group, d.position, d.loops): self._repeats(d) for d in demands}
        weight, size = self.weights[x], x.shape.size
        if self._is_short_scalar(x):
            return None
        if (len(distinct) - 1) * max(weight.code_size, 4) > _DUPLICATION_BUDGET:
            return f"its {len(distinct)} users would each need a copy of too much code"
        repeats, target = sum(distinct.values()) / size, self.target
        once = compute_seconds(target, weight.work * size)
        once += memory_seconds(target, weight.input_bytes)
        stored = (1 + repeats) * memory_seconds(target, x.shape.nbytes) + target.launch_seconds
        # In a loop that takes turns, an instruction does the work of only a few lanes.
        turns = (d for d in demands if d.together and not is_atomic(d.group.results[0], target))
        lanes = min(map(self._lanes_in_turns, turns), default=2 * target.lanes)
        slower = max(2 * target.lanes / lanes - 1, 0) * compute_seconds(
            target, (weight.work - _HIDDEN_WORK) * size
        )
        if slower > stored and self.policy != "always":
            return "its user takes one element at a time, and a kernel of its own takes vectors"
        if (repeats - 1) * once <= stored or self.policy == "always":
            return None
        return f"its users would compute it {repeats:.3g} times, and storing it is cheaper"

    def _lanes_in_turns(self, demand: Demand) -> int:
        """A CPU gives a batch of scatters of single elements to threads, and not to lanes."""
        root = demand.group.results[0]
        is_scalar = root.opcode == "scatter" and max(scatter_window(root), default=1) == 1
        return 1 if is_scalar and self.target.has_fast_threads else demand.together

    def _repeats(self, demand: Demand) -> int:
        """A CPU writes out short axes too, where a reduction's loop lies inside them."""
        is_shared = isinstance(self.target, TileTarget) or demand.fold_depth is not None
        return _per_tile(demand) if is_shared else demand.evaluations

    def _is_worth_a_store(self, x: Instruction, demands: list[Demand]) -> bool:
        """Whether only a GPU's dear launch keeps `x` from being stored, as with a residual sum
        that each later layer would read all the terms of."""
        if not isinstance(self.target, TileTarget) or self.policy != "model" or x.opcode in _FREE:
            return False
        groups = {each.group for each in demands}
        saved = (len(groups) - 1) * self.weights[x].input_bytes - (len(groups) + 1) * x.shape.nbytes
        if saved <= 0:
            return False
        # Kernels that could share a launch would then have to wait for one of them.
        one_is_first = any(all(a is b or a.reaches(b) for b in groups) for a in groups)
        return one_is_first or memory_seconds(self.target, saved) > self.target.launch_seconds

    def _is_short_scalar(self, x: Instruction) -> bool:
        """On a GPU its users would wait a whole launch for it, so each computes it."""
        if not isinstance(self.target, TileTarget) or x.shape.size > 1:
            return False
        is_plain = OPS[_subject(x).opcode].category is Category.ELEMENTWISE
        return is_plain and self.weights[x].code_size <= _SHORT_SCALAR_CODE

    def _obstacle(self, x: Instruction, demands: list[Demand]) -> str | None:
        """What keeps `x` out of a kernel that demands it, whatever that would cost."""
        subject = _subject(x)
        has_few_pieces = x.opcode == "concatenate" and len(x.operands) <= _MOST_INLINED_PIECES
        if writes_own_loops(x) and not has_few_pieces:
            return "it has loops of its own"
        if self.overwrites.is_too_late(x, (y for each in demands for y in each.group.results)):
            return "its user runs after the array that it reads has been updated in place"
        code_size, is_long_fold = _code_size(subject), self._is_long_fold(subject)
        for demand in demands:
            if x.operands and self._is_too_deep(x, demand):
                return "its user's index arithmetic is too deep already"
            if code_size and demand.group.code_size + code_size > self.code_budget:
                return "its user's kernel is as large as a kernel may be"
            if demand.packed and not self._suits_packing(x):
                return "it is a factor of a matrix product, which reads each element several times"
            if is_long_fold and not self._admits_fold(subject, demand):
                return "it is a product or reduction whose loops do not fit into its user's"
        return None

    def _is_too_deep(self, x: Instruction, demand: Demand) -> bool:
        if x.opcode == "reshape" and demand.depth > _MOST_DIVISIONS:
            if max(map(self.probe.divisions, demand.position), default=0) >= _MOST_DIVISIONS:
                return True
        return demand.depth > _DEPTH_BUDGET

    def _suits_packing(self, x: Instruction) -> bool:
        """Whether `x` may be computed while a tiled product gathers its factors."""
        if x.opcode in _FREE or self._is_short_scalar(x):
            return True
        if OPS[_subject(x).opcode].category is Category.REDUCTION or x.opcode == "concatenate":
            return False
        if not self.target.packs_factors and is_narrowing(x) and _is_fusible(x.operands[0]):
            return False  # Whichever kernel computes it can store it narrow.
        # Arithmetic would keep loads from going straight to shared memory.
        is_by_rows = x.opcode == "gather" and x["sizes"][-1:] >= (self.target.lanes,)
        if not self.target.packs_factors and x.opcode not in ("convert", "pad") and not is_by_rows:
            return False
        return not self.weights[x].follows_product

    def _admits_fold(self, x: Instruction, demand: Demand) -> bool:
        group, size = demand.group, x.shape.leaves()[0].size
        if group.has_tiled_product or demand.fold_depth is not None:
            return False
        is_affine = all(isinstance(term, Axis) for i in demand.position for term in terms(i)[0])
        if demand.evaluations != size or not is_affine:
            return False
        if group.grid is None:
            is_plain = group.results[0].opcode in ("concatenate", "dynamic-update-slice")
            is_whole = mask_of(demand.position) == mask_of(demand.loops) and size > 1
            has_tiles = isinstance(self.target, TileTarget)
            return has_tiles and is_plain and is_whole and not self.target.is_tiled(x)
        if self.target.is_tiled(x):
            return not group.has_rows and mask_of(demand.position) == mask_of(group.grid)
        if len(demand.loops) == len(group.grid):
            return True
        # It runs once for each row of the kernel, and a row belongs to one thread.
        if x.opcode != "reduce":
            return False
        operand = x.operands[0].shape
        if operand.size <= _SMALL_REDUCTION and volume(group.grid) <= _SMALL_REDUCTION:
            return True
        is_along_rows = {operand.rank - 1, contiguous_dimension(x.operands[0])} <= {
            *x["dimensions"]
        }
        return is_along_rows and size >= 8 and volume(group.grid) <= 4 * operand.size

    def _join_as_result(self, x: Instruction, demands: list[Demand], readers: list[Group]) -> bool:
        if x in self.pinned or x.opcode == "reshape" or x.shape.is_tuple:
            return False
        position = self.probe.axes(x.dims)
        loops = varying(position)
        consumers = dict.fromkeys([*readers, *(each.group for each in demands)])
        for host in reversed(consumers):
            if host.grid is None or host.grid[: len(loops)] != loops or host in readers:
                continue
            own = [each for each in demands if each.group is host]
            is_row = len(loops) < len(host.grid)
            if is_row and (not loops or host.has_tiled_product):
                continue
            if len(host.results) >= _MOST_RESULTS or host.results[0] in self.pinned:
                continue
            if any(each.position != position or each.packed for each in own):
                continue
            if any(other.reaches(host) for other in consumers):
                continue
            stored = self._current([*own, Demand(host, position, loops)])
            if self._obstacle(x, stored) or (self._is_long_fold(_subject(x)) and len(stored) > 1):
                continue
            host.results.append(x)
            host.has_rows |= is_row
            host.feed(other for other in consumers if other is not host)
            self._inline(x, stored)
            return True
        return False

    # Recording

    def _start_group(self, x: Instruction, consumers: list[Group]) -> None:
        source = without_reshapes(x)
        position: Index = ()
        has_grid = _is_fusible(x) and not writes_own_loops(x)
        if has_grid:
            position = self.probe.axes(source.shape.leaves()[0].dims)
        grid = varying(position)
        group = Group(len(self.groups), x, grid if has_grid and not x.shape.is_tuple else None)
        self.groups.append(group)
        group.feed(consumers)
        for earlier in x.after:
            self.readers[earlier].append(group)
        if not _is_fusible(x):
            for operand in x.operands:
                self.readers[operand].append(group)
        elif source is not x:
            while x is not source:
                group.members.append(x)
                x = x.operands[0]
                group.reads.add(x)
            self.demands[source].append(Demand(group, position, grid))
        else:
            self._inline(x, [Demand(group, position, grid)])
            self._protect_updated_operands(x, group)

    def _inline(self, x: Instruction, demands: list[Demand]) -> None:
        subject = _subject(x)
        is_long_fold = self._is_long_fold(subject)
        is_tiled, code_size = is_long_fold and self.target.is_tiled(x), _code_size(x)
        for demand in demands:
            group = demand.group
            group.members.append(x)
            group.code_size += code_size
            group.has_tiled_product |= is_tiled
            group.has_rows |= is_long_fold and not is_tiled
            for operand, inner in self.probe.operand_demands(x, demand, is_tiled):
                self.demands[operand].append(inner)
                group.reads.add(operand)

    def _protect_updated_operands(self, x: Instruction, group: Group) -> None:
        """An update in place must not read what it overwrites, so those are stored first."""
        for operand in self.overwrites.at_risk(x):
            self.readers[operand].append(group)
