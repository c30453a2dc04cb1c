"""What an experiment starts from: its settings, and its footage."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..config import Refusal
from ..footage import cache, dataset
from ..footage.names import VideoOnDisk
from ..partition import Labelled, Video
from ..runtime import checkpoints, weights_file
from ..runtime.settings import Settings, configure, configure_for_model, values_of
from ..runtime.terminal import Note, say
from . import assign_videos, synthetic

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
    if "data" not in given:
        if "classes" in given:
            raise Refusal("the demo has its own classes: give --classes together with --data")
        print("there is no --data, so this is the demo, on synthetic scenes of coloured shapes")
        given = given | {"classes": synthetic.CLASSES_FILE}
    if "model" in given:
        saved, _ = weights_file.unpack_gate(given["model"].read_bytes(), given["model"])
        stored = values_of(saved.recipe, saved.policy)
        return configure_for_model(given["model"], stored, CHANGEABLE, preset, given)
    folders = [given["trained"] / task for task in ("binary", "multiclass") if "trained" in given]
    stored = next(filter(None, map(checkpoints.stored_settings, folders)), {})
    return configure(preset, stored, **given)


def data_folder(settings: Settings) -> Path:
    """--data, or else the demo's scenes, which are written into --out."""
    return settings.options.data or synthetic.write(settings.options.out / "demo-data")


def find_videos(data: Path, settings: Settings, note: Note = say) -> list[VideoOnDisk]:
    on_disk = dataset.find_videos(data, settings.recipe.folders, note)
    return dataset.at_one_speed(on_disk, settings.options.source_fps)


def train_and_test(settings: Settings) -> tuple[list[VideoOnDisk], list[VideoOnDisk]]:
    on_disk = find_videos(data_folder(settings), settings)
    train, test = assign_videos.train_and_test(on_disk, settings.recipe.seed)
    require_enough(train, test, settings)
    return train, test


def require_enough(train: Sequence[Labelled], test: Sequence[Labelled], settings: Settings) -> None:
    recipe, _, options = settings
    has_both_kinds = {video.label == recipe.classes.normal for video in train} == {True, False}
    if not test:
        raise Refusal(f"{options.data} needs test videos: add some")
    if options.needs_training_videos and not has_both_kinds:
        raise Refusal(f"{options.data} needs both normal and anomalous training videos: add some")


def decode(
    groups: list[list[VideoOnDisk]], settings: Settings, note: Note = say
) -> list[list[Video]]:
    """Decode each group, such as a site's videos or the test videos. A damaged video is left out."""
    recipe, _, options = settings
    distinct = {video.name: video for group in groups for video in group}
    cached = cache.build([*distinct.values()], recipe.fps, options.cache, note, options.threads)
    by_name = {video.name: video for video in cached}
    decoded = [[by_name[one.name] for one in group if one.name in by_name] for group in groups]
    if not all(decoded):
        raise Refusal(
            "a site or the test split is left with no video: give it more, or another --seed"
        )
    return decoded
