"""The sections of report.md. One that has nothing to show is empty."""

import numpy as np

from ..config import SMALL_VLM
from ..runtime.settings import flag
from ..runtime.tables import markdown as text
from ..runtime.tables import table
from . import paper, results
from .folder import Run, public_name
from .predictions import Table

Cells = dict[str, dict[str, str]]  # by system, and then by figure
TITLES = {
    "f1": "F1",
    "auc": "AUC",
    "fpr": "FPR",
    "fnr": "FNR",
    "ece": "ECE",
    "frame_auc": "frame AUC",
    "auc_vlm": "AUC, VLM's probabilities",
    "bytes_sent": "bytes sent",
    "conformal_fnr": "FNR in screening",
    "conformal_fpr": "FPR in screening",
}
SYNTHETIC = (
    "**synthetic** scenes, described to the VLM as the shapes that they are."
    " They are easy, and say nothing about real footage."
)
KINDS = {True: "F1-binary", False: "F1-macro"}  # of gates, and of all other systems

NOTES = {
    "Table II. Binary gates": "The paper's fixed threshold goes by a video's mean, and screening's"
    " default rule by its highest stretch.",
    "Table III. Systems": "As in the paper, AUC uses proxy scores for hybrids and one-hot for the VLM.",
    "Over all draws": "Mean and standard deviation. results.csv has each, and Tables I to V the first.",
    "Paired differences": "Means over all draws, on the same resampled videos. An interval covers the"
    " chance in the test videos, and that in training only for a system with several draws."
    " One that holds 0 is inconclusive: it does not show that the two are equal.",
}
ONE_DRAW = (
    "**Each system here has one draw,** so these intervals leave out the chance in the partition and"
    " in training, which is often the larger part. To compare methods, give `--draws 5` or more."
)


def number(value: float, ci: list[float] | None = None) -> str:
    if np.isnan(value):
        return "–"
    figure = f"{value:,}" if isinstance(value, int) else f"{value:.3f}"
    return f"{figure} [{ci[0]:.2f}, {ci[1]:.2f}]" if ci else figure


def figures_table(title: str, cells: Cells, names: list[str], note: str = "") -> str:
    """Of gates, or of other systems. A figure that none has is left out."""
    present = {name for own in cells.values() for name in own}
    names = [name for name in names if name in present]
    titles = TITLES | {"f1": KINDS["ece" in present]}
    header = [titles.get(name, name.removeprefix("recall_")) for name in names]
    rows = [[text(system), *(cells[system].get(name, "–") for name in names)] for system in cells]
    return table(title, ["system", *header], rows, note or NOTES[title.partition(":")[0]])


def gates_and_others(cells: Cells) -> tuple[Cells, Cells]:
    """They get a table each, so that a column holds one metric."""
    gates = {system: own for system, own in cells.items() if "ece" in own}
    return gates, {system: own for system, own in cells.items() if system not in gates}


def introduction(run: Run, has_vlm: bool) -> str:
    flags = [
        flag(name) if value is True else f"{flag(name)} {value}"
        for name, value in run.settings.items()
        if str(value) not in ("None", "False") and name not in ("folders", "descriptions", "task")
    ]
    caution = ". It mostly recognises the scene, and cannot clear a false alarm."
    machine = ", ".join(f"{name} {value}" for name, value in run.machine.items())
    lines = [
        f"Data: {text(run.data) if run.data else SYNTHETIC}",
        f"CNN: {text(run.cnn)}",
        has_vlm and f"VLM: {text(public_name(run.vlm))}{caution * (run.vlm == SMALL_VLM)}",
        f"Commit: {run.commit}",
        f"Settings: {text(' '.join(flags))}",
        machine and f"Machine: {text(machine)}",
        *map(text, run.notes),
    ]
    return "\n".join(f"- {line}" for line in lines if line)


