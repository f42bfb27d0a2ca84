"""How fast each kind of core is, for pricing the kernels that have been built for it.

Zen 5 was measured. The others follow from their makers' descriptions, beside it.
"""

from jax_kiln.codegen.target import Core

_ZEN_5 = Core(
    cycles_per_second=4.4e9,
    vector_cycles=0.39,
    scalar_cycles=0.16,
    division_cycles=3,
    load_cycles=0.33,
    gather_cycles=2,
    multiply_add_cycles=0.5,
    window=128,
    bytes_per_cycle=(58, 24, 17, 9),
)
# Its vectors of 512 bits pass through pipes of 256, in two halves.
_ZEN_4 = Core(3.6e9, 0.7, 0.22, 6, 0.8, 2.5, 1, 64, (40, 20, 14, 7))
_ZEN_3 = Core(3.4e9, 0.39, 0.22, 3, 0.45, 1.5, 0.5, 80, (40, 20, 14, 6))
_XEON = Core(3e9, 0.58, 0.22, 11, 0.5, 1, 0.5, 80, (58, 28, 7, 4))
_USUAL = Core(3e9, 0.5, 0.25, 5, 0.5, 1.5, 0.5, 64, (32, 16, 9, 6))


def core_of(processor: str, lanes: int) -> Core:
    """`processor` is LLVM's name for it."""
    if processor.startswith("znver"):
        generation = int(processor.removeprefix("znver"))
        return _ZEN_5 if generation >= 5 else _ZEN_4 if lanes == 16 else _ZEN_3
    return _XEON if lanes == 16 else _USUAL
