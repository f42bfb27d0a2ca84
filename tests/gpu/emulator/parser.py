"""Reads the one kernel in a PTX module."""

import functools
import re
from typing import NamedTuple


class Fault(Exception):
    """The kernel did something wrong, or something that the emulator does not know."""


class Instruction(NamedTuple):
    text: str
    guard: str
    opcode: str
    modifiers: list
    operands: list
    """Each is a word, an address in brackets, or a list of words."""


class Kernel(NamedTuple):
    parameters: list
    instructions: list
    labels: dict
    """A place in the code, or for a jump table a list of labels."""
    tables: dict
    """The bytes of each constant array."""
    local_bytes: int


def _operand(text):
    return re.findall(r"[^\s,{}]+", text) if text.startswith("{") else text.replace(" ", "")


def _table(kind, numbers):
    return b"".join(
        int(n).to_bytes(int(kind) // 8, "little", signed=int(n) < 0) for n in numbers.split(",")
    )


@functools.lru_cache(maxsize=256)
def parse(ptx):
    ptx = re.sub(r"//.*|^\s*\.(loc|file|pragma)\b.*", "", ptx.partition(".section")[0], flags=re.M)
    arrays = re.findall(r"\.global .*\.b(\d+) (\w+)\[\d+\] = \{(.*?)\}", ptx)
    header, _, body = ptx.partition(".entry")[2].partition("{")
    local_bytes = sum(map(int, re.findall(r"__local_depot\d+\[(\d+)\]", body)))
    instructions, labels = [], {}
    for statement in body.split(";"):
        while match := re.match(r"[\s{}]*([$\w]+):(?!:)", statement):
            statement = statement[match.end() :]
            _, is_table, targets = statement.partition(".branchtargets")
            labels[match[1]] = re.findall(r"[$\w]+", targets) if is_table else len(instructions)
        text = " ".join(statement.lstrip("{} \t\n").split())
        if text and not text.startswith("."):
            guard, name, rest = re.fullmatch(r"(?:@(\S+) )?([\w.:]+)\s*(.*)", text).groups()
            opcode, *modifiers = name.split(".")
            operands = [_operand(x) for x in re.findall(r"\{.*?\}|\[.*?\]|[^\s,]+", rest)]
            instructions.append(Instruction(text, guard, opcode, modifiers, operands))
    tables = {name: _table(kind, numbers) for kind, name, numbers in arrays}
    return Kernel(re.findall(r"\w+_param_\d+", header), instructions, labels, tables, local_bytes)
