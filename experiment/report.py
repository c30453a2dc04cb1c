"""Prediction files to results.json and report.md. run.json, if it is there, adds where they came from."""

import importlib.util
import json
import math
from pathlib import Path
from typing import Any

import numpy as np

from ..config import ANOMALY, SMALL_VLM, Refusal
from ..runtime import storage
from ..runtime.settings import flag
from ..runtime.tables import markdown as text
from ..runtime.terminal import printable
from . import folder, paper, predictions, results
from .folder import Job, Run
from .markdown import TITLES, number, table
from .predictions import Table


def introduction(run: Run) -> str:
    flags = []
    for name, value in run.settings.items():
        if value is True:
            flags.append(flag(name))
        elif (
            value is not None
            and value is not False
            and name not in ("folders", "descriptions", "task")
        ):
            flags.append(f"{flag(name)} {value}")
    synthetic = (
        "**synthetic** scenes, described to the VLM as the shapes that they are."
        " They are easy, and say nothing about real footage."
    )
    caution = (
        ". It mostly recognises the scene, and cannot clear a false alarm."
        if run.data and run.vlm == SMALL_VLM
        else ""
    )
    machine = ", ".join(f"{name} {value}" for name, value in run.machine.items())
    lines = [
        f"Data: {text(run.data) if run.data else synthetic}",
        f"CNN: {text(run.cnn)}",
        f"VLM: {text(folder.public_name(run.vlm))}{caution}",
        f"Commit: {run.commit}",
        f"Settings: {text(' '.join(flags))}",
        *[f"Machine: {text(machine)}"] * bool(machine),
        *map(text, run.notes),
    ]
    return "\n".join(f"- {line}" for line in lines)


def unlabelled(systems: dict[str, dict]) -> str:
    counts = [
        f"{result['no_label']} in {text(name)}"
        for name, result in systems.items()
        if result.get("no_label")
    ]
    remedy = "They count as wrong. If it failed, the same command asks again for those alone."
    return f"The VLM gave no label for some videos: {', '.join(counts)}. {remedy}" if counts else ""


def videos_table(run: Run | None, widest: Table) -> str:
    classes = list(run.settings["folders"]) if run else widest.classes.names
    counts = {}
    if run and run.sites:
        counts["train"] = np.sum(run.sites, 0).tolist()
        counts |= {f"train at site-{n}": site for n, site in enumerate(run.sites)}
    counts["test"] = run.test if run else np.bincount(widest.label, minlength=len(classes)).tolist()
    note = "Train includes the validation videos." if "train" in counts else ""
    absent = [text(name) for name, count in zip(classes, counts["test"], strict=True) if not count]
    if absent:
        note += f" Absent from the test split: {', '.join(absent)}. Macro averages cover the classes present."
    rows = [[title, *by_class, sum(by_class)] for title, by_class in counts.items()]
    return table("Table I. Videos", ["", *classes, "all"], rows, note.strip())


def cells(result: dict, names: list[str]) -> list[str]:
    """These figures of one system. A class's name stands for its recall."""
    figures = result["recall"] | result
    return [number(figures.get(name), result["ci"].get(name)) for name in names]


def systems_table(title: str, systems: dict[str, dict], names: list[str], note: str) -> str:
    names = [
        name
        for name in names
        if any(name in result["recall"] | result for result in systems.values())
    ]
    rows = [[text(system), *cells(result, names)] for system, result in systems.items()]
    return table(title, ["system", *names], rows, note)


def papers_tables(systems: dict[str, dict], classes: list[str], run: Run | None) -> list[str]:
    """Tables II to V, as the paper numbers them, with this run's figures."""
    gates = {name: result for name, result in systems.items() if "ece" in result}
    routed = {name: result for name, result in systems.items() if name.startswith("f-hybrid")}
    others = {
        name: systems[name]
        for name in systems
        if name not in gates and name != "f-hybrid-sensitive"
    }

    names = ["accuracy", "f1", "auc", "frame_auc", "ece", "fpr", "fnr"]
    two = systems_table(
        "Table II. Binary gates", gates, names, "F1 is F1-binary, at the fixed threshold."
    )

    names = ["accuracy", "f1", "auc", "auc_vlm", "sent", "bytes_sent"]
    note = "Macro averages. As in the paper, AUC uses proxy scores for hybrids and one-hot for the VLM."
    three = systems_table("Table III. Systems", others, names, note)

    rows = []
    for title, key in (("AUC", "class_auc"), ("recall", "recall")):
        for system, result in others.items():
            rows.append([text(system), title, *(number(result[key].get(name)) for name in classes)])
    four = table("Table IV. Classes", ["system", "", *classes], rows)

    note = "The columns of classes give recall."
    if run and run.rules:
        note += " T = {temperature:.2f}, p_low = {p_low}, h_low = {h_low}.".format(**run.rules)
    names = ["auc", "f1", "fnr", "sent", "bytes_sent", *classes]
    return [two, three, four, systems_table("Table V. Routing rules", routed, names, note)]


def differences_table(differences: dict[str, dict]) -> str:
    names = ["f1", "auc", "fnr", "sent"]
    rows = []
    for pair, figures in differences.items():
        rows.append(
            [text(pair), *(number(figures[name]["value"], figures[name]["ci"]) for name in names)]
        )
    note = (
        "Both systems get the same resampled videos. An interval that holds 0 is inconclusive:"
        " it does not show that they are equal."
    )
    return table("Paired differences", ["systems", *names], rows, note) if rows else ""


