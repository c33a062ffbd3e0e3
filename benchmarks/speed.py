"""Print the speed tables of docs/benchmarks.md: time in bfloat16 on this CPU, GPU kernels, and bytes written."""

import argparse
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from networks import HERE, KERAS_APPLICATIONS, PRETRAINED, exported

FORM_NAMES = {
    "float32": "float32",
    "grappler": "Grappler",
    "grappler-frozen": "Grappler, frozen",
    "openvino": "OpenVINO",
    "mprewrite": "mprewrite",
}
ByForm = Mapping[str, float]


@dataclass(frozen=True)
class Table:
    """One cost of each form of each model, followed by mprewrite's ratio to each other form."""

    title: str
    unit: float = 1
    shows_speedup: bool = False  # Their cost over ours, and not ours over theirs.

    def markdown(self, costs: Mapping[str, ByForm]) -> str:
        forms = list(next(iter(costs.values())))
        rivals = [form for form in forms if form != "mprewrite"]
        ratios = {model: [self._ratio(cost, rival) for rival in rivals] for model, cost in costs.items()}
        means = map(statistics.geometric_mean, zip(*ratios.values(), strict=True))
        relation = "Speed-up over" if self.shows_speedup else "Share of"
        header = ["Model", *map(FORM_NAMES.__getitem__, forms), *(f"{relation} {FORM_NAMES[form]}" for form in rivals)]
        rows = [header, ["---", *["--:"] * (len(header) - 1)]]
        for model, cost in costs.items():
            rows.append([model, *(_figure(cost[form] / self.unit) for form in forms), *map(_times, ratios[model])])
        rows.append(["Geometric mean", *[""] * len(forms), *map(_times, means)])
        return "\n".join([self.title, "", *(f"| {' | '.join(row)} |" for row in rows), ""])

    def _ratio(self, cost: ByForm, rival: str) -> float:
        share = cost["mprewrite"] / cost[rival]
        return 1 / share if self.shows_speedup else share


def _figure(cost: float) -> str:
    return f"{cost:.1f}" if cost < 10 and cost % 1 else f"{cost:.0f}"


def _times(ratio: float) -> str:
    return f"{ratio:.2f}x"


def describe_cpu(cpuinfo: Path = Path("/proc/cpuinfo")) -> str:
    """Say whether the CPU computes in bfloat16, without which its times mean little."""
    if not cpuinfo.exists():
        return "Whether this CPU has bfloat16 instructions is unknown."
    if {"avx512_bf16", "amx_bf16", "bf16"} & set(cpuinfo.read_text().split()):
        return "This CPU has bfloat16 instructions."
    return "This CPU has no bfloat16 instructions, so these times say nothing about one that has."


def measure(script: str, network: Path, with_onednn: bool) -> Any:
    """Run a script in a process of its own, since TensorFlow reads the oneDNN setting only once."""
    environment = {**os.environ, "TF_ENABLE_ONEDNN_OPTS": str(int(with_onednn)), "TF_CPP_MIN_LOG_LEVEL": "3"}
    return json.loads(subprocess.check_output([sys.executable, HERE / script, network], env=environment))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", type=Path, help="where exported models are kept")
    parser.add_argument("models", nargs="*", default=[*PRETRAINED, *KERAS_APPLICATIONS])
    parser.add_argument("--no-race", action="store_true", help="leave out the times on this CPU")
    options = parser.parse_intermixed_args(argv)
    times, kernels, written = {}, {}, {}
    for model in options.models:
        network = exported(model, options.networks)
        work = measure("gpu_work.py", network, with_onednn=False)
        kernels[model], written[model] = work["kernels"], work["bytes"]
        if not options.no_race:
            times[model] = work["milliseconds"] = measure("cpu_race.py", network, with_onednn=True)
        print(model, json.dumps(work), file=sys.stderr, flush=True)
    for size, words in {"batch": "the held-out batch", "row": "one row"}.items() if times else ():
        title = f"Milliseconds for {words}, with --target cpu, on one thread. {describe_cpu()}"
        print(Table(title, shows_speedup=True).markdown({model: each[size] for model, each in times.items()}))
    print(Table("Kernels that a GPU would launch in float16, with --target gpu.").markdown(kernels))
    print(Table("Megabytes written in float16, with fusion off.", unit=1e6).markdown(written))


if __name__ == "__main__":
    main()
