"""Builds report.md and the results files from a run's predictions, and from run.json if it is there."""

import importlib.util
from pathlib import Path

import numpy as np

from ..config import Refusal
from ..runtime import storage, tables
from ..runtime.terminal import say
from . import paper, predictions, run_folder, sections
from .results import Results
from .sections import format_number


def warnings(results: Results) -> list[str]:
    lines = []
    first_name, first = next(iter(results.first_draw.items()))
    for name, system in results.first_draw.items():
        count = len(results.unanswered(name))
        if count:
            is_fused = "no_answer" in system.columns
            effect = "The model's prediction is used." if is_fused else "They count as wrong."
            lines.append(f"The VLM named no class for {count} videos in {name}. {effect}")
        unshared = set(system.videos) ^ set(first.videos)
        if unshared:
            lines.append(
                f"{name} has other videos than {first_name}, so the two are not compared."
                f" Only one of them has {min(unshared)}."
            )
        # The VLM alone is not trained, so one draw is all that it has.
        if name != "vlm" and len(results.draws[name]) == 1 < results.most_draws:
            lines.append(
                f"{name} has only one draw, which is paired with each draw of the other systems."
                " These differences leave out its own variation, and may even have the wrong sign."
            )
    if not results.curves:
        lines.append("trade-off.csv is empty, since it needs a gate: add f-binary to --systems.")
    return lines


def plot_links(results: Results, info: run_folder.RunInfo | None, out: Path) -> list[str]:
    if not importlib.util.find_spec("matplotlib"):
        return ["For plots, run `pip install '.[plots]'`, and then `--role report`."]
    try:
        from . import plots

        return [f"![{name}](figures/{name}.png)" for name in plots.save_all(results, info, out)]
    except Exception as error:  # no error in plotting may prevent the report
        problem = f"The plots could not be made: {error!r}. `--role report` tries again."
        say(problem)
        return [tables.markdown(problem)]


def print_summary(results: Results) -> None:
    """Print a table of the gates, and one of the other systems."""
    width = max(map(len, ["system", *results.draws]))
    for title, is_gate in (("gate", True), ("system", False)):
        names = [name for name, system in results.first_draw.items() if system.is_gate == is_gate]
        if names:
            print(f"{title:{width}}  {sections.f1_title(is_gate):>9}    AUC   sent")
        for name in names:
            draws = [results.metrics[key] for key in results.draws[name]]
            f1, auc, sent = np.array([[draw["f1"], draw["auc"], draw["sent"]] for draw in draws]).T
            line = f"{name:{width}}  {format_number(f1.mean()):>9}  {format_number(auc.mean()):>5}"
            line += f"  {sent.mean():5.0%}"
            if len(draws) > 1:
                line += f"  mean of {len(draws)} draws, sd {f1.std(ddof=1):.3f} and {auc.std(ddof=1):.3f}"
            say(line)


def build(out: Path) -> None:
    files = run_folder.find_predictions(out)
    info = run_folder.read_info(out)
    if not files:
        raise Refusal(
            f"there are no prediction files in {out / 'predictions'}: give --out the folder of a run"
        )
    normal = list(info.settings["folders"])[-1] if info else None
    all_predictions = predictions.read_all(files, normal)
    results = Results(all_predictions, info.frame_auc if info else [])
    summary = results.summary()
    systems = results.first_draw
    # The tables need all the classes, and a gate has only two. So prefer a system that is not a gate.
    with_all_classes = min(systems.values(), key=lambda system: system.is_gate)
    # The report lists the worst mistakes of one system: f-binary, or else the first gate or system.
    main = "f-binary" if "f-binary" in systems else next(iter(results.curves or systems))
    has_vlm = any("prob" in system.columns for system in systems.values())
    parts = [
        "# FedGate report",
        sections.introduction(info, has_vlm) if info else "",
        sections.LEGEND,
        *map(tables.markdown, warnings(results)),
        *sections.comparison_tables("Over all draws", summary["draws"]),
        sections.videos_table(info, with_all_classes, results.shown),
        *sections.numbered_tables(summary["systems"], with_all_classes, info, results.shown),
        sections.paper_table(summary) if paper.uses_paper_test_split(with_all_classes) else "",
        *sections.comparison_tables("Paired differences", summary["differences"]),
        sections.ONE_DRAW if summary["differences"] and not summary["draws"] else "",
        *sections.worst_mistakes(main, systems[main], results.shown),
        sections.unanswered_table(results),
        "## Plots",
        *plot_links(results, info, out),
    ]
    storage.write(out / "trade-off.csv", tables.as_csv(results.trade_off_rows()))
    storage.write(out / "results.csv", tables.as_csv(results.metric_rows()))
    storage.write(out / "results.json", storage.as_json(summary))
    storage.write(out / "report.md", "\n\n".join(filter(None, parts)) + "\n")
    for line in warnings(results):
        say(line)
    print("\nOn synthetic scenes:" if info and not info.data else "")
    print_summary(results)
    print(f"the report is in {out / 'report.md'}")
