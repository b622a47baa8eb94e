"""What a reader of a run should be told, though the run goes on."""

import itertools

from workbench.runs.directory.run_directory import RunDirectory


def describe_damage(run: RunDirectory) -> str:
    """Returns which checkpoints the latest start set aside and the step that it went back to, or "" if none."""
    since_start = itertools.takewhile(lambda event: event["event"] != "starting", reversed(run.events.read()))
    damaged = [event for event in since_start if event["event"] == "damaged"]
    return "\n".join(event.get("message", "") for event in reversed(damaged))
