"""Gives each donated parameter that JAX left unpaired to a result of its size, if there is one."""

import collections

from jax_kiln.hlo.ir import Module


def alias_donors(module: Module) -> bool:
    unpaired = collections.defaultdict(list)
    for number in sorted(module.donors - set(module.aliases.values()), reverse=True):
        memory = module.parameter_memories.get(number, "device")
        unpaired[module.entry.parameters[number].shape.nbytes, memory].append(number)
    before = len(module.aliases)
    for result, shape in enumerate(module.entry.root.shape.leaves()):
        donors = unpaired[shape.nbytes, module.result_memories.get(result, "device")]
        if donors and result not in module.aliases:
            module.aliases[result] = donors.pop()
    module.donors = set()
    return len(module.aliases) > before
