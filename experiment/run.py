"""--role all: the paper's seven systems and its second operating point, from footage to report."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..config import Refusal
from ..footage import cache, dataset
from ..partition import Labelled
from ..runtime import machine, models, storage
from ..runtime.settings import Settings, configure, require_same, values_of
from ..runtime.terminal import say
from . import compare, deal, synthetic
from .answers import Answers

# Of a finished gate, these need neither training nor the validation videos.
FREE = (
    "folders",
    "descriptions",
    "threshold",
    "refit",
    "vlm_frames",
    "vlm_size",
    "vlm_focus",
    "vlm_orders",
    "vlm_clears",
)


def own_settings(preset: str, given: dict[str, Any]) -> Settings:
    """Models from --model and --trained keep their own settings, whatever their preset means today."""
    if "model" in given:
        saved, _ = models.unpack_gate(given["model"].read_bytes(), given["model"])
        stored = values_of(saved.recipe, saved.policy)
        settings = configure(preset, stored, **given)
        require_same(given["model"], stored, values_of(*settings[:2]), FREE)
        return settings
    folders = [given["trained"] / task for task in ("binary", "multiclass") if "trained" in given]
    return configure(preset, next(filter(None, map(models.stored_settings, folders)), {}), **given)


def run(preset: str, given: dict[str, Any]) -> None:
    if "data" not in given:
        if "classes" in given:
            raise Refusal("the demo has its own classes: give --classes together with --data")
        print(
            "no --data: this is the demo, on synthetic scenes, with classes that describe their shapes"
        )
        given = given | {"classes": synthetic.CLASSES_FILE}
    recipe, policy, options = own_settings(preset, given)
    print(f"running on {machine.hardware(options)}")
    with storage.exclusive(options.out):
        data = options.data or synthetic.write(options.out / "demo-data")
        own = replace(options, data=data)
        from_footage(data, Settings(recipe, policy, own), str(data) if options.data else None)


def from_footage(data: Path, settings: Settings, title: str | None) -> None:
    """All that can be refused comes before the first training."""
    recipe, _, options = settings
    notes = []

    def note(line: str) -> None:
        notes.append(line)  # for the report
        say(line)

    def require_enough(train: Sequence[Labelled], test: Sequence[Labelled]) -> None:
        kinds = {video.label == recipe.classes.normal for video in train}
        if not test or (len(kinds) < 2 and not options.model):
            raise Refusal(
                f"{data} needs test videos, and both normal and anomalous training videos: add some"
            )

    draws, held_out = deal.sites_and_test(dataset.find_videos(data, recipe.folders, note), settings)
    pool = sum(draws[0], [])
    require_enough(pool, held_out)
    chosen = compare.choose_systems(options).values()
    vlm = Answers(held_out, settings) if any(system.uses_vlm for system in chosen) else None
    decoded = {
        video.name: video
        for video in cache.build(pool + held_out, recipe.fps, options.cache, note, options.threads)
    }

    def readable(videos: Sequence[Labelled]) -> list:
        return [decoded[video.name] for video in videos if video.name in decoded]

    dataset.print_found({"train": readable(pool), "test": readable(held_out)}, recipe.classes)
    require_enough(readable(pool), readable(held_out))
    partitions = [[readable(site) for site in sites] for sites in draws]
    if not all(all(sites) for sites in partitions):
        raise Refusal("a site is left with no video to train on: give it more, or another --seed")
    settings = settings._replace(recipe=replace(recipe, clients=len(draws[0]) or recipe.clients))
    compare.run_systems(partitions, readable(held_out), settings, title, vlm=vlm, notes=notes)
