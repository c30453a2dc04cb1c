"""Videos in, the systems' predictions out: every training that they need, and then each system."""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from .. import gate, partition, routing, systems
from ..config import SYSTEMS, Options, Refusal, Settings, public_name
from ..gate import Window
from ..model import Network
from ..nodes.site import content_hash
from ..partition import V, Video
from ..precision import Hardware
from ..runtime import machine, models, storage
from ..runtime.models import SavedModel
from ..systems import Predictions, SecondStage, Tested, TestSet
from . import provenance
from .folder import Job, Run
from .predictions import predictions_csv, windows_csv
from .trainings import Training, print_estimate

ALONE = SYSTEMS["c-binary"]  # a site alone trains as the centralized gate does, on its own videos


@dataclass
class Outcome:
    """The results of a run, as they come in."""

    test: TestSet
    settings: Settings
    hardware: Hardware
    cnn: str  # what the report calls the model
    draws: list[list[list[Video]]] = field(default_factory=list)  # each one's sites
    predictions: dict[Job, Predictions] = field(default_factory=dict)
    tested: dict[Job, Tested] = field(default_factory=dict)
    losses: dict[str, list[float]] = field(default_factory=dict)  # of the first draw, by training

    def add(self, job: Job, model: Tested, vlm: SecondStage | None) -> None:
        task, _, rule = SYSTEMS.get(job.system, ALONE)
        self.tested[job] = model
        if rule and vlm:
            self.predictions[job] = systems.hybrid(self.test, model, rule, vlm)
        elif task == "binary":
            self.predictions[job] = systems.binary_cnn(self.test, model)
        else:
            self.predictions[job] = systems.multiclass_cnn(self.test, model)

    def tables(self) -> dict[Path, str]:
        tables = {
            job.file("predictions"): predictions_csv(p) for job, p in self.predictions.items()
        }
        for job, model in self.tested.items():
            classes = self.test.recipe.classes if job.system.endswith("-multi") else None
            tables[job.file("windows")] = windows_csv(self.test.videos, model, classes)
        return tables

    def facts(self, data: str | None) -> Run:
        recipe, policy, options = self.settings
        partitioned = {"sites": str(options.sites)} if options.sites else {"alpha": options.alpha}
        sensitive = self.tested.get(Job(0, "f-hybrid-sensitive"))
        first_sites = self.draws[0] if self.draws else []
        return Run(
            data=data,
            cnn=self.cnn,
            machine=machine.facts(self.hardware),
            vlm=public_name(options.vlm),
            commit=provenance.commit(),
            settings=asdict(recipe) | asdict(policy) | partitioned | {"draws": options.draws},
            sites=[partition.class_counts(site, len(recipe.classes)) for site in first_sites],
            site_sizes=[[len(site) for site in sites] for sites in self.draws],
            test=partition.class_counts(self.test.videos, len(recipe.classes)),
            losses=self.losses,
            rules=asdict(sensitive.rules) if sensitive else {},
        )


def choose_systems(options: Options) -> list[str]:
    chosen = [name for name in SYSTEMS if name in options.systems.split(",")]
    if options.vlm == "none":
        chosen = [name for name in chosen if not SYSTEMS[name].uses_vlm]
    if options.model:
        chosen = [
            name for name in chosen if SYSTEMS[name].federated and SYSTEMS[name].task == "binary"
        ]
    elif "alone" in options.systems.split(","):
        chosen.append("alone")
    if not chosen:
        raise Refusal("with this --vlm and --model, none of these --systems can run: add f-binary")
    return chosen


def draw_sites(pool: list[V], settings: Settings) -> list[list[list[V]]]:
    """The partition of each draw. A draw is the federated run with the next seed."""
    recipe, _, options = settings
    seeds = range(recipe.seed, recipe.seed + options.draws)
    return [partition.dirichlet(pool, recipe.clients, options.alpha, seed) for seed in seeds]


def plan(
    draws: list[list[list[Video]]], settings: Settings, hardware: Hardware, network: Network
) -> dict[Job, Training]:
    """The training behind each system in each draw."""
    chosen, trainings = choose_systems(settings.options), {}

    def training(name: str, task: str, draw: int, sites: list[list[Video]]) -> Training:
        recipe = replace(settings.recipe, task=task, seed=settings.recipe.seed + draw)
        federated = name.startswith("f-")
        return Training(name, federated, sites, settings._replace(recipe=recipe), hardware, network)

    for draw, sites in enumerate(draws):
        for system, (task, federated, rule) in SYSTEMS.items():
            if system in chosen and task and (federated or draw == 0):
                job = Job(draw, system)
                trainings[job] = training(f"{'f' if federated else 'c'}-{task}", task, draw, sites)
                require_rule(rule or "fixed", trainings[job])
        if "alone" in chosen:
            for n, videos in enumerate(sites):
                trainings[Job(draw, f"site-{n}-binary")] = training(
                    f"site-{n}-binary", "binary", draw, [videos]
                )
    return trainings


def require_rule(rule: str, training: Training) -> None:
    """Whether a rule can be chosen depends on the labels alone, so it is known before training."""
    normal, policy = training.recipe.classes.normal, training.settings.policy
    videos = [video for site in training.sites().sites for video in site.validation]
    unscored = [routing.Validated(video.label != normal, 0, 0) for video in videos]
    routing.calibrate(unscored, policy).require(rule, policy)


def test_model(
    saved: SavedModel, test: TestSet, hardware: Hardware, memory: Path, network: Network
) -> Tested:
    """Its logits are kept in the folder `memory`, so that a rerun is quick."""

    def score() -> list[list[list]]:
        model = models.restore(saved.weights, saved.recipe, hardware, network)
        videos = gate.score_videos(model, test.videos, saved.recipe, hardware)
        return [[[w.frames.start, w.frames.stop, w.logits] for w in windows] for windows in videos]

    model_hash = models.digest(saved.weights, asdict(saved.recipe))
    name = storage.fingerprint(
        model_hash, content_hash(test.videos), provenance.training_code(network), hardware
    )
    videos = storage.remembered(memory / f"{name}.json", score)
    windows = [
        [Window(range(start, stop), *rest) for start, stop, *rest in rows] for rows in videos
    ]
    return Tested(windows, saved.rules or routing.Rules(saved.policy.threshold))


def compare(
    draws: list[list[list[Video]]],
    test: TestSet,
    settings: Settings,
    hardware: Hardware,
    network: Network,
    vlm: SecondStage | None = None,
) -> Outcome:
    """`draws` holds each draw's sites, and each site's videos."""
    trainings = plan(draws, settings, hardware, network)
    # One gate serves several systems.
    distinct = {training.folder: training for training in trainings.values()}
    print_estimate(list(distinct.values()), test.videos)
    outcome = Outcome(test, settings, hardware, type(network(2)).__name__, draws)
    tested = {}
    for folder, training in distinct.items():
        checkpoint = training.run()
        saved = checkpoint.model(test.policy)
        tested[folder] = test_model(saved, test, hardware, settings.options.out / "cache", network)
        outcome.losses.setdefault(training.name, [record.loss for record in checkpoint.history])
    if vlm and "vlm" in choose_systems(settings.options):
        outcome.predictions[Job(0, "vlm")] = systems.standalone_vlm(test, vlm)
    for job, training in trainings.items():
        outcome.add(job, tested[training.folder], vlm)
    return outcome
