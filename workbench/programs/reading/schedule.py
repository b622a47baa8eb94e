"""The clock of one computation. Kernels run one after another, and so do collectives, beside them."""

import collections
import dataclasses
from collections.abc import Iterable, Iterator

from workbench.programs.records import Span


@dataclasses.dataclass
class Cost:
    """What an instruction or a computation asks of one device.

    Attributes:
      busy: Seconds in which it computes.
      linked: Seconds in which its links carry collectives.
      seconds: From start to end. It is less than the sum of those two where they overlap.
      spans: Its schedule, if it has collectives.
    """

    flops: float = 0.0
    products: int = 0
    busy: float = 0.0
    linked: float = 0.0
    seconds: float = 0.0
    spans: tuple[Span, ...] = ()

    @property
    def totals(self) -> tuple:
        return self.flops, self.products, self.busy, self.linked, self.seconds


class Schedule:
    """While the links are busy, a kernel takes `slowdown` times as long."""

    def __init__(self, slowdown: float = 1.0):
        self._slowdown = slowdown
        self._total = Cost()
        self._spans: list[Span] = []
        self._links_free: tuple[float, int | None] = (0.0, None)  # when, and after which collective
        self._arrivals: dict[str, tuple[float, int | None]] = {}

    def _wait_until(self, time: float, collective: int | None) -> None:
        if time > self._total.seconds:
            self._spans.append(Span("waiting", self._total.seconds, time - self._total.seconds, collective))
            self._total.seconds = time

    def _compute(self, seconds: float) -> None:
        start = self._total.seconds
        self._total.seconds += seconds
        if self._spans and self._spans[-1].lane == "compute":
            start = self._spans.pop().start
        if self._total.seconds > start:
            self._spans.append(Span("compute", start, self._total.seconds - start))

    def add(self, name: str, cost: Cost, is_asynchronous: bool) -> float:
        """Adds an instruction, and returns its time. An asynchronous one overlaps with kernels until `finish`."""
        self._total.flops += cost.flops
        self._total.products += cost.products
        self._total.busy += cost.busy
        self._total.linked += cost.linked
        if not cost.linked:
            beside_links = min(max(0, self._links_free[0] - self._total.seconds), self._slowdown * cost.seconds)
            self._compute(seconds := cost.seconds + beside_links * (1 - 1 / self._slowdown))
            return seconds
        if not is_asynchronous:
            self._wait_until(*self._links_free)
        start = max(self._total.seconds, self._links_free[0])
        shown = [span for span in cost.spans if span.lane == "collective" or not is_asynchronous]
        self._spans += [dataclasses.replace(span, start=start + span.start) for span in shown]
        last = next((span.collective for span in reversed(cost.spans) if span.lane == "collective"), None)
        self._arrivals[name] = self._links_free = (start + cost.seconds, last)
        if not is_asynchronous:
            self._total.seconds = start + cost.seconds
        return cost.seconds

    def rename(self, name: str, new_name: str) -> None:
        self._arrivals[new_name] = self._arrivals.get(name, (0.0, None))

    def finish(self, name: str) -> None:
        self._wait_until(*self._arrivals.get(name, (0.0, None)))

    def close(self) -> Cost:
        self._wait_until(*self._links_free)
        return dataclasses.replace(self._total, spans=tuple(self._spans))


def _waits(spans: Iterable[Span], runs: int) -> Iterator[tuple[int | None, float]]:
    for span in spans:
        if span.lane == "waiting":
            yield span.collective, runs * span.seconds
        yield from _waits(span.inside, runs * span.trips)


def waits_by_collective(spans: Iterable[Span]) -> dict[int | None, float]:
    """Returns the seconds that the device waits for each collective, with loops multiplied out."""
    waits: dict[int | None, float] = collections.defaultdict(float)
    for collective, seconds in _waits(spans, 1):
        waits[collective] += seconds
    return waits