def videos_table(run: Run | None, widest: Table) -> str:
    classes = list(run.settings["folders"]) if run else widest.classes.names
    counts, note = {}, ""
    if run and run.sites:
        counts["train"] = np.sum(run.sites, 0).tolist()
        note = "Train includes the validation videos."
        counts |= {f"train at site-{n}": site for n, site in enumerate(run.sites)}
    counts["test"] = run.test if run else np.bincount(widest.label, minlength=len(classes)).tolist()
    absent = [text(name) for name, count in zip(classes, counts["test"], strict=True) if not count]
    if absent:
        note += f" Absent from the test split: {', '.join(absent)}. Macro averages cover the classes present."
    rows = [[title, *by_class, sum(by_class)] for title, by_class in counts.items()]
    return table("Table I. Videos", ["", *classes, "all"], rows, note.strip())


def papers_tables(systems: dict[str, dict], widest: Table, run: Run | None) -> list[str]:
    """Tables II to V, as the paper numbers them. Its own figures follow, if they are of these videos."""
    cells = {}
    for system, result in systems.items():
        figures = results.flat(result)
        cells[system] = {name: number(figures[name], result["ci"].get(name)) for name in figures}
    gates, others = gates_and_others(cells)
    classes = widest.classes.names
    routed = {system: others[system] for system in others if system.startswith("f-hybrid")}
    others.pop("f-hybrid-sensitive", None)

    names = ["accuracy", "f1", "auc", "frame_auc", "ece", "fpr", "fnr"]
    two = figures_table("Table II. Binary gates", gates, [*names, "conformal_fpr", "conformal_fnr"])

    names = ["accuracy", "f1", "auc", "auc_vlm", "sent", "bytes_sent"]
    three = figures_table("Table III. Systems", others, names)

    rows = [
        [text(system), title, *(others[system].get(f"{key}_{name}", "–") for name in classes)]
        for title, key in (("AUC", "class_auc"), ("recall", "recall"))
        for system in others
    ]
    four = table("Table IV. Classes", ["system", "", *classes], rows)

    note = "The columns of classes give recall."
    if run and run.rules:
        note += " T = {temperature:.2f}, p_low = {p_low}, h_low = {h_low}.".format(**run.rules)
    names = ["auc", "f1", "fnr", "sent", "bytes_sent", *(f"recall_{name}" for name in classes)]
    five = figures_table("Table V. Routing rules", routed, names, note)
    return [two, three, four, five, paper_table(cells) if paper.is_its_test_split(widest) else ""]


def paper_table(cells: Cells) -> str:
    rows = [
        [
            system,
            TITLES.get(name, name.replace("_", " of ")),
            number(value),
            cells[system].get(name, "–"),
        ]
        for system, figures in paper.FIGURES.items()
        for name, value in figures.items()
        if system in cells
    ]
    note = "From arXiv:2609.07403: LiteCNN3D and Qwen3-VL-8B, one draw."
    return table("The paper's figures", ["system", "figure", "the paper", "this run"], rows, note)


def comparisons(title: str, found: dict[str, dict]) -> list[str]:
    """Of results.json's `draws`, or its `differences`."""

    def cell(one: dict) -> str:
        if "ci" in one:
            return number(one["value"], one["ci"])
        return "{mean:.3f} ± {sd:.3f}, worst {worst:.3f}".format(**one)

    cells = {row: {name: cell(one) for name, one in found[row].items()} for row in found}
    names = ["f1", "auc", "frame_auc", "fnr", "sent", "conformal_fpr", "conformal_fnr"]
    kinds = zip(("gates", "systems"), gates_and_others(cells), strict=True)
    return [figures_table(f"{title}: {kind}", own, names) for kind, own in kinds]


def worst(kind: str, system: str, p: Table) -> str:
    """The ten misses, or false alarms, of which this system was surest."""
    is_normal, is_kept = p.label == p.classes.normal, p.predicted == p.classes.normal
    score = 1 - p.scores[:, -1]
    wrong = ~is_normal & is_kept if kind == "misses" else is_normal & ~is_kept
    order = score if kind == "misses" else -score
    columns = [p.more.get(name, ["–"] * len(score)) for name in ("highest_at", "path")]
    chosen = sorted(np.flatnonzero(wrong), key=order.item)[:10]
    rows = [
        [text(p.videos[i]), number(score[i]), *(text(one[i]) for one in columns)] for i in chosen
    ]
    return table(
        f"The worst {kind} of {text(system)}", ["video", "score", "highest window, s", "path"], rows
    )
