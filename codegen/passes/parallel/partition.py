"""Turns a program on whole arrays into the one that each device runs.

`sharding` instructions say how each array should be spread. `codegen/partitioning` has a rule for
each op, and moves data wherever an array is not spread as its user needs it.
"""

from collections.abc import Iterator, Sequence

from jax_kiln.codegen.partitioning import folds, indexing, movement  # noqa: F401
from jax_kiln.codegen.partitioning.calls import partition_call
from jax_kiln.codegen.partitioning.rules import RULES, on_whole_arrays
from jax_kiln.codegen.partitioning.shards import PreferenceTree, ShardBuilder, ShardedArray, Tree
from jax_kiln.codegen.partitioning.terms import term_by_term
from jax_kiln.codegen.target import Target
from jax_kiln.hlo.builder import remove_dead_code
from jax_kiln.hlo.ir import Computation, Instruction, Module
from jax_kiln.hlo.shape import Shape
from jax_kiln.hlo.sharding import Sharding
from jax_kiln.support.errors import InvalidArgument


def _leaves(tree: Tree) -> list[ShardedArray]:
    return [tree] if isinstance(tree, ShardedArray) else [x for each in tree for x in _leaves(each)]


def _nested(shape: Shape, leaves: Iterator[ShardedArray]) -> Tree:
    if not shape.is_tuple:
        return next(leaves)
    return tuple(_nested(each, leaves) for each in shape.elements)


def _hint_for(shape: Shape, shardings: Iterator[Sharding | None]) -> PreferenceTree:
    if not shape.is_tuple:
        return next(shardings)
    return {n: _hint_for(each, shardings) for n, each in enumerate(shape.elements)}


def _leaf_hints(shape: Shape, preferred: PreferenceTree) -> list[Sharding | None]:
    if not shape.is_tuple:
        return [preferred if isinstance(preferred, Sharding) else None]
    preferences = preferred if isinstance(preferred, dict) else {}
    return [
        x for n, each in enumerate(shape.elements) for x in _leaf_hints(each, preferences.get(n))
    ]


def _or_replicated(shape: Shape, preferred: PreferenceTree) -> list[Sharding]:
    pairs = zip(shape.leaves(), _leaf_hints(shape, preferred), strict=True)
    return [sharding or Sharding.replicated(leaf.rank) for leaf, sharding in pairs]


def _hints(computation: Computation, of_root: PreferenceTree) -> dict[Instruction, PreferenceTree]:
    """What each instruction's first user with an opinion wants."""
    preferences = {computation.root: of_root}
    for each in reversed(computation.instructions):
        preferred = preferences.get(each)
        if each.opcode == "sharding":
            preferences[each.operands[0]] = each["sharding"]
        elif each.opcode == "get-tuple-element" and preferred:
            siblings = preferences.get(each.operands[0])
            others = siblings if isinstance(siblings, dict) else {}
            preferences[each.operands[0]] = others | {each["index"]: preferred}
        elif each.opcode == "tuple" and isinstance(preferred, dict):
            preferences |= {
                each.operands[n]: request for n, request in preferred.items() if request
            }
    return preferences


def _packed(
    b: ShardBuilder, shape: Shape, tree: Tree, shardings: Sequence[Sharding]
) -> Instruction:
    return b.nested(shape, map(b.shard, _leaves(tree), shardings))


def _unpacked(
    b: ShardBuilder, shape: Shape, made: Instruction, shardings: Sequence[Sharding]
) -> Tree:
    return _nested(shape, map(ShardedArray, shape.leaves(), shardings, b.leaves(made)))


def _function(
    b: ShardBuilder,
    callee: Computation,
    inputs: Sequence[Sequence[Sharding]],
    results: Sequence[Sharding],
) -> Computation:
    """`inputs` has the shardings of each parameter's leaves."""
    inner, args, shape = b.inner(), [], callee.root.shape
    for parameter, shardings in zip(callee.parameters, inputs, strict=True):
        leaves = map(Sharding.local_shape, shardings, parameter.shape.leaves())
        local = parameter.shape.with_leaves(leaves)
        inner.source = parameter.source
        args.append(_unpacked(inner, parameter.shape, inner.parameter(local), shardings))
    result = _run(inner, callee, args, _hint_for(shape, iter(results)))
    function = inner.finish(callee.name, _packed(inner, shape, result, results))
    remove_dead_code(function)
    return function


def _loop(b: ShardBuilder, x: Instruction, state: Tree, preferred: PreferenceTree) -> Tree:
    # Results that nothing reads have no preferred, but the body still says how it leaves them.
    left = [each.attrs.get("sharding") for each in _ends(x.called[1].root)]
    requests = zip(_leaf_hints(x.shape, preferred), left, _leaves(state), strict=True)
    shardings = [wanted or given or start.sharding.reduced() for wanted, given, start in requests]
    called = [
        _function(b, x.called[0], [shardings], [Sharding()]),
        _function(b, x.called[1], [shardings], shardings),
    ]
    loop = b.make("while", [_packed(b, x.shape, state, shardings)], called=called)
    return _unpacked(b, x.shape, loop, shardings)


