"""Marks a reader's prediction against the compiler's answer."""

import math
import re
from collections.abc import Collection
from numbers import Real
from typing import Any

from workbench.arguments import wrong_type

_TOLERANCE = 0.01


def _names(value: Any) -> list[str]:
    """Returns a name, or several in any order, in one spelling. "none" is no name."""
    parts = value if isinstance(value, Collection) and not isinstance(value, str) else re.split(r",| and ", str(value))
    names = {re.sub(r"[\s_]+", "-", str(part).strip().lower()) for part in parts}
    return sorted(names - {"", "none"})


def _letters(value: Any) -> set[str]:
    """Returns the names without what joins their words, so that AllToAll is all-to-all."""
    return {name.replace("-", "") for name in _names(value)}


def _plain(value: Any) -> Any:
    """Returns an array without dimensions as a Python number."""
    return value.item() if getattr(value, "shape", None) == () else value


def mark(question: str, prediction: Any, answer: Any, why: str) -> None:
    """Prints a question and, once there is a prediction, whether it is right and why.

    Args:
      question: What to predict.
      prediction: The reader's. With None, the answer stays hidden.
      answer: A whole number, which a prediction must equal; another number, which it must meet within 1%; or names,
        whose order does not matter.
      why: The explanation.

    Example:
      wb.mark("Which collective sums the rows?", "all-reduce", report.table().kind, "Each device has a partial sum.")
    """
    if prediction is None:
        print(f"{question}\nPut your prediction in place of None, and run the cell again.")
        return
    prediction, answer = _plain(prediction), _plain(answer)
    if isinstance(answer, Real):
        if not isinstance(prediction, Real):
            raise wrong_type("The prediction", "a number", prediction)
        is_whole = float(answer).is_integer()
        right = math.isclose(prediction, answer, rel_tol=1e-9 if is_whole else _TOLERANCE)
        shown = f"{answer:,.0f}" if is_whole or abs(float(answer)) >= 1000 else f"{answer:.4g}"
    else:
        right = _letters(prediction) == _letters(answer)
        shown = ", ".join(_names(answer)) or "none"
    verdict = "Right." if right else f"Not {prediction!r}."
    print(f"{question}\n{verdict} The compiler's answer: {shown}. {why}")
