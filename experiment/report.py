"""Prediction files to report.md and the results. run.json, if it is there, says where they came from."""

import importlib.util
from pathlib import Path

import numpy as np

from ..config import Refusal
from ..runtime import storage, tables
from ..runtime.terminal import say
from . import folder, predictions, sections
from .results import Results
from .sections import number


def warnings(results: Results) -> list[str]:
    lines = []
    first, usual = next(iter(results.first.items()))
    for system, p in results.first.items():
        figures = results.found[results.draws[system][0]]
        if figures.get("no_label"):
            lines.append(
                f"The VLM named no class for {figures['no_label']} videos in {system}."
                " They count as wrong."
            )
        if figures.get("no_answer"):
            lines.append(
                f"The VLM named no class for {figures['no_answer']} videos in {system}."
                " The model's own class stands for them."
            )
        if p.videos != usual.videos:
            lines.append(f"{system} has other videos than {first}, so the two are not compared.")
    return lines


def pictures(results: Results, run: folder.Run | None, out: Path) -> list[str]:
    if not importlib.util.find_spec("matplotlib"):
        return ["Figures need the plots extra: `pip install '.[plots]'`, then `--role report`."]
    try:
        from . import figures

        return [f"![{name}](figures/{name}.png)" for name in figures.draw(results, run, out)]
    except Exception as error:  # matplotlib raises many kinds, and none may cost the report
        problem = f"The plots could not be drawn: {error!r}. `--role report` tries again."
        say(problem)
        return [tables.markdown(problem)]


def print_summary(results: Results) -> None:
    width = max(map(len, ["system", *results.draws]))
    heading = ""
    for system, p in sorted(results.first.items(), key=lambda item: not item[1].is_gate):
        if heading != sections.KINDS[p.is_gate]:
            heading = sections.KINDS[p.is_gate]
            print(f"{'gate' if p.is_gate else 'system':{width}}  {heading:>9}    AUC   sent")
        each = [results.found[job] for job in results.draws[system]]
        f1, auc, sent = (np.array([one[name] for one in each]) for name in ("f1", "auc", "sent"))
        line = (
            f"{system:{width}}  {number(f1.mean()):>9}  {number(auc.mean()):>5}  {sent.mean():5.0%}"
        )
        if len(each) > 1:
            line += (
                f"  mean of {len(each)} draws, sd {f1.std(ddof=1):.3f} and {auc.std(ddof=1):.3f}"
            )
        say(line)


def build(out: Path) -> None:
    files = folder.find_predictions(out)
    run = folder.read_run(out)
    if not files:
        raise Refusal(
            f"there are no prediction files in {out / 'predictions'}: give --out the folder of a run"
        )
    read = {job: predictions.read(file) for job, file in files.items()}
    results = Results(read, run.frame_auc if run else [])
    summary = results.summary()
    first = results.first
    widest = min(first.values(), key=lambda p: p.is_gate)
    main = "f-binary" if "f-binary" in first else next(iter(results.curves or first))
    has_vlm = any(p.probabilities is not None for p in first.values())
    parts = [
        "# FedGate report",
        sections.introduction(run, has_vlm) if run else "",
        "c- is centralized and f- federated. Brackets are 95% bootstrap intervals over test videos.",
        *map(tables.markdown, warnings(results)),
        *sections.comparisons("Over all draws", summary["draws"]),
        sections.videos_table(run, widest),
        *sections.papers_tables(summary["systems"], widest, run),
        *sections.comparisons("Paired differences", summary["differences"]),
        sections.ONE_DRAW if summary["differences"] and not summary["draws"] else "",
        sections.worst("misses", main, first[main]),
        sections.worst("false alarms", main, first[main]),
        "## Figures",
        *pictures(results, run, out),
    ]
    storage.write(out / "trade-off.csv", tables.as_csv(results.points()))
    storage.write(out / "results.csv", tables.as_csv(results.rows()))
    storage.write(out / "results.json", storage.as_json(summary))
    storage.write(out / "report.md", "\n\n".join(filter(None, parts)) + "\n")
    for line in [*warnings(results), "", *["On synthetic scenes:"] * bool(run and not run.data)]:
        say(line)
    print_summary(results)
    print(f"the report is in {out / 'report.md'}")
