"""--role all: the paper's seven systems and its second operating point, from footage to report."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from ..config import SYSTEMS, Recipe, Refusal, Settings, configure, differences
from ..footage import cache, dataset
from ..footage.names import Found
from ..model import BACKBONE
from ..nodes.client import with_own_folders
from ..partition import Labelled, Video
from ..precision import Hardware
from ..runtime import machine, models, storage
from ..runtime.terminal import Note, say
from ..runtime.vlm_backend import Backend
from ..systems import SecondStage, TestSet
from ..vlm import Stills
from . import answers, compare, deal, folder, report, synthetic
from .answers import Answers
from .compare import Outcome
from .folder import Job

CALIBRATION = (
    "temperature",
    "p_low",
    "h_low",
    "max_miss",
    "platt",
)  # these need the validation videos


def second_stage(found: list[Found], settings: Settings, hardware: Hardware) -> SecondStage | None:
    recipe, policy, options = settings
    chosen = compare.choose_systems(options)
    if not any(SYSTEMS[name].uses_vlm for name in chosen if name in SYSTEMS):
        return None
    sources = {video.name: video.source for video in found}

    @lru_cache(maxsize=2000)  # several systems send the same frames
    def read(name: str, frames: tuple[int, ...]) -> Stills:
        return answers.read_stills(sources[name], recipe.fps, list(frames), policy.vlm_size)

    def stills(video: Video, frames: list[int]) -> Stills:
        return read(video.name, tuple(frames))

    asked = Answers(Backend(policy, options, hardware), options.out / "cache")
    return SecondStage(stills, asked.ask)


def given_sites(
    found: list[Found], lists_folder: Path, seed: int
) -> tuple[list[list[Found]], list[Found]]:
    """--sites: each site's videos, and the test videos."""
    sites = deal.read_sites(lists_folder, found)
    listed = {video.name for site in sites for video in site}
    unlisted = [video for video in found if video.name not in listed]
    if unlisted and not found[0].split:
        print(
            f"the data has no split: the {len(unlisted)} videos that are in no list are for testing"
        )
        return sites, unlisted
    train, test = deal.train_and_test(found, seed)
    for_testing = set(test)
    left_out = [video.name for video in train if video.name not in listed]
    if left_out:
        print(
            f"{len(left_out)} training videos are in no list, and are left out, such as {left_out[0]}"
        )
    return [[video for video in site if video not in for_testing] for site in sites], test


def train_and_compare(data: Path, settings: Settings, hardware: Hardware, note: Note) -> Outcome:
    # All that can be refused comes before the first training.
    recipe, policy, options = settings
    found = dataset.find_videos(data, recipe.folders, note)
    if options.sites:
        sites, held_out = given_sites(found, options.sites, recipe.seed)
        pool, draws = [video for site in sites for video in site], [sites] * options.draws
        settings = settings._replace(recipe=replace(recipe, clients=len(sites)))
    else:
        pool, held_out = deal.train_and_test(found, recipe.seed)
        require_enough(data, pool, held_out, recipe)
        draws = compare.draw_sites(pool, settings)
    vlm = second_stage(held_out, settings, hardware)
    decoded = {
        video.name: video for video in cache.build(pool + held_out, recipe.fps, options.cache, note)
    }

    def readable(videos: list[Found]) -> list[Video]:
        return [decoded[video.name] for video in videos if video.name in decoded]

    dataset.print_found({"train": readable(pool), "test": readable(held_out)}, recipe.classes)
    require_enough(data, readable(pool), readable(held_out), recipe)
    partitions = [[readable(site) for site in sites] for sites in draws]
    if not all(all(sites) for sites in partitions):
        raise Refusal("a site is left with no video to train on: give it more, or another --seed")
    test = TestSet(readable(held_out), recipe, policy)
    return compare.compare(partitions, test, settings, hardware, BACKBONE, vlm)


