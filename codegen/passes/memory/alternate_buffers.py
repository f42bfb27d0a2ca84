"""Double buffering: a loop's state takes turns between two buffers, and is not copied back.

A copy is needed if the new value is made while the old is still being read, as in a stencil. The
copy goes, and the loop gets the attribute `alternating`, which the host program acts on.

The host program lists such a loop's steps twice, once for each turn, and in nested loops that would
multiply. So the outer loops of a deep nest get `rebinds` too: their steps are listed once, and
their bindings are exchanged between trips.

Where kernels share launches, all small state takes turns, such as the counter. The kernel that
makes a new value then need not wait for those that read the old one.
"""

from jax_kiln.codegen.analysis.dataflow import (
    Liveness,
    MayShare,
    is_copy,
    is_given,
    made_by,
    replace_results,
)
from jax_kiln.codegen.analysis.memories import host_arrays
from jax_kiln.hlo.builder import Builder, remove_dead_code
from jax_kiln.hlo.ir import Computation, Instruction, Module

_FEWEST_BYTES = 4096  # The body's steps are listed twice, which a smaller copy does not pay for.
_MOST_SPARE_BYTES = 1 << 20
_MOST_LISTINGS = 4  # Of one step. Addresses that stay put suit a GPU's graphs best.


def _alternate(loop: Instruction, may_share: MayShare, always: bool) -> bool:
    body = loop.called[1]
    results = list(body.results)
    copied = [
        x.leaf
        for x in made_by(loop)
        if is_copy(results[x.leaf]) and x.shape.nbytes >= (1 if always else _FEWEST_BYTES)
    ]
    if not copied and not always:
        return False
    liveness, numbers = Liveness(body, may_share), []
    placed, users = set(map(liveness.chain, results)), body.users()
    for number in copied:
        (source,) = (copy := results[number]).operands
        chain = liveness.chain(source)
        is_free = chain not in placed and not is_given(chain.instruction)
        is_final = liveness.last_use[chain] == liveness.places[copy] and users[copy] == [body.root]
        if is_free and is_final and source.shape == copy.shape:
            results[number] = source
            placed.add(chain)
            numbers.append(number)
    for x in made_by(loop) if always else ():
        is_new = not is_given(liveness.chain(results[x.leaf]).instruction)
        if is_new and 0 < x.shape.nbytes <= _MOST_SPARE_BYTES and x.leaf not in numbers:
            numbers.append(x.leaf)
    if numbers:
        b = Builder()
        b.instructions = body.instructions
        replace_results(b, body, results)
        remove_dead_code(body)
        loop.attrs["alternating"] = tuple(numbers)
    return bool(numbers)


def _limit_listings(module: Module) -> None:
    listings: dict[Computation, int] = {}
    for computation in module.host_computations():
        listings[computation] = 1
        for x in computation.instructions:
            inner = max((listings.get(callee, 1) for callee in x.called), default=1)
            if "alternating" in x.attrs and 2 * inner > _MOST_LISTINGS:
                x.attrs["rebinds"] = True
            elif "alternating" in x.attrs:
                inner *= 2
            listings[computation] = max(listings[computation], inner)


def alternate_buffers(module: Module, may_share: MayShare, always: bool = False) -> bool:
    """`always` applies to innermost loops alone, whose launches are the ones to share."""
    loops = [x for x in module.host_instructions() if x.opcode == "while"]
    always = always and bool(loops) and not host_arrays(module)
    is_changed = any([_alternate(x, may_share, always and _is_innermost(x)) for x in loops])
    if is_changed:
        _limit_listings(module)
    return is_changed


def _is_innermost(loop: Instruction) -> bool:
    return all(x.opcode not in ("while", "conditional") for x in loop.called[1].instructions)
