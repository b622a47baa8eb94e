"""Counts the FLOPs of one instruction of a compiled program, and the bytes that it reads and writes.

The fused kernels for attention and for experts are opaque calls, whose work follows from their shapes. A product
of a score costs two FLOPs for each element of the head. Only the scores that the causal mask and the window leave
visible are counted. Documents hide more of them, but that depends on the data.
"""

import math
import re

import numpy as np

from workbench.programs.reading.hlo import Array, Computation, Instruction, Module

_ELEMENTWISE = frozenset(
    """abs acos acosh add asin asinh atan2 atanh cbrt cosh cosine divide erf exp2 exponential exponential-minus-one fma
    log log2 log-plus-one logistic maximum minimum multiply negate power remainder rsqrt sine sinh sqrt subtract tan
    tanh""".split()  # noqa: SIM905
)
# What only moves, compares or relabels values. An opcode in neither list is reported as unread.
_NO_ARITHMETIC = frozenset(
    """add-dependency after-all and bitcast bitcast-convert broadcast ceil clamp compare complex concatenate constant
    convert copy count-leading-zeros domain dynamic-reshape dynamic-slice dynamic-update-slice floor gather
    get-dimension-size get-tuple-element imag iota is-finite mulhi not opt-barrier or pad parameter partition-id popcnt
    real reduce-precision replica-id reshape reverse rng rng-bit-generator rng-get-and-update-state round-nearest-afz
    round-nearest-even scatter select select-and-scatter set-dimension-size shift-left shift-right-arithmetic
    shift-right-logical sign slice sort stochastic-convert topk transpose tuple xor""".split()  # noqa: SIM905
)
_CALLS_WITHOUT_ARITHMETIC = re.compile(
    r"Sharding|AllocateBuffer|CreateBuffer|Assume\w*|Concat\w*|SliceToDynamic|PadToStatic|AsyncCollective\w+|(__gpu\$)?TopK"
)
_LIBRARY_PRODUCTS = re.compile(r"__cublas\$(gemm|lt\$matmul(\$f8)?)|__triton_gemm")
# For each cuDNN call, which of (operand 0, operand 1, result) are the forward convolution's input, kernel and output.
_CUDNN_ROLES = {
    "__cudnn$convForward": (0, 1, 2),
    "__cudnn$convBiasActivationForward": (0, 1, 2),
    "__cudnn$convBackwardInput": (2, 1, 0),
    "__cudnn$convBackwardFilter": (0, 2, 1),
}
_NO_KERNEL = frozenset(
    ("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all", "add-dependency", "opt-barrier")
)
_READS_A_PART = ("slice", "dynamic-slice", "gather")
_UPDATE_OPERAND = {"dynamic-update-slice": 1, "scatter": -1}  # these write into their first operand, in place
# The forward pass computes the scores and mixes the values. The backward pass computes the scores again, the gradient
# of the weights, and those of the query, key and value. Where it is two kernels, each computes the first two.
_FORWARD, _BACKWARD, _QUERY_GRADIENT, _KEY_AND_VALUE_GRADIENTS = 2, 5, 3, 4
EVEN_LOAD = re.compile(r"even_load_of_(\d+)_rows")  # the scope in which the built-in experts work


def is_product(op: Instruction) -> bool:
    """Returns whether `op` is a matrix product or a convolution, by XLA itself or by a library."""
    return (
        op.kind in ("dot", "convolution") or op.target in _CUDNN_ROLES or bool(_LIBRARY_PRODUCTS.fullmatch(op.target))
    )


def instruction_flops(op: Instruction, body: Computation) -> float | None:
    """Returns two FLOPs per multiply-add and one per other element computed, or None if they cannot be read."""
    if is_product(op):
        arrays = (*(body[name].results[0] for name in op.operands[:2]), op.outputs[0])
        if "dim_labels=" in op.attributes:
            return _convolution_flops(op, *(arrays[role] for role in _CUDNN_ROLES.get(op.target, (0, 1, 2))))
        if op.kind == "dot" or "lhs_contracting_dimensions" in op.attributes:
            contracted = op.numbers(r'lhs_contracting_dim(?:ension)?s\\?"?[=:] ?[{\[]([^}\]]*)')
            return 2 * arrays[2].size * math.prod(arrays[0].shape[dim] for dim in contracted)
        return None
    if op.kind in _ELEMENTWISE:
        return (2 if op.kind == "fma" else 1) * op.outputs[0].size if op.outputs[0].dtype[0] in "fbc" else 0
    if op.kind in ("reduce", "reduce-window", "scan"):
        return body[op.operands[0]].results[0].size
    return 0 if op.kind in _NO_ARITHMETIC or _CALLS_WITHOUT_ARITHMETIC.fullmatch(op.target) else None


