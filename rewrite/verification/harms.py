"""Finding out how much of a fault each layer causes, by rehearsing ever smaller stretches of the model."""

from __future__ import annotations

import math
from collections.abc import Mapping
from itertools import accumulate, groupby
from typing import NamedTuple

from mprewrite.errors import CannotRun
from mprewrite.verification.parts import Part
from mprewrite.verification.rehearsal import Effect, Rehearsal

_FIRST_STRETCHES = 8
_MOST_RUNS = 18
_LEAST_STAKE = 0.01  # The share of the work that makes two more runs worth their time.
_LEAST_REPRODUCED = 0.3  # Of the real error. With less, its cause is something other than rounding.
_FINER, _PROPORTION = 1 / 64, 2.5  # An ordinary error shrinks with rounding's steps, to within this factor.
_COARSER = 8  # Enough for a few layers to change as many choices as the whole model does.
_CHEAP_CHOICE = 0.125  # Up to this share of the work, all that leads to a choice is kept, so that no luck is needed.
_UNSEEN_JUMPS = 0.01  # The share of the harm that is put down to layers that may change a choice, but did not.
_LEAST_COST = 1e-6


class Suspect(NamedTuple):
    """Ops that are pinned together."""

    parts: list[Part]
    harm: float  # Its share of the harm that all the endpoint's suspects do.
    may_jump: bool  # Whether it leads to a choice that is to blame.

    @property
    def cost(self) -> float:
        return _cost(self.parts)

    @property
    def harm_per_cost(self) -> float:
        return self.harm / max(self.cost, _LEAST_COST)


class Harms(NamedTuple):
    """The layers behind one endpoint's fault."""

    suspects: list[Suspect]
    bearable: float  # The share of the harm with which the outputs probably hold. 1 if that cannot be foreseen.

    def moved(self, places: Mapping[Part, Part]) -> Harms:
        """Return the same harms for another trace of the same layers."""
        suspects = [each._replace(parts=[places[part] for part in each.parts]) for each in self.suspects]
        return self._replace(suspects=suspects)


class _Stretch(NamedTuple):
    parts: list[Part]
    effect: Effect
    is_final: bool  # Whether it is pinned or left as a whole.


def find_harms(rehearsal: Rehearsal, whole: Effect) -> Harms:
    """Return the layers with the harm that each does. `whole` is the effect of rounding them all.

    Raise CannotRun if rounding does not explain the fault.
    """
    least = _LEAST_REPRODUCED * rehearsal.real_error
    leading = [part for part in rehearsal.parts if part.leads_to_choice]
    if whole.error > least:
        return _Survey(rehearsal, whole, leading if leading and _is_jump(rehearsal, whole) else []).harms()
    if leading and rehearsal.effect(set(leading), _COARSER).error > least:
        return _Survey(rehearsal, whole, leading).harms()
    raise CannotRun("rounding does not explain the fault")


def _is_jump(rehearsal: Rehearsal, whole: Effect) -> bool:
    """Return whether the error is out of proportion to the rounding, as that of a changed choice is."""
    in_proportion = whole.error * _FINER
    finer = rehearsal.effect(set(rehearsal.parts), _FINER).error
    return not in_proportion / _PROPORTION < finer < in_proportion * _PROPORTION


