"""Times each step of the GEMM ladder, and keeps the table and the plot of docs/optimisation.md.

python -m benchmarks.sweeps.ladder          # on a GPU: rewrites the table
python -m benchmarks.sweeps.ladder --plot   # anywhere: redraws the plot from the table
"""

import argparse
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch

import hpc_ops
from benchmarks.runner.case import DTYPES
from hpc_ops.gemm.routes.ladder import STEPS
from hpc_ops.profiling import measure

PAGE = Path(__file__).parents[2] / "docs" / "optimisation.md"
_MEASURED = re.compile(r"(?<=<!-- measured -->\n).*(?=<!-- end -->)", re.S)
_ALGORITHMS = (*STEPS, "pipelined", "wgmma", "cublas")
_COLUMNS = [(dtype, side) for dtype in ("bf16", "fp32") for side in (2048, 4096)]
_PLOTTED = {"bf16 4096³": "#1f6fb2", "fp32 4096³": "#d9822b"}

# TFLOP/s, by algorithm and then by column.
Rates = dict[str, dict[str, float]]


def measure_rates() -> Rates:
    rates: Rates = {}
    for dtype, side in _COLUMNS:
        a, b = torch.randn(2, side, side, dtype=DTYPES[dtype], device="cuda")
        offered = {plan.algorithm for plan in hpc_ops.candidates(hpc_ops.matmul, a, b)}
        for name in filter(offered.__contains__, _ALGORITHMS):
            timed = measure(partial(hpc_ops.matmul, algorithm=name), a, b, samples=3)
            rates.setdefault(name, {})[f"{dtype} {side}³"] = 2e-6 * side**3 / timed.time_us
    return rates


def table(rates: Rates) -> str:
    columns = list(next(iter(rates.values())))
    lines = [["`algorithm=`", *columns], ["---", *["--:"] * len(columns)]]
    lines += [[f"`{name}`", *(f"{row[c]:.3g}" for c in columns)] for name, row in rates.items()]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def rates_in(page: str) -> Rates:
    lines = re.findall(r"^\| (.*) \|$", _MEASURED.findall(page)[0], re.M)
    (_, *columns), _, *rows = (line.replace("`", "").split(" | ") for line in lines)
    return {name: dict(zip(columns, map(float, row), strict=True)) for name, *row in rows}


def plot(rates: Rates, file: Path) -> None:
    from matplotlib import figure, rc_context

    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "ladder"}):
        drawing = figure.Figure((7.5, 3.4), layout="constrained")
        axes = drawing.subplots()
        for column, colour in _PLOTTED.items():
            steps = {name: row[column] for name, row in rates.items() if name != "cublas"}
            axes.plot(list(steps), list(steps.values()), "o-", color=colour, label=column)
            axes.axhline(rates["cublas"][column], color=colour, linestyle=":", label="cuBLAS")
        axes.set(yscale="log", ylabel="TFLOP/s")
        axes.minorticks_off()
        axes.yaxis.set_major_formatter("{x:g}")
        axes.tick_params("x", labelrotation=25)
        axes.legend(loc="lower right", ncols=2)
        drawing.savefig(file, metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--plot", action="store_true", help="only redraw; needs matplotlib")
    page = PAGE.read_text(encoding="utf-8")
    if parser.parse_args(arguments).plot:
        return plot(rates_in(page), PAGE.with_name("ladder.svg"))
    if not torch.cuda.is_available():
        parser.error("measuring needs a GPU")
    setup = f"{torch.cuda.get_device_name()}, with torch {torch.__version__}"
    measured = f"TFLOP/s on an {setup}:\n\n{table(measure_rates())}"
    print(measured)
    PAGE.write_text(_MEASURED.sub(measured, page), encoding="utf-8")


if __name__ == "__main__":
    main()