def _convolution_flops(op: Instruction, image: Array, kernel: Array, output: Array) -> float | None:
    """Counts only the taps that meet a real element.

    A TPU writes a matrix product as a convolution whose window lies mostly on padding, or on the holes of a dilation.
    """
    if not (labels := re.search(r"dim_labels=(\w+)_(\w+)->(\w+)", op.attributes)):
        return None
    image_size, kernel_size, output_size = (
        dict(zip(names, array.shape)) for names, array in zip(labels.groups(), (image, kernel, output))
    )
    found = re.search(r"window=\{([^}]*)\}", op.attributes)
    window = {name: values.split("x") for name, values in re.findall(r"(\w+)=(\S+)", found[1] if found else "")}

    def setting(name: str, dim: int, default: int) -> int:
        return int(window[name][dim].split("_")[0]) if name in window else default

    multiply_adds = output_size["b"] * output_size["f"] * kernel_size["i"]
    for dim in range(len(image.shape) - 2):
        spread = setting("lhs_dilate", dim, 1)
        last = (image_size[str(dim)] - 1) * spread
        starts = np.arange(output_size[str(dim)]) * setting("stride", dim, 1) - setting("pad", dim, 0)
        taps = (starts + tap * setting("rhs_dilate", dim, 1) for tap in range(kernel_size[str(dim)]))
        multiply_adds *= sum(int(np.count_nonzero((at >= 0) & (at <= last) & (at % spread == 0))) for at in taps)
    return 2 * multiply_adds


def streamed_bytes(module: Module, body: Computation, op: Instruction) -> int:
    """Returns what `op` moves if it reads each input once. What a fusion passes on inside itself is free."""
    if op.kind in _NO_KERNEL or op.target in ("AllocateBuffer", "CreateBuffer"):
        return 0
    if op.kind != "fusion":
        return _written(body, op) + sum(_read_by(op, body[name]) for name in op.operands)
    (callee,) = op.callees("calls")
    fused = module.computations[callee]
    inputs = (inner for inner in fused.values() if inner.opcode == "parameter")
    return _written(fused, fused.root) + sum(_read(fused, parameter) for parameter in inputs)


def _read(body: Computation, value: Instruction) -> int:
    uses = (_read(body, user) if user.opcode == "bitcast" else _read_by(user, value) for user in body.users(value))
    return value.bytes if value.root else min(value.bytes, sum(uses))


def _read_by(user: Instruction, value: Instruction) -> int:
    if user.operands[0] == value.name and user.kind in _READS_A_PART:
        return sum(array.bytes for array in user.outputs)
    return 0 if user.operands[0] == value.name and user.kind in _UPDATE_OPERAND else value.bytes


def _written(body: Computation, op: Instruction) -> int:
    if op.kind in ("tuple", "bitcast"):
        return sum(_written(body, body[name]) for name in op.operands)
    if op.kind in _UPDATE_OPERAND:
        return body[op.operands[_UPDATE_OPERAND[op.kind]]].bytes
    outputs = op.outputs[:1] if op.target.startswith(("__cublas", "__cudnn")) else op.outputs  # the rest is scratch
    return sum(array.bytes for array in outputs)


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


def _transformer_engine(op: Instruction) -> float | None:
    """Its settings give the sizes. Masks 2 to 5 are causal, and it skips what they and a window hide."""
    settings = {name: int(value) for name, value in re.findall(r"(\w+) = (-?\d+) : i\d+", op.attributes)}
    if not {"input_batch", "attn_heads", "q_max_seqlen", "kv_max_seqlen"} <= set(settings):
        return None
    queries, keys, window = settings["q_max_seqlen"], settings["kv_max_seqlen"], settings.get("window_size_left", -1)
    is_causal = settings.get("mask_type", 0) >= 2 and queries == keys
    each = _visible(queries, window + 1 if window >= 0 else None) if is_causal else queries * keys
    width = settings.get("qk_head_dim") or settings.get("head_dim", 0)
    products = _BACKWARD if "backward" in op.target else _FORWARD
    return products * 2 * width * settings["input_batch"] * settings["attn_heads"] * each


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
    if op.target.startswith("te_fused_attn"):
        return _transformer_engine(op)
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
