"""One machine's options, and how a preset, a stored model and the flags make the settings of a run."""

import math
from collections.abc import Collection
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple

from ..config import ADDED_SYSTEMS, PRESETS, SYSTEMS, Policy, Recipe, Refusal, setting
from .classes import UCF_CRIME, read_classes


# fmt: off
@dataclass(frozen=True)
class Options:
    """What belongs to one machine. None of it crosses the wire."""

    data: Path | None = setting(None, "footage; else the demo (all) or ./data (client)", roles="all client")
    classes: Path = setting(UCF_CRIME, "a TOML file that names your own classes", roles="all server client")
    out: Path = setting(None, "where results go; else runs/<role>", roles="all server screen report")
    cache: Path = setting(Path("fedgate-cache"), "where decoded frames are kept", roles="all client")
    device: str = setting("auto", "cpu, cuda, cuda:N, mps or auto", roles="all server client screen")
    precision: str = setting(
        "auto", "auto: bfloat16 if native", of=("auto", "float32"), roles="all server client screen"
    )
    threads: int | None = setting(None, "CPU threads", within=(1, 1024), roles="all server client screen")
    vlm: str = setting("Qwen/Qwen3-VL-8B-Instruct", "a hub name, a folder, an OpenAI-compatible URL, or none")
    vlm_model: str | None = setting(None, "the model's name at that URL, if it serves several")
    model: Path | None = setting(None, "use this saved gate: no training, and no server", roles="all screen")
    # The experiment.
    systems: str = setting(",".join(SYSTEMS), "which to run; f-fused and alone are extras", roles="all")
    alpha: float = setting(0.3, "concentration of the Dirichlet partition", within=(0.001, 1e6), roles="all")
    sites: Path | None = setting(None, "take DIR/site-<n>.txt as the partition instead", roles="all")
    draws: int = setting(1, "repeat the federated systems, seed by seed", within=(1, 1000), roles="all")
    in_process: bool = setting(False, "federate inside this process, not over gRPC", roles="all")
    trained: Path | None = setting(None, "use the models in DIR/binary, DIR/multiclass", roles="all")
    # The server.
    listen: str = setting("127.0.0.1:50051", "HOST:PORT to serve on", roles="server")
    round_timeout: float | None = setting(
        None, "seconds until a round goes on with --min-clients", within=(0.1, math.inf), roles="server"
    )
    min_clients: int | None = setting(None, "sites that such a round needs", within=(1, 100), roles="server")
    # A site.
    server: str | None = setting(None, "the server's HOST:PORT", roles="client screen")
    key: Path | None = setting(None, "this site's key; else the only site-*.pem here", roles="client screen")
    videos: Path | None = setting(None, "train only on the videos named in this file", roles="client")
    rule: str = setting("conformal", "what to send", of=("conformal", "fixed", "sensitive"), roles="screen")
    watch: bool = setting(False, "keep following the folders", roles="screen")
    settle: float = setting(10.0, "seconds that a watched file must rest", within=(0, 86400), roles="screen")
    keep_days: float = setting(30.0, "until an event's pictures go", within=(0, math.inf), roles="screen")
# fmt: on


class Settings(NamedTuple):
    recipe: Recipe
    policy: Policy
    options: Options


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def build(kind: Any, values: dict[str, Any]) -> Any:
    """From those of the values that are its fields. The rest get their defaults."""
    own = [field for field in fields(kind) if field.name in values]
    for field in own:
        value = values[field.name]
        within, choices = field.metadata.get("within"), field.metadata.get("of")
        if value is not None and within and not within[0] <= value <= within[1]:
            raise Refusal(
                f"{flag(field.name)} is {value}: give a value from {within[0]} to {within[1]}"
            )
        if choices and value not in choices:
            raise Refusal(f"{flag(field.name)} is {value}: give one of {', '.join(choices)}")
    return kind(**{field.name: values[field.name] for field in own})


def configure(preset: str, stored: dict[str, Any] | None = None, **given: Any) -> Settings:
    """The defaults, then the preset, then what is stored with a model, then what was given."""
    values = read_classes(UCF_CRIME) | PRESETS[preset] | (stored or {}) | given
    if "classes" in given:
        values |= read_classes(given["classes"], list(stored["folders"]) if stored else None)
    recipe, policy, options = (build(kind, values) for kind in (Recipe, Policy, Options))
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
        raise Refusal("--model and --trained give one draw: leave out --draws")
    if options.model and (options.server or options.trained or options.sites):
        raise Refusal("--model is a finished gate: leave out --server, --trained and --sites")
    return Settings(recipe, policy, options)


def values_of(recipe: Recipe, policy: Policy | None = None) -> dict[str, Any]:
    return asdict(recipe) | (asdict(policy) if policy else {})


def differences(stored: dict[str, Any], wanted: dict[str, Any]) -> list[str]:
    """In words, such as "--lr 0.0003, not 0.001". The order of classes counts."""
    return [
        "other --classes" if isinstance(was, dict) else f"{flag(name)} {was}, not {wanted[name]}"
        for name, was in stored.items()
        if was != wanted[name] or (isinstance(was, dict) and list(was) != list(wanted[name]))
    ]


def require_same(where: Path, stored: dict, wanted: dict, free: Collection[str] = ()) -> None:
    """A stored model keeps its own settings. Flags may only change the `free` ones."""
    changes = differences({name: stored[name] for name in stored if name not in free}, wanted)
    if changes:
        raise Refusal(f"{where} was trained with {'; '.join(changes)}: leave these flags out")
