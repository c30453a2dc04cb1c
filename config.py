"""Every setting, once. Each field is also a flag, and the defaults are the paper's."""

import json
import math
import re
import tomllib
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple

VERSION = "0.2.0"


class Refusal(Exception):
    """A fault that the user can mend. Its one line names the cause and the remedy."""


@dataclass(frozen=True)
class Classes:
    """Class names, with the normal class last. A label is an index into them."""

    names: list[str]

    def __len__(self) -> int:
        return len(self.names)

    @property
    def normal(self) -> int:
        return len(self.names) - 1

    @property
    def anomalies(self) -> list[str]:
        return self.names[:-1]


class System(NamedTuple):
    task: str | None  # of its CNN
    federated: bool = False
    rule: str | None = None  # by which its gate sends videos to the VLM

    @property
    def uses_vlm(self) -> bool:
        return self.task is None or self.rule is not None


SYSTEMS = {  # the paper's seven, in its order, and its second operating point
    "c-binary": System("binary"),
    "f-binary": System("binary", federated=True),
    "c-multi": System("multiclass"),
    "f-multi": System("multiclass", federated=True),
    "vlm": System(None),
    "c-hybrid": System("binary", rule="fixed"),
    "f-hybrid": System("binary", federated=True, rule="fixed"),
    "f-hybrid-sensitive": System("binary", federated=True, rule="sensitive"),
}
GATE_CLASSES = Classes(["Anomaly", "NormalVideos"])
ANOMALY, NORMAL = 0, 1  # the gate's two labels
UCF_CRIME = Path(__file__).with_name("ucf-crime.toml")
MAX_CLASSES = 20  # VLM servers return the probabilities of at most 20 options
MAX_VLM_FRAMES, MAX_VLM_SIZE = 32, 768


def setting(
    default: Any, text: str, *, within: tuple = (), of: tuple = (), roles: str = "all server"
) -> Any:
    """A field with its line of help, its range or choices, and the roles that take it."""
    return field(
        default=default, metadata={"help": text, "within": within, "of": of, "roles": roles.split()}
    )


# One line a setting, to be read as a table.
# fmt: off
@dataclass(frozen=True)
class Recipe:
    """What decides a model's weights and scores. It is stored with the model, and sent to the sites.

    A model that was stored before a field existed gets the field's default.
    """

    folders: dict[str, list[str]]  # class -> its folders, from --classes
    task: str = setting("binary", "what to train", of=("binary", "multiclass"), roles="server")
    seed: int = setting(0, "seeds the splits, the partition and training", within=(0, 2**31))
    clients: int = setting(3, "number of sites", within=(1, 100))
    validation: float = setting(0.2, "share of each class that a site sets aside", within=(0, 0.5))
    fps: float = setting(
        3.0, "frames a second; for screen, of footage that states none", within=(0.01, 120),
        roles="all server screen"
    )
    frames: int = setting(20, "frames in a clip", within=(1, 128))
    stride: int = setting(2, "temporal stride within a clip", within=(1, 32))
    size: int = setting(112, "side of a clip at the model's input, in pixels", within=(32, 256))
    rounds: int = setting(20, "FedAvg rounds", within=(1, 10_000))
    epochs: int = setting(2, "local epochs a round", within=(1, 1000))
    batch: int = setting(4, "clips in a batch", within=(1, 1024))
    lr: float = setting(3e-4, "Adam's first learning rate", within=(1e-9, 1))
    lr_min: float = setting(1e-6, "learning rate at the end of the cosine", within=(0, 1))
    smoothing: float = setting(0.05, "label smoothing of the multiclass loss", within=(0, 0.9))
    class_weights: str = setting("global", "by all sites' counts, or a site's own", of=("global", "local"))
    segment: int = setting(1, "length of screening's stretch, in windows", within=(1, 10_000))
    # Additions to the paper, all off by default.
    motion: bool = setting(False, "show the model changes between frames, not pixels")
    augment: bool = setting(False, "crop and mirror training clips at random")
    jitter: bool = setting(False, "turn and reverse them, and vary their colours and noise")

    def __post_init__(self) -> None:
        check_ranges(self)
        if self.lr_min > self.lr:
            raise Refusal(f"--lr-min {self.lr_min} is above --lr {self.lr}: lower it")
        if self.motion and self.frames < 2:
            raise Refusal("--motion needs at least 2 --frames")

    @property
    def classes(self) -> Classes:
        """The classes of the footage."""
        return Classes(list(self.folders))

    @property
    def outputs(self) -> Classes:
        """The classes that the model tells apart."""
        return GATE_CLASSES if self.task == "binary" else self.classes


