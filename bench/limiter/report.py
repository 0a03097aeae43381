"""The benchmark's tables and plots. `python -m bench.limiter.report FILE` makes them again."""

import json
import sys
from pathlib import Path
from statistics import fmean, median

from bench.limiter.systems import MPS, Aliquot, Bare, Bursting

COLOURS = {Aliquot.name: "#1f6feb", Bare.name: "#6e7781", "MPS": "#2da44e", "alone": "#000000"}
OTHER_COLOUR = "#d4760a"


def _table(title, cells):
    """`cells` is by row, then by column."""
    columns = list(dict.fromkeys(column for row in cells.values() for column in row))
    print(f"\n| {title} | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 1)}")
    for name, row in cells.items():
        print(f"| {name} | {' | '.join(str(row.get(column, '-')) for column in columns)} |")


def _by_case(by_system, describe):
    cases = dict.fromkeys(case for row in by_system.values() for case in row)
    return {
        case: {system: describe(case, row[case]) for system, row in by_system.items() if case in row}
        for case in cases
    }


def _each(by_case, describe):
    return {case: {system: describe(row, system) for system in row} for case, row in by_case.items()}


def _targets(results):
    _table("Target", {name: {"met": "yes" if met else "NO"} for name, met in results["targets"].items()})


def memory(results):
    def describe(_, answer):
        return answer.get("error") or f"{answer['held_mib']:.0f} (peak {answer['peak_mib']:.0f})"

    _table("MiB on the card", _by_case(results, describe))


def checkpoints(results):
    def describe(_, answer):
        return f"{answer['credited_mib']}, {answer['charged_mib']}"

    _table("MiB credited, charged again", _by_case(results["answers"], describe))
    _targets(results)


def programs(results):
    _table("Digest", {name: row for name, row in results.items() if isinstance(row, dict)})
    print(*(f"\n{name}: {text}" for name, text in results.items() if isinstance(text, str)))


def reach(results):
    def describe(_, answer):
        return answer.get("error") or f"{answer['given_mib']}, then status {answer['status']}"

    _table("MiB given", _by_case(results["answers"], describe))
    _targets(results)


def calls(results):
    def describe(figure, values):
        return f"{median(values):.2f} ({median(values) / median(results[Bare.name][figure]):.3f}x)"

    _table("Microseconds", _by_case(results, describe))


def caps(results):
    def describe(name, by_cap):
        (full_speed,) = results[Bare.name][name].values()
        return ", ".join(
            f"{run['busy']:.1f} ({100 * run['rate'] / full_speed['rate']:.0f})" for run in by_cap.values()
        )

    _table("GPU time (throughput) at each cap, %", _by_case(results, describe))


def throughput(results):
    _table(
        "% of bare",
        _each(results, lambda row, system: f"{100 * fmean(row[system]) / fmean(row[Bare.name]):.1f}"),
    )


def shares(results):
    def describe(row, system):
        return f"{' / '.join(f'{part:.1f}' for part in row[system])} = {sum(row[system]):.1f}"

    _table("% of GPU time", _each({mix: row for mix, row in results.items() if Bare.name in row}, describe))
    _table("Alone", _each(results["alone"], lambda row, figure: f"{row[figure]:.1f}"))


def tail(results):
    def describe(row, system):
        run = row[system]
        return f"{run['p99']:.2f} ms ({run['p99'] / results['alone']['p99']:.2f}x), {run['background']:.0f}%"

    def divide(row, system):
        requests = sorted(zip(row[system]["latencies"], row[system]["launching"], strict=True))
        total, launching = map(fmean, zip(*requests[-len(requests) // 20 :], strict=True))
        return f"{launching:.2f} + {total - launching:.2f}"

    backgrounds = {name: row for name, row in results.items() if Bare.name in row}
    _table("p99, background", _each(backgrounds, describe))
    alone = {"none": {Bare.name: results["alone"]}}
    _table("Slowest 5%, ms in the launch + after it", _each(alone | backgrounds, divide))


def sixteen(results):
    rates = {system: [run["rate"] for run in runs] for system, runs in results.items()}
    cells = {
        system: {
            "Jain": f"{sum(own) ** 2 / len(own) / sum(rate**2 for rate in own):.4f}",
            "total, % of no limiter": f"{100 * sum(own) / sum(rates[Bare.name]):.1f}",
            "CPU cores for each": f"{fmean(run['cores'] for run in results[system]):.2f}",
        }
        for system, own in rates.items()
    }
    _table("16 tenants", cells)


def awkward(results):
    _table("Case", results)


def mps(results):
    def held(_, answer):
        return f"{answer[0]:.0f}" + ("" if answer[1] else " (never refused)")

    def speed(row, system):
        return " / ".join(f"{100 * rate / fmean(row[MPS.name]):.1f}" for rate in row[system])

    _table("MiB on the card, under a limit of", _by_case(results["memory"], held))
    _table("Two tenants' throughput in each run, % of plain MPS", _each(results["rates"], speed))
    _targets(results)


def monitor(results):
    sources = ("aliquot metrics", "nvidia-smi")
    _table(
        "Figure", {name: dict(zip(sources, pair, strict=True)) for name, pair in results["device"].items()}
    )
    _table("% of GPU time", _each(results["gpu_time"], lambda row, source: f"{row[source]:.1f}"))
    _targets(results)


def _plot_shares(axes, results):
    runs = {system: parts for system, parts in results["trainers"].items() if system != Bursting.name}
    for place, (system, parts) in enumerate(runs.items()):
        positions = [tenant + 0.8 * (place + 0.5) / len(runs) - 0.4 for tenant in range(3)]
        axes.bar(positions, parts, 0.75 / len(runs), label=system, color=COLOURS.get(system, OTHER_COLOUR))
    axes.hlines([10, 30, 60], [-0.45, 0.55, 1.55], [0.45, 1.45, 2.45], "black", "dashed", label="share")
    axes.set_xticks(range(3), ["asks for 10%", "asks for 30%", "asks for 60%"])
    axes.set(ylabel="Speed, % of one trainer alone", title="Three trainers on one GPU")


def _plot_tail(axes, results):
    for system, run in {"alone": results["alone"], **results["training"]}.items():
        latencies = sorted(run["latencies"], reverse=True)
        slower = [100 * (rank + 1) / len(latencies) for rank in range(len(latencies))]
        axes.semilogy(latencies, slower, label=system, color=COLOURS.get(system, OTHER_COLOUR))
    axes.set_yticks([100, 10, 1], ["100", "10", "1"])
    axes.set(xlabel="Latency, ms", ylabel="Requests at least this slow, %", title="A server beside a trainer")


def show(results, folder):
    tables = {
        table.__name__: table
        for table in (
            memory,
            checkpoints,
            programs,
            reach,
            calls,
            caps,
            throughput,
            shares,
            tail,
            sixteen,
            awkward,
            mps,
            monitor,
        )
    }
    for name, result in results.items():
        tables.get(name, lambda result, name=name: print(f"\n{name}: {result}"))(result)

    for name, plot in {"shares": _plot_shares, "tail": _plot_tail}.items():
        if name in results:
            from matplotlib.figure import Figure

            figure = Figure((6.4, 3.4), layout="constrained")
            plot(axes := figure.subplots(), results[name])
            figure.legend(loc="outside right upper", frameon=False)
            axes.spines[["top", "right"]].set_visible(False)
            figure.savefig(folder / f"{name}.png", dpi=120, metadata={"Software": None})


if __name__ == "__main__":
    show(json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[1]).parent)
