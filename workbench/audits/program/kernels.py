"""The work of the fused kernels for attention and for experts, which are opaque calls in a compiled program.

A product of a score costs two FLOPs for each element of the head. Only the scores that the causal mask and the window
leave visible are counted. Documents hide more of them, but that depends on the data.
"""

import math
import re

from workbench.audits.program.hlo import Array, Computation, Instruction

# The forward pass computes the scores and mixes the values. The backward pass computes the scores again, the gradient
# of the weights, and those of the query, key and value. Where it is two kernels, each computes the first two.
_FORWARD, _BACKWARD, _QUERY_GRADIENT, _KEY_AND_VALUE_GRADIENTS = 2, 5, 3, 4
EVEN_LOAD = re.compile(r"even_load_of_(\d+)_rows")  # the scope in which the built-in experts work


def _visible(length: int, window: int | None) -> int:
    seen = min(window or length, length)
    return seen * (seen + 1) // 2 + (length - seen) * seen


def _cudnn(op: Instruction, body: Computation) -> float | None:
    """Its own settings give the scores' shape and the mask, so it is read in anyone's program."""
    settings = op.attributes.replace("\\", "")
    scores = re.search(r'"intermediate_tensor_shape": ?\{.*?"dimensions": ?\[([^\]]*)\]', settings)
    mask = re.search(r'"mask_type": ?"(\w+)"', settings)
    if not scores:
        return None
    *rows_and_heads, queries, keys = map(int, re.findall(r"\d+", scores[1]))
    window = re.search(r'"sliding_window_length": ?"?(\d+)', settings)
    is_causal = mask and "CAUSAL" in mask[1] and queries == keys
    each = _visible(queries, int(window[1]) if window else None) if is_causal else queries * keys
    width = body[op.operands[0]].results[0].shape[-1]
    return (_BACKWARD if "Backward" in op.target else _FORWARD) * 2 * width * math.prod(rows_and_heads) * each


def _products_of_tokamax(op: Instruction, query: Array, arrays: list[Array]) -> int:
    """The forward kernel takes three arrays of the query's rank. The backward ones also take the output's gradient."""
    if sum(len(array.shape) == len(query.shape) and array.dtype == query.dtype for array in arrays) == 3:
        return _FORWARD
    gradients = sum(array.dtype == query.dtype and len(array.shape) == len(query.shape) for array in op.outputs)
    return {1: _QUERY_GRADIENT, 2: _KEY_AND_VALUE_GRADIENTS}.get(gradients, _BACKWARD)


def _products_of_splash(op: Instruction) -> int:
    return _QUERY_GRADIENT if "_dq" in op.scope else _KEY_AND_VALUE_GRADIENTS if "_dkv" in op.scope else _FORWARD


def attention_flops(op: Instruction, body: Computation) -> float | None:
    """Returns the FLOPs of a kernel that is known, and otherwise None.

    Tokamax's and splash's calls do not show their mask. They are read where `wb.attention` has put it in their scope.
    """
    if op.target.startswith("__cudnn$fmha"):
        return _cudnn(op, body)
    scope = op.target and re.search(r"attention_(tokamax|splash)(?:_window_(\d+))?", op.scope)
    if not scope or not op.target.startswith(("mosaic_gpu", "tpu_custom_call")):
        return None
    arrays = [body[name].results[0] for name in op.operands]
    query = next(array for array in arrays if array.dtype[0] in "fb" and len(array.shape) >= 3)
    is_tokamax = scope[1] == "tokamax"
    length = query.shape[-3 if is_tokamax else -2]
    products = _products_of_tokamax(op, query, arrays) if is_tokamax else _products_of_splash(op)
    skips_by_window = not is_tokamax or products == _FORWARD  # Tokamax 0.0.18's backward kernels only mask by it
    return products * 2 * query.size // length * _visible(length, int(scope[2] or 0) if skips_by_window else None)


def grouped_flops(op: Instruction, body: Computation) -> float | None:
    """Returns the FLOPs of one of Tokamax's grouped products for the built-in experts, and otherwise None.

    It works only on the rows that have come, and the scope says how many do at an even load.
    """
    if not op.target.startswith("mosaic_gpu") or not (scope := EVEN_LOAD.search(op.scope)):
        return None
    arrays = [*(body[name].results[0] for name in op.operands), *op.outputs]
    weights = next(array for array in arrays if array.dtype[0] in "fb" and len(array.shape) == 3)
    return 2 * int(scope[1]) * math.prod(weights.shape[1:])
