"""The order in which the search pins groups of ops, and how many of them it tries next."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

from mprewrite.ir.graph import NodeKey
from mprewrite.verification.harms import Harms

Groups = list[list[NodeKey]]

_GROWTH = 4
_LEAST_GAIN = 0.01  # The share of the work that makes one more try worth its time.
_LEAST_STEP = 0.04
# A pin that costs 1% of the work and removes 4% of the harm that the outputs can bear is kept, for inputs not yet seen.
_BARGAIN = 4


@dataclass(frozen=True)
class Ranking:
    """Groups of ops, of which the search pins the first so many."""

    groups: Groups
    prices: list[float]  # Of pinning none of the groups, the first, the first two, and so on.
    fewest: int  # So many groups are pinned in any case.
    first_try: int  # How many groups to pin first.
    first_step: float  # How much more to pay if that is too few.
    past_jumps: int = 0  # With this many pinned, no choice can change. Growth starts afresh from there.

    @classmethod
    def by_suspicion(cls, groups: Groups) -> Ranking:
        """Return the ranking of groups that are in order already, and that each count as one."""
        first = min(1, len(groups))
        return cls(groups, list(range(len(groups) + 1)), first, first, 3)

    @classmethod
    def by_harm(cls, by_endpoint: list[Harms], half: list[NodeKey]) -> Ranking:
        """Rank by the harm removed for each unit of work. The half ops that no suspect holds come last."""
        left, groups, costs = dict.fromkeys(half), [], []
        bargains, needed, past_jumps = 1, 1, 0
        harm_left = [1.0 for _ in by_endpoint]
        numbered = [(number, suspect) for number, harms in enumerate(by_endpoint) for suspect in harms.suspects]
        for number, suspect in sorted(numbered, key=lambda pair: -pair[1].harm_per_cost):
            if keys := [key for part in suspect.parts for key in part.keys if key in left]:
                groups.append(keys)
                costs.append(suspect.cost / len(by_endpoint))
                for key in keys:
                    del left[key]
            bearable = by_endpoint[number].bearable
            bargains = len(groups) if suspect.harm_per_cost > _BARGAIN * bearable else bargains
            needed = len(groups) if harm_left[number] > bearable else needed
            past_jumps = len(groups) if suspect.may_jump else past_jumps
            harm_left[number] -= suspect.harm
        groups += [[key] for key in reversed(left)]
        prices = [0.0, *accumulate([*costs, *(1 / len(left) for _ in left)])]
        first_try = max(bargains, needed)
        return cls(groups, prices, bargains, first_try, max(prices[first_try] / 4, _LEAST_STEP), past_jumps)

    def growing(self) -> Iterator[int]:
        """Yield ever larger numbers of groups, up to all of them."""
        count, step = self.first_try, self.first_step
        yield count
        while count < len(self.groups):
            count = self._after(count, step)
            step = self.first_step if count == self.past_jumps else step * _GROWTH
            yield count

    def _after(self, count: int, step: float) -> int:
        """Return how many groups can be pinned for `step` more than `count` groups cost, and at least one more."""
        more = max(bisect_right(self.prices, self.prices[count] + step) - 1, count + 1)
        return min(more, self.past_jumps) if count < self.past_jumps else more

    def between(self, too_few: int, enough: int) -> int | None:
        """Return a number of groups that costs about halfway between, unless it could save next to nothing."""
        gap = self.prices[enough] - self.prices[too_few]
        middle = self._after(too_few, gap / 2)
        return middle if middle < enough and self.prices[enough] - self.prices[middle] >= _LEAST_GAIN else None
