"""--role all: the paper's experiment, from a folder of footage to a report."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..config import Refusal
from ..footage import cache, dataset
from ..partition import Labelled, Video
from ..runtime import checkpoints, machine, storage, weights_file
from ..runtime.settings import Settings, configure, configure_for_model, values_of
from ..runtime.terminal import say
from . import assign_videos, compare, synthetic
from .answers import CachedVLM

# A --model file stores its settings. A flag may override the ones below, since changing them needs
# no training and no validation videos.
CHANGEABLE = (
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


def choose_settings(preset: str, given: dict[str, Any]) -> Settings:
    """Combine the preset and the given flags with the settings stored in --model or --trained."""
    if "model" in given:
        saved, _ = weights_file.unpack_gate(given["model"].read_bytes(), given["model"])
        stored = values_of(saved.recipe, saved.policy)
        return configure_for_model(given["model"], stored, CHANGEABLE, preset, given)
    folders = [given["trained"] / task for task in ("binary", "multiclass") if "trained" in given]
    stored = next(filter(None, map(checkpoints.stored_settings, folders)), {})
    return configure(preset, stored, **given)


def run(preset: str, given: dict[str, Any]) -> None:
    if "data" not in given:
        if "classes" in given:
            raise Refusal("the demo has its own classes: give --classes together with --data")
        print("there is no --data, so this is the demo, on synthetic scenes of coloured shapes")
        given = given | {"classes": synthetic.CLASSES_FILE}
    recipe, policy, options = choose_settings(preset, given)
    print(f"running on {machine.hardware(options)}")
    with storage.exclusive(options.out):
        data_name = str(options.data) if options.data else None
        data = options.data or synthetic.write(options.out / "demo-data")
        run_on_footage(data, Settings(recipe, policy, replace(options, data=data)), data_name)


def run_on_footage(data: Path, settings: Settings, data_name: str | None) -> None:
    """Find and decode the videos, and run the systems. The data and VLM are checked before training."""
    recipe, _, options = settings
    notes = []

    def note(line: str) -> None:
        notes.append(line)  # for the report
        say(line)

    def require_enough(train: Sequence[Labelled], test: Sequence[Labelled]) -> None:
        has_both_kinds = {video.label == recipe.classes.normal for video in train} == {True, False}
        if not test or (not has_both_kinds and not options.model):
            raise Refusal(
                f"{data} needs test videos, and both normal and anomalous training videos: add some"
            )

    on_disk = dataset.find_videos(data, recipe.folders, note)
    partitions, test = assign_videos.partitions_and_test(on_disk, settings)
    train = [video for site in partitions[0] for video in site]
    require_enough(train, test)
    needs_vlm = any(system.uses_vlm for system in compare.choose_systems(options).values())
    vlm = CachedVLM(test, settings) if needs_vlm else None
    cached = cache.build(train + test, recipe.fps, options.cache, note, options.threads)
    by_name = {video.name: video for video in cached}

    def decoded(videos: Sequence[Labelled]) -> list[Video]:
        """The decoded form of these videos. A video that could not be decoded is left out."""
        return [by_name[video.name] for video in videos if video.name in by_name]

    dataset.print_counts({"train": decoded(train), "test": decoded(test)}, recipe.classes)
    require_enough(decoded(train), decoded(test))
    decoded_partitions = [[decoded(site) for site in sites] for sites in partitions]
    if not all(site for sites in decoded_partitions for site in sites):
        raise Refusal("a site is left with no video to train on: give it more, or another --seed")
    clients = len(partitions[0]) or recipe.clients  # --sites may differ from --clients
    settings = settings._replace(recipe=replace(recipe, clients=clients))
    compare.run_systems(
        decoded_partitions, decoded(test), settings, data_name, vlm=vlm, notes=notes
    )
