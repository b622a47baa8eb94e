"""The default rules, and those that the mesh axes `context`, `expert` and `stage` add to any run's own."""

from collections.abc import Sequence

Rules = tuple[tuple[str, tuple[str, ...]], ...]

STAGE = "stage"
DEFAULT_RULES: Rules = (
    ("batch", ("data", "fsdp")),
    ("expert", ("expert",)),
    ("vocab", ("tensor",)),
    ("heads", ("tensor",)),
    ("kv_heads", ("tensor",)),
    ("mlp", ("tensor",)),
    ("embed", ("fsdp",)),
    ("layers", ()),
    ("head_dim", ()),
    ("norm", ()),
)


def _also_over(rules: Rules, axis: str, splits_rows: bool) -> Rules:
    """Has `axis` split the weights that fsdp does, and perhaps the rows. Each old rule stays, as the fallback."""
    extended = []
    for name, axes in rules:
        if splits_rows if name == "batch" else "fsdp" in axes:
            extended.append((name, (*axes, axis)))
        extended.append((name, axes))
    return tuple(extended)


def _is_named(rules: Rules, axis: str, apart_from: str | None = None) -> bool:
    return any(axis in (name, *axes) for name, axes in rules if name != apart_from)


def with_context(rules: Rules) -> Rules:
    """The axis splits time, and weights as fsdp does."""
    if _is_named(rules, "context"):
        return rules
    return (*_also_over(rules, "context", splits_rows=False), ("context", ("context",)))


def with_experts(rules: Rules) -> Rules:
    """The axis splits the experts. Outside them, it splits rows and weights as fsdp does."""
    if _is_named(rules, "expert", apart_from="expert") or "expert" not in dict(rules).get("expert", ["expert"]):
        return rules
    return (("expert", dict(rules).get("expert", ("expert",))), *_also_over(rules, "expert", splits_rows=True))


def allows_pipeline(rules: Rules) -> bool:
    """Rules that give the axis `stage` another job than the layers keep that meaning."""
    return "batch" in dict(rules) and not _is_named(rules, STAGE, apart_from="layers")


def with_stages(rules: Rules) -> Rules:
    """The axis splits the layers. For the embedding and the head, it splits rows and weights as fsdp does.

    So it does for the stored weights of layers whose count it does not divide.
    """
    return (("layers", (STAGE,)), *_also_over(rules, STAGE, splits_rows=True))


def within_a_stage(rules: Sequence[tuple[str, tuple[str, ...]]]) -> Rules:
    """The inverse of `with_stages`, but that a stack of layers is still split."""
    return tuple((name, axes) for name, axes in rules if name == "layers" or STAGE not in axes)
