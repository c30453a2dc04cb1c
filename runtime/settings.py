"""One machine's options, and how a preset, a stored model and the flags make the settings of a run."""

import math
from collections.abc import Collection
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple

from ..config import ADDED_SYSTEMS, ALPHA, PRESETS, SYSTEMS, Policy, Recipe, Refusal, setting
from .classes import UCF_CRIME, read_classes
from .terminal import say


# fmt: off
@dataclass(frozen=True)
class Options:
    """The settings of one machine. They are never sent to another machine."""

    data: Path | None = setting(
        None, "the folder of footage; without it, all runs the demo and client reads ./data",
        roles="all client"
    )
    source_fps: float | None = setting(
        None, "the rate at which the folders of frames were extracted [--fps]",
        within=(0.01, 1000), roles="all client"
    )
    classes: Path = setting(UCF_CRIME, "a TOML file that names your own classes", roles="all server client")
    out: Path = setting(None, "the output folder [runs/<role>]", roles="all server screen report")
    cache: Path = setting(Path("fedgate-cache"), "the folder for decoded frames", roles="all client")
    device: str = setting("auto", "cpu, cuda, cuda:N, mps or auto", roles="all server client screen")
    precision: str = setting(
        "auto", "auto uses bfloat16 where the hardware has it", of=("auto", "float32"),
        roles="all server client screen"
    )
    threads: int | None = setting(None, "CPU threads", within=(1, 1024), roles="all server client screen")
    vlm: str = setting("Qwen/Qwen3-VL-8B-Instruct", "a Hugging Face name, a folder, a server's URL or none")
    vlm_model: str | None = setting(None, "the model's name at that URL, if it serves several")
    model: Path | None = setting(None, "use this saved gate: no training, and no server", roles="all screen")
    # The experiment.
    systems: str = setting(",".join(SYSTEMS), "the systems to run; also f-fused and alone", roles="all")
    alpha: float = setting(ALPHA, "the Dirichlet partition's alpha", within=(0.001, 1e6), roles="all")
    sites: Path | None = setting(None, "a folder of site-<n>.txt, to use as the partition", roles="all")
    draws: int = setting(1, "train each system with this many seeds", within=(1, 1000), roles="all")
    in_process: bool = setting(False, "federate inside this process, not over gRPC", roles="all")
    trained: Path | None = setting(None, "use the models in X/binary and X/multiclass", roles="all")
    # The server.
    listen: str = setting("127.0.0.1:50051", "HOST:PORT to serve on", roles="server")
    round_timeout: float | None = setting(
        None, "seconds after which a round goes on without slow sites",
        within=(0.1, math.inf), roles="server"
    )
    min_clients: int | None = setting(
        None, "sites that a round needs after --round-timeout", within=(1, 100), roles="server"
    )
    # A site.
    server: str | None = setting(None, "the server's HOST:PORT", roles="client screen")
    key: Path | None = setting(None, "this site's key file [./site-*.pem]", roles="client screen")
    videos: Path | None = setting(None, "train only on the videos named in this file", roles="client")
    rule: str = setting(
        "conformal", "the rule that decides what is sent; the paper's two judge a video as a whole",
        of=("conformal", "fixed", "sensitive", "paper", "paper-sensitive"), roles="screen"
    )
    watch: bool = setting(False, "go on screening new files as they appear", roles="screen")
    settle: float = setting(
        10.0, "seconds that a watched file must stay unchanged", within=(0, 86400), roles="screen"
    )
    keep_days: float = setting(
        30.0, "days until an event's pictures are deleted", within=(0, math.inf), roles="screen"
    )

    @property
    def needs_training_videos(self) -> bool:
        return not self.model and set(self.systems.split(",")) != {"vlm"}
# fmt: on


