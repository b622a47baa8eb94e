"""Which of a program's arguments are its state, and which of those are parameters. It is told by what updates them."""

import dataclasses
from collections.abc import Sequence

from workbench.programs.diagnosis.editor import Editor
from workbench.programs.diagnosis.sites import Site
from workbench.programs.reading.flow import Value


@dataclasses.dataclass(frozen=True)
class State:
    """What a program does with its arguments.

    Attributes:
      updates: For each argument of the state, the result that is its next value.
      moments: For each parameter, the other state that its update is made from, such as its momentum.
    """

    updates: dict[Site, Site]
    moments: dict[Site, list[Site]]


def find_state(editor: Editor, results: Sequence[Value]) -> State:
    """`results` says which arguments reach each result element by element."""
    terms = {
        result: [site for site in editor.arguments if site.number in value.terms and site.shape == result.shape]
        for result, value in zip(editor.results, results)
    }
    updates: dict[Site, Site] = {}
    unchanged = {result for result, value in zip(editor.results, results) if value.argument is not None}
    for result in sorted(terms, key=lambda result: len(terms[result])):  # a momentum has fewer than its parameter
        free = (argument for argument in terms[result] if argument not in updates and argument.dtype == result.dtype)
        if argument := next(free, None):
            updates[argument] = result
    is_step = editor.has_backward_pass or any(value.is_overwritten for value in results)
    is_optimizer = any(len(terms[result]) > 1 for result in updates.values() if result not in unchanged)
    if not is_step and not is_optimizer:
        updates.clear()  # it is any layer, such as `x + f(x)`, or NNX handing a model back as it came
    others = {
        argument: [term for term in terms[result] if term is not argument] for argument, result in updates.items()
    }
    moments = {
        argument: [term for term in own if term in updates]
        for argument, own in others.items()
        if not any(argument in theirs for theirs in others.values())
    }
    return State(updates, moments)
