"""The variables that a function reads, each with the attributes and constant keys that follow it."""

import dis
import functools
import hashlib
from collections import Counter
from collections.abc import Sequence
from types import CodeType
from typing import Any, NamedTuple

from backflow.engine.object_graph import list_instructions


class Access(NamedTuple):
    """An expression such as `config.loss["weight"]`."""

    name: str
    is_local: bool
    steps: tuple[tuple[bool, Any], ...]  # (is_attribute, name or key)
    is_statement: bool  # whether it is called and the result is discarded, as in `losses.append(loss)`


@functools.lru_cache(maxsize=1024)
def hash_code(code: CodeType) -> str:
    """Hash the bytecode, which depends on no file name, line number, comment or function name."""
    constants = [
        hash_code(item) if isinstance(item, CodeType) else sorted(map(repr, item)) if type(item) is frozenset else item
        for item in code.co_consts
    ]
    return hashlib.sha256(repr((code.co_code, code.co_names, constants)).encode()).hexdigest()


@functools.lru_cache(maxsize=1024)
def list_accesses(code: CodeType) -> list[Access]:
    # COPY precedes the read in `counter.value += 1`.
    instructions = [item for item in list_instructions(code) if item.opname not in ("COPY", "PUSH_NULL")]
    calls = [index for index, item in enumerate(instructions) if item.opname in ("CALL", "CALL_KW", "CALL_FUNCTION_EX")]
    call_counts = Counter(_get_start(instructions[index]) for index in calls)
    statements = {_get_start(instructions[index]) for index in calls if instructions[index + 1].opname == "POP_TOP"}
    accesses = []
    for index, instruction in enumerate(instructions):
        if instruction.opname not in ("LOAD_GLOBAL", "LOAD_DEREF") and "LOAD_FAST" not in instruction.opname:
            continue
        is_local, start = "FAST" in instruction.opname, _get_start(instruction)
        *others, name = instruction.argval if isinstance(instruction.argval, tuple) else [instruction.argval]
        accesses += [Access(other, is_local, (), False) for other in others]  # Python 3.13 loads two locals at once
        if (steps := _read_steps(instructions, index + 1)) is not None:
            accesses.append(Access(name, is_local, steps, start in statements and call_counts[start] == 1))
    return list(dict.fromkeys(accesses))


def _get_start(instruction: dis.Instruction) -> tuple[int | None, int | None]:
    return (instruction.positions.lineno, instruction.positions.col_offset) if instruction.positions else (None, None)


def _read_steps(instructions: Sequence[dis.Instruction], index: int) -> tuple[tuple[bool, Any], ...] | None:
    """Return the steps that start at `index`, or None if they are the target of an assignment."""
    steps: list[tuple[bool, Any]] = []
    while True:
        current, *following = instructions[index : index + 2]
        subscript = following[0].opname if following and current.opname == "LOAD_CONST" else None
        if current.opname == "STORE_ATTR" or subscript == "STORE_SUBSCR":
            return None
        if current.opname not in ("LOAD_ATTR", "LOAD_METHOD") and subscript != "BINARY_SUBSCR":
            return tuple(steps)
        steps.append((subscript is None, current.argval))
        index += 1 if subscript is None else 2