def _ends(x: Instruction) -> list[Instruction]:
    """The instruction that makes each leaf of `x`, as far as tuples can be seen through."""
    if x.opcode == "tuple":
        return [end for each in x.operands for end in _ends(each)]
    if x.opcode == "get-tuple-element":
        source, index = x.operands[0], x["index"]
        first = sum(len(each.leaves()) for each in source.shape.elements[:index])
        if source.opcode == "tuple":
            return _ends(source.operands[index])
        return _ends(source)[first : first + len(x.shape.leaves())]
    return [x] * len(x.shape.leaves())


def _conditional(
    b: ShardBuilder, x: Instruction, args: Sequence[Tree], preferred: PreferenceTree
) -> Tree:
    results = _or_replicated(x.shape, preferred)
    operands = [b.whole(*_leaves(args[0]))]
    branches = []
    for branch, operand, tree in zip(x.called, x.operands[1:], args[1:], strict=True):
        shardings = [each.sharding for each in _leaves(tree)]
        operands.append(_packed(b, operand.shape, tree, shardings))
        branches.append(_function(b, branch, [shardings], results))
    return _unpacked(b, x.shape, b.make("conditional", operands, called=branches), results)


def _manual(b: ShardBuilder, x: Instruction, operands: Sequence[ShardedArray]) -> Tree:
    (body,), outside = x.called, b.manual
    args = [
        ShardedArray(parameter.shape, edge.inside, b.shard(each, edge.outside))
        for parameter, each, edge in zip(body.parameters, operands, x["inputs"], strict=True)
    ]
    inside = [edge.inside for edge in x["outputs"]]
    b.manual = outside.then(x["axes"])
    result = _run(b, body, args, _hint_for(body.root.shape, iter(inside)))
    shards = list(map(b.shard, _leaves(result), inside))
    b.manual = outside
    shardings = [edge.outside for edge in x["outputs"]]
    return _nested(x.shape, map(ShardedArray, x.shape.leaves(), shardings, shards))


def _partition(
    b: ShardBuilder, x: Instruction, args: list[Tree], preferred: PreferenceTree
) -> Tree:
    if x.opcode == "tuple":
        return tuple(args)
    if x.opcode == "get-tuple-element":
        assert isinstance(args[0], tuple)
        element: Tree = args[0][x["index"]]
        return element
    if x.opcode == "while":
        return _loop(b, x, args[0], preferred)
    if x.opcode == "conditional":
        return _conditional(b, x, args, preferred)
    operands = _leaves(tuple(args))
    if x.opcode == "opt-barrier":
        shardings = [each.sharding for each in operands]
        barrier = b.make(x.opcode, [_packed(b, x.shape, args[0], shardings)])
        return _unpacked(b, x.shape, barrier, shardings)
    if x.opcode == "sharding":
        return b.resharded(operands[0], x["sharding"])
    if x.opcode == "manual":
        return _manual(b, x, operands)
    if x.opcode == "custom-call":
        return partition_call(b, x, operands, _or_replicated(x.shape, preferred))

    wanted = next(filter(None, _leaf_hints(x.shape, preferred)), None)
    is_spread = not all(each.sharding.is_replicated for each in operands)
    is_spread |= wanted is not None and not wanted.is_replicated
    shapes = *x.shape.leaves(), *(each.shape for each in operands)
    is_empty = any(0 in shape.dims for shape in shapes)
    if x.opcode not in RULES or is_empty or not is_spread:
        return on_whole_arrays(b, x, operands, None)
    rule = RULES[x.opcode]
    return term_by_term(b, x, operands, wanted, rule) or rule(b, x, operands, wanted)


def _run(
    b: ShardBuilder, computation: Computation, args: Sequence[Tree], of_root: PreferenceTree
) -> Tree:
    values = dict(zip(computation.parameters, args, strict=True))
    preferences = _hints(computation, of_root)
    for each in computation.instructions:
        if each.opcode != "parameter":
            b.source = each.source
            values[each] = _partition(
                b, each, [values[x] for x in each.operands], preferences.get(each)
            )
    return values[computation.root]


def _signature(shapes: Sequence[Shape], given: dict[int, Sharding]) -> dict[int, Sharding]:
    shardings = {n: given.get(n) or Sharding.replicated(x.rank) for n, x in enumerate(shapes)}
    for shape, sharding in zip(shapes, shardings.values(), strict=True):
        if any(size % split.ways for size, split in zip(shape.dims, sharding.dims, strict=True)):
            ways = [split.ways for split in sharding.dims]
            raise InvalidArgument(
                f"An argument or result {shape} cannot be split evenly {ways} ways."
            )
    return shardings


def partition(module: Module, target: Target) -> bool:
    if module.partitions == 1:
        return False
    entry = module.entry
    parameters = [x.shape for x in entry.parameters]
    module.parameter_shardings = _signature(parameters, module.parameter_shardings)
    module.result_shardings = _signature(entry.root.shape.leaves(), module.result_shardings)
    inputs = [[each] for each in module.parameter_shardings.values()]
    b = ShardBuilder(target, module.partitions)
    module.entry = _function(b, entry, inputs, list(module.result_shardings.values()))

    # JAX pairs a donor with a result before it knows how they will be spread.
    results = module.entry.root.shape.leaves()
    for result, number in list(module.aliases.items()):
        if results[result].nbytes != module.entry.parameters[number].shape.nbytes:
            module.donors.add(module.aliases.pop(result))
    return True