def require_enough(
    data: Path, train: Sequence[Labelled], test: Sequence[Labelled], recipe: Recipe
) -> None:
    kinds = {video.label == recipe.classes.normal for video in train}
    if not test or len(kinds) < 2:
        raise Refusal(
            f"{data} needs test videos, and both normal and anomalous training videos: add some"
        )


def judge_saved_gate(
    file: Path, data: Path, settings: Settings, hardware: Hardware, note: Note
) -> Outcome:
    """--model: the gate with its own thresholds, on the test split, or on all videos if there is none."""
    recipe, policy, options = settings
    saved, rules = models.unpack_gate(file.read_bytes(), file)
    saved = replace(saved, rules=replace(rules, threshold=policy.threshold))
    found = dataset.find_videos(data, with_own_folders(recipe, options).folders, note)
    held_out = [video for video in found if video.split != "train"]
    vlm = second_stage(held_out, settings, hardware)
    test = TestSet(cache.build(held_out, recipe.fps, options.cache, note), recipe, policy)
    dataset.print_found({"test": test.videos}, recipe.classes)
    if not test.videos:
        raise Refusal(f"{data} has no test videos: give --data the videos to judge")
    tested = compare.test_model(saved, test, hardware, options.out / "cache", BACKBONE)
    outcome = Outcome(test, settings, hardware, cnn=f"{file}")
    for system in compare.choose_systems(options):
        if rules.has(SYSTEMS[system].rule or "fixed"):
            outcome.add(Job(0, system), tested, vlm)
        else:
            print(f"{system} is left out: this gate had too few validation videos for its rule")
    return outcome


def saved_gates_settings(preset: str, given: dict[str, Any]) -> Settings:
    """A stored gate keeps its own settings. Flags may only change what the VLM is shown and asked."""
    file = given["model"]
    saved, _ = models.unpack_gate(file.read_bytes(), file)
    stored = asdict(saved.recipe) | asdict(saved.policy)
    recipe, policy, options = configure(preset, stored, **given)
    recipe = replace(
        recipe, folders=saved.recipe.folders
    )  # --classes may name other folders and words
    descriptions = {name: policy.descriptions.get(name, name) for name in recipe.folders}
    policy = replace(policy, descriptions=descriptions)
    calibration = {name: getattr(policy, name) for name in CALIBRATION}
    changes = differences(saved.recipe, recipe)
    changes += differences(saved.policy, replace(saved.policy, **calibration))
    if changes:
        raise Refusal(f"{file} was trained with {'; '.join(changes)}: leave these flags out")
    return Settings(recipe, policy, options)


def trained_settings(trained: Path | None) -> dict[str, Any]:
    """Models from --trained keep their own settings, whatever their preset means today."""
    for file in sorted(trained.glob("*/checkpoint.safetensors")) if trained else []:
        if file.parent.name in ("binary", "multiclass"):
            return asdict(models.read_checkpoint(file).recipe)
    return {}


def run(preset: str, given: dict[str, Any]) -> None:
    if "data" not in given:
        if "classes" in given:
            raise Refusal("the demo has its own classes: give --classes together with --data")
        print(
            "no --data: this is the demo, on synthetic scenes, with classes that describe their shapes"
        )
        given = given | {"classes": synthetic.CLASSES_FILE}
    if "model" in given:
        settings = saved_gates_settings(preset, given)
    else:
        settings = configure(preset, trained_settings(given.get("trained")), **given)
    options = settings.options
    hardware = machine.hardware(options)
    print(f"running on {hardware}")
    with storage.exclusive(options.out):
        data = options.data or synthetic.write(options.out / "demo-data")
        settings = settings._replace(options=replace(options, data=data))
        notes = []

        def note(line: str) -> None:
            notes.append(line)  # for the report
            say(line)

        if options.model:
            outcome = judge_saved_gate(options.model, data, settings, hardware, note)
        else:
            outcome = train_and_compare(data, settings, hardware, note)
        facts = outcome.facts(str(options.data) if options.data else None)
        folder.save(options.out, replace(facts, notes=notes), outcome.tables())
        report.build(options.out)