def draws_table(tables: dict[Job, Table], run: Run | None) -> str:
    """One row a draw: its sites, each system's main figure, and what screening would do."""
    draws = sorted({job.draw for job in tables})
    repeated = [job.system for job in tables if job.draw == draws[-1]] if len(draws) > 1 else []
    main = {name: "auc" if name.endswith("-binary") else "f1" for name in repeated}
    rows = []
    for draw in draws:
        sizes = run.site_sizes[draw] if run and draw < len(run.site_sizes) else []
        row = [draw, ", ".join(map(str, sizes)) or "–"]
        for system, name in main.items():
            p = tables.get(Job(draw, system))
            row.append(number(results.headline(system, p)[name] if p else None))
        rows.append(row + mistakes(tables.get(Job(draw, "f-binary"))))
    figures = [f"{system} {TITLES[name]}" for system, name in main.items()]
    note = "Misses and false alarms are those of f-binary under screening's default rule."
    return table(
        "Each draw", ["draw", "videos at each site", *figures, "misses", "false alarms"], rows, note
    )


def mistakes(gate: Table | None) -> list[str]:
    if not gate or "sent_conformal" not in gate.more:
        return ["–", "–"]
    sent, anomalous = gate.more["sent_conformal"], gate.label == ANOMALY
    return [f"{wrong.sum()} of {len(wrong)}" for wrong in (~sent[anomalous], sent[~anomalous])]


def spread_table(draws: dict[str, dict]) -> str:
    names = ["f1", "auc", "frame_auc", "fnr", "sent"]
    names = [name for name in names if any(name in figures for figures in draws.values())]
    form = "{mean:.3f} ± {sd:.3f}, worst {worst:.3f}"
    rows = []
    for system, figures in draws.items():
        shown = [form.format(**figures[name]) if name in figures else "–" for name in names]
        rows.append([text(system), len(figures["f1"]["each"]), *shown])
    note = "Mean and standard deviation. Tables I to V show the first draw."
    return table("Over all draws", ["system", "draws", *names], rows, note) if rows else ""


def paper_table(systems: dict[str, dict], same_videos: bool) -> str:
    note = "From arXiv:2609.07403: all of UCF-Crime, LiteCNN3D and Qwen3-VL-8B, one draw."
    if not same_videos:
        names = ["f1", "auc", "fnr", "sent"]
        rows = [
            [system, *(number(figures.get(name)) for name in names)]
            for system, figures in paper.FIGURES.items()
        ]
        note += " **This run has other videos, so its figures do not compare with these.**"
        return table("The paper's figures", ["system", *names], rows, note)
    rows = []
    for system in paper.FIGURES:
        for name, value in paper.FIGURES[system].items() if system in systems else ():
            rows.append(
                [system, TITLES.get(name, name), number(value), *cells(systems[system], [name])]
            )
    note += " A class's name stands for its recall."
    return table("The paper's figures", ["system", "figure", "the paper", "this run"], rows, note)


def without_nan(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {key: without_nan(item) for key, item in value.items()}
    if isinstance(value, list):
        return [without_nan(item) for item in value]
    return None if math.isnan(value) else value


def pictures(first: dict[str, Table], run: Run | None, out: Path) -> str:
    if not importlib.util.find_spec("matplotlib"):
        return "Figures need the plots extra: `pip install '.[plots]'`, then `--role report`."
    from . import figures

    return "\n\n".join(
        f"![{file.stem}](figures/{file.name})" for file in figures.draw(first, run, out)
    )


def print_summary(systems: dict[str, dict], run: Run | None) -> None:
    width = max(map(len, ["system", *systems]))
    print("\nOn synthetic scenes:" if run and not run.data else "")
    print(f"{'system':{width}}     F1    AUC   sent")
    for system, result in systems.items():
        print(
            f"{printable(system):{width}}  {number(result['f1']):>5}  {number(result['auc']):>5} "
            f" {result['sent']:5.0%}"
        )


def build(out: Path) -> None:
    tables = {job: predictions.read(file) for job, file in folder.find_predictions(out).items()}
    first = {job.system: p for job, p in tables.items() if job.draw == 0}
    if not first:
        raise Refusal(
            f"there are no prediction files in {out / 'predictions'}: give --out the folder of a run"
        )
    run = folder.read_run(out)
    frame_aucs = run.frame_auc if run else []
    found = results.compute(
        tables, {Job(draw, system): {"frame_auc": auc} for draw, system, auc in frame_aucs}
    )
    systems = found["systems"]
    widest = first[max(first, key=lambda system: not results.is_gate(system, first[system]))]
    sections = [
        "# FedGate report",
        introduction(run) if run else "",
        "c- is centralized and f- federated. Brackets are 95% bootstrap intervals over test videos.",
        unlabelled(systems),
        videos_table(run, widest),
        *papers_tables(systems, widest.classes.names, run),
        differences_table(found["differences"]),
        draws_table(tables, run),
        spread_table(found["draws"]),
        paper_table(systems, paper.is_its_test_split(widest)),
        "## Figures",
        pictures(first, run, out),
    ]
    storage.write(out / "results.json", json.dumps(without_nan(found), indent=1))
    storage.write(out / "report.md", "\n\n".join(filter(None, sections)) + "\n")
    if unlabelled(systems):
        print(unlabelled(systems))
    print_summary(systems, run)
    print(f"the report is in {out / 'report.md'}")
