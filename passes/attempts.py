"""Rewriting one input again and again, each time from a fresh reading and with more ops pinned."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from google.protobuf.message import DecodeError

from mprewrite.analysis.constants import Spread
from mprewrite.analysis.endpoints import Endpoint, find_endpoints
from mprewrite.analysis.training.steps import Training
from mprewrite.errors import ModelError
from mprewrite.ir.graph import NodeKey
from mprewrite.ir.model import Model
from mprewrite.options import Options
from mprewrite.passes.context import Context, Pass
from mprewrite.passes.pipeline import LOWERING, REPAIRS, run_passes
from mprewrite.passes.precision.choices import confirm_choices
from mprewrite.passes.selection import apply_selection
from mprewrite.passes.swapping import settle_swaps


class Attempts:
    def __init__(self, read: Callable[[], Model], options: Options, announce: Callable[[str], None]) -> None:
        self._read, self.options, self._announce = read, options, announce
        self._spreads: dict[str, Spread] = {}
        self.pins: dict[NodeKey, str] = {}
        self.overflows: dict[NodeKey, float] = {}

    def endpoints(self) -> list[Endpoint]:
        """Of the input itself, because passes leave loose ends that are no outputs."""
        return find_endpoints(Training(self._run((), {}).model), self.options.signature)

    def repaired(self) -> Context:
        """The float32 reference."""
        return self._run(REPAIRS, {})

    def planned(self) -> Context:
        """The reference, with the plan marked on its nodes."""
        return self._run((*REPAIRS, LOWERING[0]), {})

    def lowered(self, more_pins: Mapping[NodeKey, str] | None = None) -> Context:
        context = self._run((*REPAIRS, *LOWERING), more_pins or {})
        if context.report.changed:
            settle_swaps(context)
        confirm_choices(context.model, context.options, context.report)
        return context

    def _run(self, passes: tuple[Pass, ...], more_pins: Mapping[NodeKey, str]) -> Context:
        self._announce("read")
        model = self._read()
        apply_selection(model, self.options)
        pins = {**more_pins, **self.pins}
        context = Context(model, self.options, pins=pins, overflows=self.overflows, spreads=self._spreads)
        try:
            run_passes(passes, context, self._announce)
        except DecodeError as error:  # Collections and savers hold serialized messages, which passes open.
            raise ModelError(f"The model holds a damaged message ({error}). Copy or export it again.") from error
        return context
