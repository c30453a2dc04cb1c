"""From videos to a report: train every model that the chosen systems need, and then test each system.

A draw is one training of every system, with its own seed and so its own partition.
"""

import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import asdict, replace
from typing import Any

from numpy import ndarray
from tqdm import tqdm

from .. import gate, partition, systems
from ..config import ADDED_SYSTEMS, SYSTEMS, Refusal, System
from ..model import BACKBONE, Network
from ..partition import Video
from ..routing import Rules
from ..runtime import machine, provenance, site_records, storage, weights_file
from ..runtime.settings import Options, Settings, values_of
from ..systems import SecondStage, Tested, TestSet
from . import assign_videos, report, run_folder, write_predictions
from .fused import fused
from .run_folder import RunInfo, SystemDraw
from .trainings import Training, print_estimate, training_code_hash

Partition = list[list[Video]]  # each site's videos


def compare(train: list[Video], test: list[Video], settings: Settings, **more: Any) -> None:
    """Run the whole experiment on videos of your own. See `run_systems` for the arguments in `more`."""
    vlm = settings.options.vlm if more.get("vlm") else "none"
    # No other process has these videos, so the sites must run in this one.
    settings = settings._replace(options=replace(settings.options, in_process=True, vlm=vlm))
    with storage.exclusive(settings.options.out):
        run_systems(assign_videos.draw_partitions(train, settings), test, settings, **more)


def run_systems(
    partitions: list[Partition],  # one for each draw
    test_videos: list[Video],
    settings: Settings,
    data: str | None,  # what the report calls the data; None for the demo's scenes
    network: Network = BACKBONE,
    vlm: SecondStage | None = None,
    notes: list[str] | None = None,  # what a reader of the report should know
    # Computes a gate's frame-level AUC from the log odds of each test video's windows.
    frame_auc: Callable[[list[ndarray]], float] | None = None,
    quiet: bool = False,  # show one progress bar in place of each training's lines
) -> None:
    recipe, policy, options = settings
    test = TestSet(test_videos, recipe, policy)
    chosen = choose_systems(options)
    trainings = plan_trainings(chosen, partitions, settings, network)
    info = RunInfo(
        data=data,
        vlm=run_folder.public_name(options.vlm),
        commit=provenance.commit(),
        settings=values_of(recipe, policy)
        | ({"sites": str(options.sites)} if options.sites else {"alpha": options.alpha})
        | ({"source_fps": options.source_fps} if options.source_fps else {})
        | {"draws": options.draws, "systems": ",".join(chosen)},
        sites=[partition.class_counts(site, len(recipe.classes)) for site in partitions[0]],
        test=partition.class_counts(test_videos, len(recipe.classes)),
        cnn=str(options.model or type(network(2)).__name__),
        machine=machine.describe(machine.hardware(options)),
        site_sizes=[[len(site) for site in sites] for sites in partitions],
        notes=notes or [],
    )
    if "f-fused" in chosen and not policy.refit:
        info.notes.append("f-fused is meant to run with --refit, and does worse without it")
        print(info.notes[-1])

    # One model may serve several systems, and is trained only once.
    by_folder = {training.folder: training for training in trainings.values()}
    untrained = [
        training
        for training in by_folder.values()
        if not options.model and not training.stored_checkpoint()
    ]
    if untrained:
        print_estimate(untrained, test_videos)
    progress = tqdm(by_folder.values(), "training", unit="model", disable=None if quiet else True)
    with redirect_stdout(None if quiet else sys.stdout):
        models = {one.folder: train_and_score(one, test_videos, info) for one in progress}

    files = {}  # the text of each CSV file, by its path
    if vlm and "vlm" in chosen:
        predictions = systems.standalone_vlm(test, vlm)
        files[SystemDraw(0, "vlm").file("predictions")] = write_predictions.as_csv(
            predictions, test
        )
    for key, training in trainings.items():
        # The system "alone" trains one gate per site, named site-<n>-binary. `chosen` lacks those names.
        task, _, rule = chosen.get(key.system, ADDED_SYSTEMS["alone"])
        model = models[training.folder]
        if not model.rules.has(rule or "fixed"):
            print(f"{key.system} is left out: this gate had too few validation videos for its rule")
            continue
        has_gate = task == "binary"
        if rule and vlm and has_gate:
            predictions = systems.hybrid(test, model, rule, vlm)
        elif rule and vlm:
            predictions = fused(test, model, vlm)
        elif has_gate:
            predictions = systems.binary_cnn(test, model)
        else:
            predictions = systems.multiclass_cnn(test, model)
        files[key.file("predictions")] = write_predictions.as_csv(
            predictions, test, model, has_gate
        )
        files[key.file("windows")] = write_predictions.windows_csv(test, model, has_gate)
        if rule == "sensitive" and key.draw == 0:
            info.rules.update(asdict(model.rules))
        if frame_auc and predictions.is_gate:
            info.frame_auc.append((*key, frame_auc(list(map(gate.log_odds, model.logits)))))
    run_folder.save(options.out, info, files)
    report.build(options.out)


