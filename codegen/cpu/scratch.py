"""A task's private memory, which the runtime provides for each thread."""

from jax_kiln.codegen.cpu.expressions import ExpressionEmitter
from jax_kiln.support.integers import round_up


class Scratch:
    def __init__(self, emitter: ExpressionEmitter) -> None:
        self._emitter = emitter
        self.nbytes = 0

    def buffer(self, nbytes: int) -> int:
        """The number of a new buffer.

        They count down from -1, out of the way of the kernel's own.
        """
        e = self._emitter
        number = min([0, *e.buffers]) - 1
        with e.f.within(e.f.entry):
            e.buffers[number] = e.f.advance("%scratch", "i8", self.nbytes)
        self.nbytes += round_up(nbytes, 64)
        return number
