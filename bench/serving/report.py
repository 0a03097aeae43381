"""The benchmark's tables and plot. `python -m bench.serving.report FILE` makes them again."""

import json
import sys
from pathlib import Path
from statistics import fmean

import numpy

from bench.limiter.report import COLOURS, _table
from bench.limiter.systems import Aliquot, Bare
from bench.serving import overlap
from bench.serving.cases import BOOKED, SERVERS


def _pairs(results):
    """For each server, trainer and system: the figures, mostly as ratios to each alone with no limiter."""
    for server in SERVERS:
        if not (bare := results.get(server, {}).get(Bare.name)):
            continue
        for system, trainers in results[server].items():
            for trainer, seen in trainers.items():
                if "rate" not in seen:
                    continue
                alone = bare[trainer.removesuffix(BOOKED)]["alone"]
                ratios = {
                    name: seen[name] / seen["server alone"][name]
                    for name in seen
                    if name[-3:] in ("p50", "p99")
                }
                ratios["part"] = 100 * seen["rate"] / alone / (1 - seen["busy"])
                yield server, trainer, system, seen | ratios | {"rate alone": alone}


def _interval(seen, name, rank):
    """Where the ratio falls in 90% of resamples. They draw whole requests, which a slow host delays."""
    draws = numpy.random.default_rng(0)

    def resample(served):
        requests = numpy.reshape(served[name], (len(served["first"]), -1))
        return numpy.percentile(draws.choice(requests, (2000, len(requests))), rank, axis=(1, 2))

    ratios = resample(seen) / resample(seen["server alone"])
    return "{:.2f} to {:.2f}".format(*numpy.percentile(ratios, [5, 95]))


def priority(results):
    """Prints its tables and yields its targets, as the next three do."""
    columns = {
        "token_p50": ("Token p50", "{:.3f}x"),
        "token_p99": ("Token p99", "{:.3f}x"),
        "first_p50": ("First token p50", "{:.3f}x"),
        "first_p99": ("First token p99", "{:.3f}x"),
        "part": ("Trainer's part of the time left", "{:.1f}%"),
        "with_doors": ("Its time in graphs with doors", "{:.0f}%"),
        "without_doors": ("In graphs without", "{:.0f}%"),
    }
    rows, alone, intervals = {}, {}, {}
    for server, trainer, system, seen in _pairs(results):
        case = f"{server} beside {trainer}"
        rows[f"{case}: {system}"] = {
            title: form.format(seen[name]) for name, (title, form) in columns.items() if name in seen
        }
        alone[f"{case}: {system}"] = {
            columns[name][0]: f"{ms:.2f} ms" for name, ms in seen["server alone"].items() if name in columns
        } | {"Trainer": f"{seen['rate alone']:.2f} steps/s"}
        if system != Aliquot.name:
            continue
        intervals[case] = {
            "Requests": len(seen["first"]),
            "Token p99": _interval(seen, "tokens", 99),
            "First token p50": _interval(seen, "first", 50),
        }
        first = 1.2 if trainer.startswith("llama") else 1.1
        yield f"{case}: token p99 within 1.05x", seen["token_p99"] <= 1.05
        yield f"{case}: first token's median within {first}x", seen["first_p50"] <= first
        yield f"{case}: the trainer gets 90% of the time left", seen["part"] >= 90
        if trainer == "graph":
            same = seen["digest"] == results[server][Bare.name][trainer]["digest"]
            yield f"{case}: the same weights with doors", same and bool(seen["digest_with_doors"])
    if rows:
        _table("Each alone", alone)
        _table("As a ratio to each alone", rows)
    if intervals:
        _table("90% intervals of Aliquot's ratios", intervals)


def cost(results):
    if not (rates := results.get("cost", {}).get(Aliquot.name)):
        return
    percents = {name: 100 * fmean(each) / fmean(rates[Bare.name]) for name, each in rates.items()}
    _table("A graph trainer", {name: {"% of no limiter": f"{each:.1f}"} for name, each in percents.items()})
    for name, least in (("alone", 99.5), ("beside an idle higher tenant", 98)):
        yield f"a graph trainer keeps {least}% {name}", percents[name] >= least


def small(results):
    if not (by_system := results.get("small")):
        return
    rows = {}
    for system, cases in by_system.items():
        for case, seen in cases.items():
            figures = f"{seen['rate']:.0f}/s; p99 {min(seen['p99']):.2f} to {max(seen['p99']):.2f} ms"
            rows.setdefault(case, {})[system] = figures
            if system == Aliquot.name and (bare := by_system.get(Bare.name, {}).get(case)):
                yield f"{case}: p99 within 1.15x of no limiter", max(seen["p99"]) <= 1.15 * max(bare["p99"])
                yield f"{case}: 99% of its requests", seen["rate"] >= 0.99 * bare["rate"]
    _table("Equal small servers", rows)


def instantiation(results):
    by_system = results.get("instantiation", {})
    if len(by_system) < 2:
        return
    rows = {}
    for kind, bare in by_system[Bare.name].items():
        ours = by_system[Aliquot.name][kind]
        rows[kind] = {Bare.name: f"{bare:.1f} ms", Aliquot.name: f"{ours:.1f} ms, {ours / bare:.2f}x"}
        yield f"instantiation within 1.2x: {kind}", ours <= 1.2 * bare
    _table("Instantiating 500 graphs", rows)


def plot(results, path):
    pairs = [each for each in _pairs(results) if not each[1].endswith(BOOKED)]
    if not pairs:
        return
    from matplotlib.figure import Figure

    cases = list(dict.fromkeys(pair[:2] for pair in pairs))
    systems = list(dict.fromkeys(pair[2] for pair in pairs))
    panels = {
        "token_p99": ("Token p99, as a ratio to alone", "%.2f", 1),
        "first_p50": ("First token's median, likewise", "%.2f", 1),
        "rate": ("Trainer, steps a second", "%.1f", None),
    }
    figure, height = Figure((9.6, 1.2 + 0.75 * len(cases)), layout="constrained"), 0.8 / len(systems)
    for axes, (name, (title, form, line)) in zip(
        figure.subplots(1, 3, sharey=True), panels.items(), strict=True
    ):
        for index, system in enumerate(systems):
            own = [pair for pair in pairs if pair[2] == system]
            places = [cases.index(pair[:2]) + (index + 0.5) * height - 0.4 for pair in own]
            bars = axes.barh(
                places, [pair[3][name] for pair in own], height, color=COLOURS[system], label=system
            )
            axes.bar_label(bars, fmt=form, padding=2, fontsize=8)
        if line:
            axes.axvline(line, color=COLOURS["alone"], linewidth=0.6)
        axes.set_yticks(range(len(cases)), [f"{server}\nbeside {trainer}" for server, trainer in cases])
        axes.set(xlabel=title, ylim=(len(cases) - 0.5, -0.5), xmargin=0.15)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, dpi=120, metadata={"Software": None})


def show(results, path):
    """Returns whether all targets are met."""
    print(f"{results['gpu']}, driver {results['driver']}")
    targets = dict(
        target for part in (priority, cost, small, instantiation, overlap.report) for target in part(results)
    )
    _table("Target", {name: {"met": "yes" if met else "NO"} for name, met in targets.items()})
    plot(results, path)
    return all(targets.values())


if __name__ == "__main__":
    show(json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[1]).with_suffix(".png"))