def choose_systems(options: Options) -> dict[str, System]:
    """The systems in --systems that can run.

    --model supplies a trained federated gate, so it leaves only the systems that use such a gate.
    """
    wanted = options.systems.split(",")
    chosen = {
        name: system
        for name, system in (SYSTEMS | ADDED_SYSTEMS).items()
        if name in wanted
        and not (system.uses_vlm and options.vlm == "none")
        and not (options.model and (system.task, system.federated) != ("binary", True))
    }
    if not chosen:
        raise Refusal(
            "with this --vlm and --model, none of these --systems can run: add f-binary to them"
        )
    return chosen


def plan_trainings(
    chosen: dict[str, System], partitions: list[Partition], settings: Settings, network: Network
) -> dict[SystemDraw, Training]:
    """The training behind each system in each draw."""
    code_hash = training_code_hash(network)
    trainings = {}
    for draw, sites in enumerate(partitions):
        for system, (task, is_federated, _) in chosen.items():
            if not task:  # the VLM alone needs no training
                continue
            recipe = replace(settings.recipe, task=task, seed=settings.recipe.seed + draw)
            training = Training(
                f"{'f' if is_federated else 'c'}-{task}",
                sites,
                is_federated=is_federated,
                settings=settings._replace(recipe=recipe),
                network=network,
                code_hash=code_hash,
            )
            if system == "alone":
                for number, videos in enumerate(sites):
                    name = f"site-{number}-binary"
                    trainings[SystemDraw(draw, name)] = replace(
                        training, name=name, videos=[videos]
                    )
            else:
                trainings[SystemDraw(draw, system)] = training
            if system == "f-hybrid-sensitive" and sites:
                require_sensitive_rule(training)
    return trainings


def require_sensitive_rule(training: Training) -> None:
    """Refuse before training if the sensitive rule can be neither fitted nor taken from the flags."""
    policy, normal = training.settings.policy, training.recipe.classes.normal
    is_normal = [video.label == normal for site in training.sites for video in site.validation]
    is_given = site_records.choose_rules([], policy).has("sensitive")
    if (all(is_normal) or not any(is_normal)) and not is_given:
        raise site_records.missing_threshold_error("sensitive", policy)


def train_and_score(training: Training, test_videos: list[Video], info: RunInfo) -> Tested:
    """Train the model, or load --model, and score the test videos. A training's losses go into `info`."""
    _, policy, options = training.settings
    if options.model:
        saved, rules = weights_file.unpack_gate(options.model.read_bytes(), options.model)
        saved = replace(saved, rules=replace(rules, threshold=policy.threshold))
    else:
        checkpoint, saved = training.run()
        draw = training.recipe.seed - info.settings["seed"]
        name = f"draw-{draw}/{training.name}" if draw else training.name
        info.losses[name] = [record.loss for record in checkpoint.history]
        info.validation_losses[name] = checkpoint.validation_losses[1:]  # after each round
    hardware = machine.hardware(options)
    model = saved.restore(hardware, training.network)
    logits = gate.score_videos(model, test_videos, saved.recipe, hardware)
    return Tested(logits, saved.rules or Rules(threshold=0.5))  # a multiclass model has no rules
