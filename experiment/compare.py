"""Videos in, a report out: every training that the systems need, and then each system."""

from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

from numpy import ndarray

from .. import gate, partition, systems
from ..config import ADDED_SYSTEMS, SYSTEMS, Refusal, System
from ..model import BACKBONE, Network
from ..partition import Video
from ..routing import Rules
from ..runtime import machine, models, provenance, storage
from ..runtime.models import SavedModel
from ..runtime.settings import Options, Settings, values_of
from ..systems import SecondStage, Tested, TestSet
from . import deal, folder, predictions, report
from .folder import Job, Run
from .fused import fused
from .trainings import Training, print_estimate


def compare(train: list[Video], test: list[Video], settings: Settings, **more: Any) -> None:
    """The whole experiment, on videos of your own. `run_systems` explains the other arguments."""
    vlm = settings.options.vlm if more.get("vlm") else "none"
    # Only this process has the videos.
    settings = settings._replace(options=replace(settings.options, in_process=True, vlm=vlm))
    with storage.exclusive(settings.options.out):
        run_systems(deal.draw_sites(train, settings), test, settings, **more)


def run_systems(
    draws: list[list[list[Video]]],  # each draw's sites, and each site's videos
    videos: list[Video],  # for testing
    settings: Settings,
    data: str | None,  # what the report calls them; None for the demo's scenes
    network: Network = BACKBONE,
    vlm: SecondStage | None = None,
    notes: list[str] | None = None,  # what a reader of the report should know
    frame_auc: Callable[[list[ndarray]], float] | None = None,  # from each video's log odds
) -> None:
    recipe, policy, options = settings
    test = TestSet(videos, recipe, policy)
    chosen = choose_systems(options)
    trainings = plan(draws, settings, network)
    run = Run(
        data=data,
        vlm=folder.public_name(options.vlm),
        commit=provenance.commit(),
        settings=values_of(recipe, policy)
        | ({"sites": str(options.sites)} if options.sites else {"alpha": options.alpha})
        | {"draws": options.draws, "systems": ",".join(chosen)},
        sites=[partition.class_counts(site, len(recipe.classes)) for site in draws[0]],
        test=partition.class_counts(videos, len(recipe.classes)),
        cnn=str(options.model or type(network(2)).__name__),
        machine=machine.facts(machine.hardware(options)),
        site_sizes=[[len(site) for site in sites] for sites in draws],
        notes=notes or [],
    )
    if "f-fused" in chosen and not policy.refit:
        run.notes.append("f-fused ran without --refit, which makes its model much better")
        print(run.notes[-1])
    distinct = {one.folder: one for one in trainings.values()}  # one gate serves several systems
    todo = [one for one in distinct.values() if not options.model and not one.trained()]
    if todo:
        print_estimate(todo, videos)
    tested = {place: score(model_of(one, run), videos, one) for place, one in distinct.items()}
    tables = {}
    if vlm and "vlm" in chosen:
        found = systems.standalone_vlm(test, vlm)
        tables[Job(0, "vlm").file("predictions")] = predictions.as_table(found, test)
    for job, training in trainings.items():
        task, _, rule = chosen.get(job.system, ADDED_SYSTEMS["alone"])
        model = tested[training.folder]
        if not model.rules.has(rule or "fixed"):
            print(f"{job.system} is left out: this gate had too few validation videos for its rule")
            continue
        if rule == "fused" and vlm:
            found = fused(test, model, vlm)
        elif rule and vlm:
            found = systems.hybrid(test, model, rule, vlm)
        elif task == "binary":
            found = systems.binary_cnn(test, model)
        else:
            found = systems.multiclass_cnn(test, model)
        tables[job.file("predictions")] = predictions.as_table(found, test, model, task == "binary")
        tables[job.file("windows")] = predictions.windows_table(test, model, task == "binary")
        if job == (0, "f-hybrid-sensitive"):
            run.rules.update(asdict(model.rules))
        if frame_auc and job.system.endswith("-binary"):
            run.frame_auc.append((*job, frame_auc(list(map(gate.log_odds, model.logits)))))
    folder.save(options.out, run, tables)
    report.build(options.out)


def choose_systems(options: Options) -> dict[str, System]:
    wanted = options.systems.split(",")
    chosen = {
        name: system
        for name, system in (SYSTEMS | ADDED_SYSTEMS).items()
        if name in wanted
        and not (system.uses_vlm and options.vlm == "none")
        and not (options.model and (system.task, system.federated) != ("binary", True))
    }
    if not chosen:
        raise Refusal("with this --vlm and --model, none of these --systems can run: add f-binary")
    return chosen


def plan(
    draws: list[list[list[Video]]], settings: Settings, network: Network
) -> dict[Job, Training]:
    """The training behind each system in each draw."""
    chosen = choose_systems(settings.options)
    trainings = {}

    def add(job: Job, name: str, task: str, sites: list[list[Video]]) -> None:
        recipe = replace(settings.recipe, task=task, seed=settings.recipe.seed + job.draw)
        trainings[job] = Training(name, sites, settings._replace(recipe=recipe), network)
        # Whether this rule can be chosen depends on the labels alone, so it is known before training.
        if job.system == "f-hybrid-sensitive" and sites:
            aside = [partition.set_aside(own, recipe.validation, recipe.seed)[1] for own in sites]
            kinds = {video.label == recipe.classes.normal for video in sum(aside, [])}
            is_given = models.calibrate([], settings.policy).has("sensitive")
            if len(kinds) < 2 and not is_given:
                raise models.lack("sensitive", settings.policy)

    for draw, sites in enumerate(draws):
        for system, (task, federated, _) in chosen.items():
            if system != "alone" and task and (federated or draw == 0):
                add(Job(draw, system), f"{'f' if federated else 'c'}-{task}", task, sites)
        for n, videos in enumerate(sites if "alone" in chosen else []):
            add(Job(draw, f"site-{n}-binary"), f"site-{n}-binary", "binary", [videos])
    return trainings


def model_of(training: Training, run: Run) -> SavedModel:
    """Its losses go into `run`. With --model, the training is already finished."""
    _, policy, options = training.settings
    if options.model:
        saved, rules = models.unpack_gate(options.model.read_bytes(), options.model)
        return replace(saved, rules=replace(rules, threshold=policy.threshold))
    checkpoint, saved = training.run()
    draw = training.recipe.seed - run.settings["seed"]
    name = f"draw-{draw}/{training.name}" if draw else training.name
    run.losses[name] = [record.loss for record in checkpoint.history]
    run.validation_losses[name] = checkpoint.validation_losses[1:]  # after each round
    return saved


def score(saved: SavedModel, videos: list[Video], training: Training) -> Tested:
    hardware = machine.hardware(training.settings.options)
    model = models.restore(saved.weights, saved.recipe, hardware, training.network)
    logits = gate.score_videos(model, videos, saved.recipe, hardware)
    return Tested(logits, saved.rules or Rules(0.5))
