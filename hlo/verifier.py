"""Checks that a module is well formed and that every shape follows from its op's rule."""

from jax_kiln.hlo.ir import Computation, Instruction, Module
from jax_kiln.hlo.op import require
from jax_kiln.hlo.ops import OPS
from jax_kiln.support.errors import InvalidArgument


def verify(module: Module) -> None:
    for computation in module.computations():
        _verify_computation(computation)
    verify_aliases(module)


def verify_aliases(module: Module) -> None:
    results, parameters = module.entry.root.shape.leaves(), module.entry.parameters
    for number in module.donors:
        require(0 <= number < len(parameters), f"There is no parameter {number} to donate.")
    for result, number in module.aliases.items():
        exists = 0 <= result < len(results) and 0 <= number < len(parameters)
        require(exists, f"Result {result} cannot alias parameter {number}: one does not exist.")
        same_size = results[result].nbytes == parameters[number].shape.nbytes
        require(same_size, f"Result {result} cannot alias parameter {number}: their sizes differ.")


def _verify_computation(computation: Computation) -> None:
    defined: set[Instruction] = set()
    for each in computation.instructions:
        try:
            require(each not in defined, "it is listed twice")
            require(defined.issuperset(each.operands), "an operand is not defined before it")
            require(defined.issuperset(each.after), "a control dependency is not defined before it")
            _verify_shape(each)
        except (InvalidArgument, LookupError, ValueError, TypeError, ArithmeticError) as error:
            # The others come from shape rules that meet missing or senseless attributes.
            operands = ", ".join(str(x.shape) for x in each.operands)
            raise InvalidArgument(
                f"Invalid {each.opcode}({operands}) in {computation.name}, "
                f"from {each.source}: {error}."
            ) from None
        defined.add(each)
    require(computation.root in defined, f"The root of {computation.name} is not in it.")
    listed = [each for each in computation.instructions if each.opcode == "parameter"]
    in_order = all(each["number"] == n for n, each in enumerate(computation.parameters))
    complete = set(listed) == set(computation.parameters)
    require(in_order and complete, f"The parameters of {computation.name} are misnumbered.")


def _verify_shape(instruction: Instruction) -> None:
    op = OPS[instruction.opcode]
    require(op.arity in (None, len(instruction.operands)), f"it takes {op.arity} operands")
    inferred = op.infer(instruction).without_layout()
    if inferred != instruction.shape.without_layout():
        raise InvalidArgument(f"its shape is {instruction.shape}, but should be {inferred}")
