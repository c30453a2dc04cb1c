"""The sections of report.md. A section with nothing to show is an empty string."""

import numpy as np

from ..config import SMALL_VLM
from ..runtime.settings import flag
from ..runtime.tables import markdown, table
from ..systems import Predictions
from . import paper, results
from .run_folder import RunInfo, public_name

Cells = dict[str, dict[str, str]]  # by system, and then by metric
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
LEGEND = (
    "In a system's name, c- means centralized and f- federated. FPR is the share of normal videos"
    " that are flagged, FNR the share of anomalies that are missed, and ECE the expected calibration"
    " error. Brackets hold 95% bootstrap intervals over the test videos."
)
SYNTHETIC = (
    "**synthetic** scenes of coloured shapes. They are easy, and say nothing about real footage."
)
ONE_DRAW = (
    "**Each system here has one draw,** so these intervals leave out the variation between partitions"
    " and trainings, which is often the larger part. To compare methods, give `--draws 5` or more."
)
NOTES = {
    "Table II. Binary gates": "The paper's rule applies a fixed threshold to the mean of a video's"
    " windows. Screening applies its default rule to the highest stretch of windows.",
    "Table III. Systems": "As in the paper, a hybrid's AUC uses proxy scores made from the gate's score"
    " and the VLM's class, and the VLM's AUC uses its class alone.",
    "Over all draws": "A draw is one training with its own seed. These are the means and standard"
    " deviations. results.csv has every draw.",
    "Paired differences": "These are means over the draws, each paired with the draw of the same number,"
    " on the same resampled videos. An interval"
    " accounts for the random choice of test videos. If a system has several draws, it also accounts"
    " for the variation between them. An interval that includes 0 is inconclusive: it does not show"
    " that the two systems are equal.",
}


def f1_title(is_gate: bool) -> str:
    return "F1-binary" if is_gate else "F1-macro"


def format_number(value: float, ci: list[float] | None = None) -> str:
    if np.isnan(value):
        return "–"
    text = f"{value:,}" if isinstance(value, int) else f"{value:.3f}"
    return f"{text} [{ci[0]:.2f}, {ci[1]:.2f}]" if ci else text


def metrics_table(title: str, cells: Cells, names: list[str], note: str) -> str:
    """A table with a row for each system, and a column for each metric in `names` that any system has.

    `cells` must not mix gates with other systems, since the F1 column means a different metric for each.
    """
    names = [name for name in names if any(name in row for row in cells.values())]
    gates, _ = gates_and_others(cells)
    titles = TITLES | {"f1": f1_title(bool(gates))}
    header = [titles.get(name, name.removeprefix("recall_")) for name in names]
    rows = [
        [markdown(system), *(row.get(name, "–") for name in names)] for system, row in cells.items()
    ]
    return table(title, ["system", *header], rows, note)


def gates_and_others(cells: Cells) -> tuple[Cells, Cells]:
    """Split the rows into gates and other systems, since a gate's F1 is binary and the others' is macro.

    A gate is recognised by its ECE, which no other system has.
    """
    gates = {system: row for system, row in cells.items() if "ece" in row}
    return gates, {system: row for system, row in cells.items() if system not in gates}


def introduction(info: RunInfo, has_vlm: bool) -> str:
    flags = [
        flag(name) if value is True else f"{flag(name)} {value}"
        for name, value in info.settings.items()
        if value is not None
        and value is not False
        and name not in ("folders", "descriptions", "task")
    ]
    vlm = markdown(public_name(info.vlm))
    if info.vlm == SMALL_VLM:
        vlm += ". This small model mostly recognises the scene, and cannot dismiss a false alarm."
    machine = ", ".join(f"{name} {value}" for name, value in info.machine.items())
    lines = [
        f"Data: {markdown(info.data) if info.data else SYNTHETIC}",
        f"CNN: {markdown(info.cnn)}",
        f"VLM: {vlm}" if has_vlm else "",
        f"Commit: {info.commit}",
        f"Settings: {markdown(' '.join(flags))}",
        f"Machine: {markdown(machine)}" if machine else "",
        *map(markdown, info.notes),
    ]
    return "\n".join(f"- {line}" for line in lines if line)


def videos_table(info: RunInfo | None, system: Predictions, shown: str) -> str:
    """Table I: the videos of each class. Without run.json, it counts only the test videos of `system`."""
    classes = list(info.settings["folders"]) if info else system.classes.names
    counts, note = {}, f"The normal class is {markdown(classes[-1])}."
    if info and info.sites:
        counts["train"] = np.sum(info.sites, 0).tolist()
        counts |= {f"train at site-{n}": site for n, site in enumerate(info.sites)}
        note += f" The training videos include those set aside for validation. {shown}"
    counts["test"] = (
        info.test if info else np.bincount(system.label, minlength=len(classes)).tolist()
    )
    absent = [
        markdown(name) for name, count in zip(classes, counts["test"], strict=True) if not count
    ]
    if absent:
        note += f" Absent from the test split: {', '.join(absent)}. Macro averages leave these out."
    rows = [[title, *by_class, sum(by_class)] for title, by_class in counts.items()]
    return table("Table I. Videos", ["", *classes, "all"], rows, note)


