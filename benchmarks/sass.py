"""Counting the machine instructions that one warp of a compiled kernel issues."""

import re
from typing import NamedTuple

from tools.ptxrun.driver import dump

LINE = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@!?U?P\w+ )?([\w.]+)([^;]*);")


class Instruction(NamedTuple):
    opcode: str
    conditional: bool
    target: int | None  # of a branch, as an index

    @property
    def loads_streams(self) -> bool:
        return self.opcode.startswith("LDG") and bool({"64", "128"} & set(self.opcode.split(".")))


def disassemble(cubin: bytes) -> list[Instruction]:
    code = []
    for _, guard, opcode, operands in LINE.findall(dump(cubin, "-sass")):
        target = int(operands.rpartition("0x")[2], 16) // 16 if opcode.startswith("BRA") else None
        code.append(Instruction(opcode, bool(guard) or (target is not None and "," in operands), target))
    return code


def main_path(code: list[Instruction]) -> list[int]:
    """The way through the code, once around each loop, that loads most of the streams; of those, the longest."""
    scores, successors = [(0, 0)] * (len(code) + 1), [len(code)] * len(code)
    for index in reversed(range(len(code))):
        opcode, conditional, target = code[index]
        ways = [index + 1] if conditional or (target is None and opcode != "EXIT") else [len(code)]
        ways += [target] if target is not None and target > index else []
        successors[index] = max(ways, key=scores.__getitem__)
        loads, length = scores[successors[index]]
        scores[index] = (loads + code[index].loads_streams, length + 1)
    path = [0]
    while successors[path[-1]] < len(code):
        path.append(successors[path[-1]])
    return path


def issued(cubin: bytes, turns: float) -> tuple[float, int]:
    """Instructions on the main path, if its loop over the streams makes `turns`; and how many lie off that path."""
    code = disassemble(cubin)
    path, repeated = main_path(code), set()
    for index in path:
        start = code[index].target
        if start is not None and start < index and any(each.loads_streams for each in code[start:index]):
            repeated.update(range(start, index + 1))
    return sum(turns if index in repeated else 1 for index in path), len(code) - len(path)
