"""When a change is worth compiling, and when its compiled program makes it a finding."""

from workbench.programs.diagnosis.sketch import Sketch
from workbench.programs.report import Report

# A finding must save one of these shares of the program's total, and more than a small program's noise.
TRAFFIC_SHARE = 0.15
TRAFFIC_SHARE_OF_A_CHOICE = 0.4  # where the program may have meant it, as sequence parallelism spends traffic on memory
MEMORY_SHARE = 0.05
DONATED_SHARE = 0.01
FLOPS_SHARE = 0.25
LEAST_BYTES = 2**19
LEAST_FLOPS = 1e8
TOLERATED_GROWTH = 0.1  # of the memory and the work, in a fix for the traffic
_TOLERATED_SLOWDOWN = 1.02
_TRAFFIC_FOR_MEMORY = 1.25  # the bytes of traffic that a slower fix may add for each byte of memory that it saves


def traffic(report: Report) -> float:
    """A loop of unknown length counts once, so that such a program can be diagnosed too."""
    return sum((c.bytes or 0) * (1 if c.count is None else c.count) for c in report.collectives)


def saves(saved: float, total: float, share: float, least: float = LEAST_BYTES) -> bool:
    return saved >= max(share * total, least)


def saves_work(now: Sketch | Report, then: Sketch | Report, total: float) -> bool:
    return saves(now.flops - then.flops, total, FLOPS_SHARE, LEAST_FLOPS)


def is_promising(report: Report, now: Sketch, then: Sketch, is_for_memory: bool) -> bool:
    """A sketch is rough. Where it reshards a weight, XLA may move activations, so any gain may be a large one."""
    is_better = then.traffic < 0.99 * now.traffic
    saved = min(is_better * (max(now.traffic, traffic(report)) - then.traffic), traffic(report))
    saves_traffic = saves(saved, traffic(report), TRAFFIC_SHARE / 2) and then.flops <= now.flops * (
        1 + TOLERATED_GROWTH
    )
    saves_memory = is_for_memory and saves(now.held - then.held, report.peak_bytes or 0, MEMORY_SHARE)
    return saves_traffic or saves_memory or saves_work(now, then, report.flops)


def is_confirmed(now: Report, trial: Report, is_for_memory: bool = False, is_a_choice: bool = False) -> bool:
    """Returns whether a compiled fix saves enough of the traffic, the memory or the work, and costs less than that."""
    peak = now.peak_bytes or 0
    saved_traffic = traffic(now) - traffic(trial)
    saved_memory = peak - (trial.peak_bytes or 0)
    is_slower = (trial.seconds or 0) > _TOLERATED_SLOWDOWN * (now.seconds or 0)
    if trial.flops > now.flops * (1 + TOLERATED_GROWTH) + LEAST_FLOPS or now.fits and not trial.fits:
        return False
    if is_for_memory and saves(saved_memory, peak, MEMORY_SHARE):
        is_free = now.seconds is not None and not is_slower
        return is_free or -saved_traffic <= _TRAFFIC_FOR_MEMORY * saved_memory or now.fits is False and bool(trial.fits)
    if saved_memory < -TOLERATED_GROWTH * peak or is_slower:
        return False
    if saves_work(now, trial, now.flops):
        return True
    is_a_choice |= saved_memory < -MEMORY_SHARE * peak
    return saves(saved_traffic, traffic(now), TRAFFIC_SHARE_OF_A_CHOICE if is_a_choice else TRAFFIC_SHARE)