@dataclass(frozen=True)
class Policy:
    """What happens after the last round: which videos are sent, and what the VLM is shown and asked."""

    descriptions: dict[str, str]  # class -> its words for the VLM, from --classes
    threshold: float = setting(0.5, "the fixed rule sends a video from this score", within=(0, 1))
    temperature: float | None = setting(None, "the sensitive rule's T; else fitted", within=(0.01, 100))
    p_low: float | None = setting(None, "its score threshold; else chosen on validation", within=(0, 1))
    h_low: float | None = setting(None, "its entropy threshold in nats; the same", within=(0, 1))
    max_miss: float = setting(0.1, "share of anomalies that screening may miss", within=(0.001, 0.999))
    vlm_frames: int = setting(8, "frames of a video that the VLM sees", within=(1, MAX_VLM_FRAMES))
    vlm_size: int = setting(512, "their longer side at most; a multiple of 64", within=(64, MAX_VLM_SIZE))
    # Additions to the paper, all off by default.
    refit: bool = setting(False, "multiclass: fit the last layer again, from sums that the sites add up")
    platt: bool = setting(False, "calibrate the gate's score on validation, with a slope and a bias")
    vlm_focus: bool = setting(False, "choose the VLM's frames in proportion to the gate's score")
    vlm_orders: int = setting(1, "average over this many orders of the VLM's options", within=(1, 20))
    vlm_clears: bool = setting(False, "let the VLM call a flagged video normal")

    def __post_init__(self) -> None:
        check_ranges(self)
        if self.vlm_size % 64:
            raise Refusal(f"--vlm-size is {self.vlm_size}: give a multiple of 64")

    @property
    def classes(self) -> Classes:
        return Classes(list(self.descriptions))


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
    systems: str = setting(",".join(SYSTEMS), "which to run; alone adds each site's own gate", roles="all")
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

    def __post_init__(self) -> None:
        check_ranges(self)
        for name in self.systems.split(","):
            if name not in SYSTEMS and name != "alone":
                raise Refusal(f"--systems has no {name!r}: choose from {', '.join(SYSTEMS)}, alone")
        if (self.round_timeout is None) != (self.min_clients is None):
            raise Refusal("--round-timeout and --min-clients go together: give both or neither")
        if self.model and (self.server or self.trained or self.sites or self.draws > 1):
            raise Refusal("--model is a finished gate: leave out --server, --trained, --sites and --draws")


# fmt: on


def public_name(vlm: str) -> str:
    """What may be stored of --vlm. Any part of a URL may be a secret."""
    return "a model server" if "://" in vlm else vlm


class Settings(NamedTuple):
    recipe: Recipe
    policy: Policy
    options: Options


SMALL_VLM = "google/siglip2-base-patch16-224"
PRESETS: dict[str, dict[str, Any]] = {
    "paper": {},
    "quick": {
        "size": 32,
        "frames": 8,
        "rounds": 10,
        "epochs": 1,
        "batch": 8,
        "vlm": SMALL_VLM,
        "vlm_frames": 4,
    },
    "plus": {
        "size": 32,
        "frames": 5,
        "stride": 1,
        "rounds": 90,
        "epochs": 1,
        "batch": 8,
        "segment": 4,
        "motion": True,
        "augment": True,
        "jitter": True,
        "platt": True,
    },
}


def configure(preset: str, stored: dict[str, Any] | None = None, **given: Any) -> Settings:
    """The defaults, then the preset, then what is stored with a model, then what was given."""
    values = PRESETS[preset] | (stored or {}) | given
    folders, descriptions = read_classes(given.get("classes", UCF_CRIME))
    from_file = {"folders": folders, "descriptions": descriptions}
    for name in from_file:
        if "classes" in given or name not in values:  # stored classes beat the default file
            values[name] = from_file[name]

    def build(kind: Any) -> Any:
        return kind(**{f.name: values[f.name] for f in fields(kind) if f.name in values})

    return Settings(build(Recipe), build(Policy), build(Options))


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_ranges(settings: Any) -> None:
    for f in fields(settings):
        value = getattr(settings, f.name)
        within, choices = f.metadata.get("within"), f.metadata.get("of")
        if value is not None and within and not within[0] <= value <= within[1]:
            raise Refusal(
                f"{flag(f.name)} is {value}: give a value from {within[0]} to {within[1]}"
            )
        if choices and value not in choices:
            raise Refusal(f"{flag(f.name)} is {value}: give one of {', '.join(choices)}")


def differences(stored: Recipe | Policy, wanted: Recipe | Policy) -> list[str]:
    """In words, such as "--lr 0.0003, not 0.001"."""
    found = []
    for name, was in asdict(stored).items():
        now = getattr(wanted, name)
        if not isinstance(was, dict) and was != now:
            found.append(f"{flag(name)} {was}, not {now}")
        elif isinstance(was, dict) and json.dumps(was) != json.dumps(now):  # their order counts
            found.append("other --classes")
    return found


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise Refusal(f"{path} is not UTF-8 text: save it as UTF-8") from None


def read_classes(path: Path) -> tuple[dict[str, list[str]], dict[str, str]]:
    """Each class's folders and its description, with the normal class last."""
    try:
        classes = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise Refusal(f"{path}: {error}; see {UCF_CRIME} for the form") from None
    for name, entry in classes.items():
        if not re.fullmatch(r"\w[\w -]*", name):
            raise Refusal(
                f"{path}: rename the class {name!r} with letters, digits, spaces, _ and - only"
            )
        if not is_class_entry(entry):
            form = 'folders = ["..."], description = "..." and normal = true'
            raise Refusal(f"{path}: [{name}] takes only {form}")
    normal = [name for name in classes if classes[name].get("normal")]
    if len(normal) != 1 or not 2 <= len(classes) <= MAX_CLASSES:
        raise Refusal(
            f"{path}: name 2 to {MAX_CLASSES} classes, exactly one of them with normal = true"
        )
    names = [name for name in classes if name not in normal] + normal
    folders = {
        name: [folder.strip() for folder in classes[name].get("folders", [])] for name in names
    }
    descriptions = {name: classes[name].get("description", name).strip() for name in names}
    return folders, descriptions


def is_class_entry(entry: Any) -> bool:
    types = {"folders": list, "description": str, "normal": bool}
    if not isinstance(entry, dict) or any(type(entry[key]) is not types.get(key) for key in entry):
        return False
    return all(isinstance(folder, str) for folder in entry.get("folders", []))
