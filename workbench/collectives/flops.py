"""The arithmetic of one instruction of a compiled program."""

import math
import re
from collections.abc import Mapping

from workbench.collectives.hlo import Instruction

_ELEMENTWISE = frozenset(
    {"add", "subtract", "multiply", "divide", "negate", "abs", "maximum", "minimum", "power", "sqrt", "rsqrt", "cbrt"}
    | {
        "exponential",
        "exponential-minus-one",
        "log",
        "log-plus-one",
        "logistic",
        "tanh",
        "sine",
        "cosine",
        "tan",
        "erf",
    }
)
_FREE_CALLS = re.compile(
    r'custom_call_target="(Sharding|AllocateBuffer|Assume\w*|Concat\w*|SliceToDynamic|PadToStatic)"'
)


def instruction_flops(instruction: Instruction, body: Mapping[str, Instruction]) -> float | None:
    """Returns two FLOPs per multiply-add and one per other element computed, or None if they cannot be read."""
    opcode = instruction.opcode
    if opcode in _ELEMENTWISE:
        return instruction.results[0].size if instruction.results[0].dtype[0] in "fbc" else 0
    if opcode in ("reduce", "reduce-window"):
        return body[instruction.operands[0]].results[0].size
    if opcode == "dot" or opcode == "custom-call" and "lhs_contracting_dimensions" in instruction.attributes:
        contracted = instruction.numbers(r'lhs_contracting_dim(?:ension)?s\\?"?[=:] ?[{\[]([^}\]]*)')
        left = body[instruction.operands[0]].results[0].shape
        return 2 * instruction.results[0].size * math.prod(left[dim] for dim in contracted)
    if opcode == "convolution" and (labels := re.search(r"dim_labels=\w+_(\w+)->", instruction.attributes)):
        kernel = body[instruction.operands[1]].results[0]
        dilation = math.prod(instruction.numbers(r"lhs_dilate=([\dx]+)"))  # how TPUs write a batched product
        return 2 * instruction.results[0].size * kernel.size / kernel.shape[labels[1].index("o")] / dilation
    if opcode == "custom-call" and _FREE_CALLS.search(instruction.attributes):
        return 0
    return None if opcode in ("custom-call", "convolution", "ragged-dot", "fft", "cholesky", "triangular-solve") else 0