class _Survey:
    """Measures stretches of parts, and halves those on which the most work depends.

    Whether a layer changes a choice is largely luck, so the parts in `leading` are rounded more coarsely than in half.
    """

    def __init__(self, rehearsal: Rehearsal, whole: Effect, leading: list[Part]) -> None:
        self._rehearsal, self._whole, self._leading, self._runs = rehearsal, whole, set(leading), 0
        self._allowed = rehearsal.allowed_error
        others = [part for part in rehearsal.parts if part not in self._leading]
        self._stretches: list[_Stretch] = []
        if leading:
            self._add(leading, is_final=_cost(_matmuls(leading)) <= _CHEAP_CHOICE)
        if leading and others and (rest := self._measured(others)).effect.error < self._allowed:
            self._stretches.append(rest)
        elif others:
            self._add(others)
        while self._runs < _MOST_RUNS and self._stake(stretch := max(self._stretches, key=self._stake)) > _LEAST_STAKE:
            place = self._stretches.index(stretch)
            self._stretches[place : place + 1] = map(self._measured, _divided(stretch.parts, 2))

    def _add(self, parts: list[Part], is_final: bool = False) -> None:
        count = 1 if is_final else math.ceil(_FIRST_STRETCHES * _weight(parts, self._rehearsal.parts))
        self._stretches += [self._measured(stretch, is_final) for stretch in _divided(parts, count)]

    def _measured(self, parts: list[Part], is_final: bool = False) -> _Stretch:
        self._runs += 1
        coarseness = _COARSER if parts[0] in self._leading else 1
        effect = self._rehearsal.effect(set(parts), coarseness)
        if effect.error <= coarseness * self._allowed:  # A jump would be just as large with half's own steps.
            effect = Effect(effect.error / coarseness, effect.harm / coarseness**2)
        if not self._leading:  # A fault in few elements must not be outweighed by small errors in all of them.
            in_proportion = self._whole.harm * (effect.error / self._whole.error) ** 2
            effect = effect._replace(harm=min(effect.harm, 2 * in_proportion))
        return _Stretch(parts, effect, is_final or len(parts) == 1)

    def _stake(self, stretch: _Stretch) -> float:
        """Return how much work could be saved by knowing where in the stretch its harm arises."""
        error = stretch.effect.error
        if stretch.is_final or not error:
            return 0
        # Work is only estimated, so many layers count for something even if they seem to cost nothing.
        cost = max(_cost(stretch.parts), len(stretch.parts) / len(self._rehearsal.parts) / 2)
        return cost * (error / max(error, self._allowed)) ** 2

    def harms(self) -> Harms:
        """Return each layer with an equal share of its stretch's harm."""
        rehearsal, found = self._rehearsal, []
        total = sum(stretch.effect.harm for stretch in self._stretches) or 1
        matmuls = set(_matmuls(rehearsal.parts))
        from_matmuls = 1 if self._leading else min(rehearsal.effect(matmuls).harm / (self._whole.harm or 1), 1)
        for stretch in self._stretches:
            layers = [stretch.parts] if stretch.is_final else _layers(stretch.parts)
            for parts in layers:
                may_jump = parts[0] in self._leading
                unseen = _UNSEEN_JUMPS * len(parts) / len(self._leading) if may_jump else 0
                layer = Suspect(parts, stretch.effect.harm / total / len(layers) + unseen, may_jump)
                found += _light_ops_first(layer, from_matmuls)
        return Harms(found, 1 if self._leading else (self._allowed / rehearsal.real_error) ** 2)


def _light_ops_first(layer: Suspect, from_matmul: float) -> list[Suspect]:
    """Return a layer's light ops and its matmul apart, if pinning only the light ops is the better bargain."""
    light = layer._replace(parts=[p for p in layer.parts if not p.is_matmul], harm=layer.harm * (1 - from_matmul))
    matmul = layer._replace(parts=_matmuls(layer.parts), harm=layer.harm * from_matmul)
    return [light, matmul] if light.parts and matmul.parts and light.harm_per_cost > matmul.harm_per_cost else [layer]


def _matmuls(parts: list[Part]) -> list[Part]:
    return [part for part in parts if part.is_matmul]


def _cost(parts: list[Part]) -> float:
    return sum(part.cost for part in parts)


def _weight(some: list[Part], parts: list[Part]) -> float:
    """Return the share that some of the parts make up, by number and by cost alike."""
    return (len(some) / len(parts) + _cost(some) / (_cost(parts) or 1)) / 2


def _layers(parts: list[Part]) -> list[list[Part]]:
    return [list(layer) for _, layer in groupby(parts, lambda part: part.layer)]


def _divided(parts: list[Part], count: int) -> list[list[Part]]:
    """Return up to `count` stretches of about equal weight. A layer is taken apart only once it stands alone."""
    pieces = layers if len(layers := _layers(parts)) > 1 else [[part] for part in parts]
    total = _cost(parts) or 1
    weights = [1 / len(pieces) + _cost(piece) / total for piece in pieces]
    ends = list(accumulate(weights))
    stretches: dict[int, list[Part]] = {}
    for piece, weight, end in zip(pieces, weights, ends, strict=True):
        stretches.setdefault(int(count * (end - weight / 2) / ends[-1]), []).extend(piece)
    return list(stretches.values())