def numbered_tables(
    systems: dict[str, dict], example: Predictions, info: RunInfo | None, shown: str
) -> list[str]:
    """Tables II to V, as the paper numbers them. `example` gives the classes, and `shown` the draw."""
    cells = {}
    for system, result in systems.items():
        cells[system] = {
            name: format_number(value, result["ci"].get(name))
            for name, value in results.flatten(result).items()
        }
    gates, others = gates_and_others(cells)
    classes = example.classes.names
    hybrids = {system: row for system, row in others.items() if system.startswith("f-hybrid")}
    others.pop("f-hybrid-sensitive", None)

    title = "Table II. Binary gates"
    names = ["accuracy", "f1", "auc", "frame_auc", "ece", "fpr", "fnr"]
    table_2 = metrics_table(title, gates, [*names, "conformal_fpr", "conformal_fnr"], NOTES[title])

    title = "Table III. Systems"
    names = ["accuracy", "f1", "auc", "auc_vlm", "sent", "bytes_sent"]
    table_3 = metrics_table(title, others, names, NOTES[title])

    rows = [
        [markdown(system), heading, *(row.get(f"{metric}_{name}", "–") for name in classes)]
        for heading, metric in (("AUC", "class_auc"), ("recall", "recall"))
        for system, row in others.items()
    ]
    table_4 = table("Table IV. Classes", ["system", "", *classes], rows)

    note = "The column of each class gives its recall."
    if info and info.rules:
        values = "T = {temperature:.2f}, p_low = {p_low} and h_low = {h_low}".format(**info.rules)
        note += f" The sensitive rule has {values}."
    names = ["auc", "f1", "fnr", "sent", "bytes_sent", *(f"recall_{name}" for name in classes)]
    table_5 = metrics_table("Table V. Routing rules", hybrids, names, note)
    tables = filter(None, [table_2, table_3, table_4, table_5])
    return [f"{text}\n\n{shown}" for text in tables]


def paper_table(summary: dict) -> str:
    """Each of the paper's figures, beside this run's mean over its draws."""

    def cells(system: str, name: str) -> list:
        spread = summary["draws"].get(system, {}).get(name)
        if spread:
            return ["{mean:.3f} ± {sd:.3f}".format(**spread), len(spread["each"])]
        return [format_number(results.flatten(summary["systems"][system]).get(name, np.nan)), 1]

    rows = [
        [
            system,
            TITLES.get(name, name.replace("_", " of ")),
            format_number(value),
            *cells(system, name),
        ]
        for system, values in paper.RESULTS.items()
        for name, value in values.items()
        if system in summary["systems"]
    ]
    note = (
        "The paper (arXiv:2609.07403) used LiteCNN3D and Qwen3-VL-8B, with one draw."
        " Where this run has several draws, these are their mean and standard deviation."
    )
    header = ["system", "metric", "the paper", "this run", "draws"]
    return table("The paper's results", header, rows, note)


def comparison_tables(title: str, entries: dict[str, dict]) -> list[str]:
    """A table of gates and one of other systems, from the `draws` or `differences` of results.json."""

    def format_entry(entry: dict) -> str:
        if "ci" in entry:
            return format_number(entry["value"], entry["ci"])
        return "{mean:.3f} ± {sd:.3f}, worst {worst:.3f}".format(**entry)

    cells = {
        system: {name: format_entry(entry) for name, entry in row.items()}
        for system, row in entries.items()
    }
    names = ["f1", "auc", "frame_auc", "fnr", "sent", "conformal_fpr", "conformal_fnr"]
    gates, others = gates_and_others(cells)
    return [
        metrics_table(f"{title}: gates", gates, names, note=""),
        metrics_table(f"{title}: systems", others, names, note=""),
        NOTES[title] if cells else "",
    ]


def unanswered_table(run: results.Results) -> str:
    by_system = {name: ", ".join(run.unanswered(name)) for name in run.draws}
    rows = [[markdown(name), markdown(videos)] for name, videos in by_system.items() if videos]
    note = "In some draw, the VLM declined to name a class, or its service filtered the pictures."
    return table("Videos with no class", ["system", "videos"], rows, note)


def worst_mistakes(name: str, system: Predictions, shown: str) -> list[str]:
    """The ten misses, and the ten false alarms, of which this system was most confident."""
    is_normal = system.label == system.classes.normal
    called_normal = system.predicted == system.classes.normal
    score = 1 - system.scores[:, -1]
    misses = sorted(np.flatnonzero(~is_normal & called_normal).tolist(), key=score.item)
    false_alarms = sorted(
        np.flatnonzero(is_normal & ~called_normal).tolist(), key=score.item, reverse=True
    )

    def row(i: int) -> list[str]:
        details = [
            system.columns[heading][i] if heading in system.columns else "–"
            for heading in ("highest_at", "path")
        ]
        return [markdown(system.videos[i]), format_number(score[i]), *map(markdown, details)]

    header = ["video", "score", "second at which the top window begins", "path"]
    return [
        table(f"The worst {kind} of {markdown(name)}", header, list(map(row, videos[:10])), shown)
        for kind, videos in (("misses", misses), ("false alarms", false_alarms))
    ]