class Settings(NamedTuple):
    recipe: Recipe  # for training
    policy: Policy  # for the thresholds and the VLM, after training
    options: Options  # for this machine


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def build(kind: Any, values: dict[str, Any]) -> Any:
    """A Recipe, Policy or Options, with each value checked. A field with no value gets its default."""
    present = [field for field in fields(kind) if field.name in values]
    for field in present:
        value = values[field.name]
        within, choices = field.metadata.get("within"), field.metadata.get("of")
        if value is not None and within and not within[0] <= value <= within[1]:
            raise Refusal(
                f"{flag(field.name)} is {value}: give a value from {within[0]} to {within[1]}"
            )
        if choices and value not in choices:
            raise Refusal(f"{flag(field.name)} is {value}: give one of {', '.join(choices)}")
    return kind(**{field.name: values[field.name] for field in present})


def merge(preset: str, stored: dict[str, Any] | None, given: dict[str, Any]) -> Settings:
    """Merge the settings. From lowest to highest priority: defaults, preset, stored settings, flags."""
    values = read_classes(UCF_CRIME) | PRESETS[preset] | (stored or {}) | given
    if "classes" in given:
        values |= read_classes(given["classes"], list(stored["folders"]) if stored else None)
    return Settings(build(Recipe, values), build(Policy, values), build(Options, values))


def configure(preset: str, stored: dict[str, Any] | None = None, **given: Any) -> Settings:
    """Merge the settings, and refuse any that contradict each other."""
    recipe, policy, options = merge(preset, stored, given)
    systems = SYSTEMS | ADDED_SYSTEMS
    unknown = set(options.systems.split(",")) - set(systems)
    if unknown:
        raise Refusal(f"--systems has no {min(unknown)!r}: choose from {', '.join(systems)}")
    if recipe.lr_min > recipe.lr:
        raise Refusal(f"--lr-min {recipe.lr_min} is above --lr {recipe.lr}: lower it")
    if recipe.motion and recipe.frames < 2:
        raise Refusal("--motion needs at least 2 --frames")
    if policy.vlm_size % 64:
        raise Refusal(f"--vlm-size is {policy.vlm_size}: give a multiple of 64")
    if (options.round_timeout is None) != (options.min_clients is None):
        raise Refusal("--round-timeout and --min-clients go together: give both or neither")
    if (options.min_clients or 0) > recipe.clients:
        raise Refusal(f"--min-clients is above --clients {recipe.clients}: lower it")
    if options.draws > 1 and (options.model or options.trained):
        raise Refusal(
            "--model and --trained use models that are already trained: leave out --draws"
        )
    if options.model and (options.server or options.trained or options.sites):
        raise Refusal("--model is a finished gate: leave out --server, --trained and --sites")
    return Settings(recipe, policy, options)


def values_of(recipe: Recipe, policy: Policy) -> dict[str, Any]:
    return asdict(recipe) | asdict(policy)


def differences(stored: dict[str, Any], wanted: dict[str, Any]) -> dict[str, str]:
    """Each setting that differs, in words such as "--lr 0.0003, not 0.001"."""
    words = {}
    for name, value in stored.items():
        if isinstance(value, dict):  # the order of the classes counts too
            if list(value.items()) != list(wanted[name].items()):
                words[name] = f"other {name} in --classes"
        elif value != wanted[name]:
            words[name] = f"{flag(name)} {value}, not {wanted[name]}"
    return words


def require_same(path: Path, stored: dict, wanted: dict, changeable: Collection[str] = ()) -> None:
    changes = [
        words for name, words in differences(stored, wanted).items() if name not in changeable
    ]
    if changes:
        raise Refusal(f"{path} was trained with {'; '.join(changes)}: leave these flags out")


def configure_for_model(
    path: Path, stored: dict, changeable: Collection[str], preset: str, given: dict
) -> Settings:
    """The settings for using a stored model. They are the ones that were stored with it.

    A flag may override a setting in `changeable`. A flag that contradicts any other stored setting is
    refused.
    """
    settings = configure(preset, stored, **given)
    actual = values_of(settings.recipe, settings.policy)
    require_same(path, stored, actual, changeable)
    # Tell the user how these settings differ from those of a fresh run with the same flags.
    fresh = merge(preset, None, given)
    changes = differences(actual, values_of(fresh.recipe, fresh.policy)).values()
    if changes:
        say(f"{path} has its own settings: {'; '.join(changes)}")
    return settings
