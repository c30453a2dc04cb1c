"""The paper's settings, with its values as their defaults. Each field is also a flag."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

VERSION = "0.5.0"
ALPHA = 0.3  # the concentration of the Dirichlet partition, and the default of --alpha


class Refusal(Exception):
    """A fault that the user can fix. Its one line names the cause and the remedy."""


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
ADDED_SYSTEMS = {  # additions, which run only when they are named
    "f-fused": System("multiclass", federated=True, rule="fused"),
    "alone": System("binary"),  # each site trains a gate on its own videos
}
GATE_CLASSES = Classes(["Anomaly", "NormalVideos"])
ANOMALY, NORMAL = 0, 1  # the gate's two labels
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
        3.0, "frames sampled a second; for screen, the rate of footage that states none",
        within=(0.01, 120), roles="all server screen"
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
    class_weights: str = setting(
        "global", "weight the classes by all sites' counts, or by each site's own", of=("global", "local")
    )
    # Additions to the paper, all off by default.
    segment: int = setting(1, "windows that screening averages over", within=(1, 10_000))
    motion: bool = setting(False, "show the model changes between frames, not pixels")
    augment: bool = setting(False, "crop and mirror training clips at random")
    jitter: bool = setting(False, "rotate and reverse training clips, and vary their colours and noise")

    @property
    def window(self) -> int:
        """The frames that a clip is taken from."""
        return (self.frames - 1) * self.stride + 1

    @property
    def hop(self) -> int:
        """The frames from one scored window to the next."""
        if self.motion:  # an addition: windows share a frame, so no change falls between two
            return self.window - 1
        return self.frames * self.stride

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
    threshold: float = setting(0.5, "the fixed and default rules send from this score", within=(0, 1))
    temperature: float | None = setting(None, "the sensitive rule's T [fitted]", within=(0.01, 100))
    p_low: float | None = setting(None, "that rule's score threshold [fitted]", within=(0, 1))
    h_low: float | None = setting(None, "its entropy threshold, in nats [fitted]", within=(0, 1))
    vlm_frames: int = setting(8, "frames of a video that the VLM sees", within=(1, MAX_VLM_FRAMES))
    vlm_size: int = setting(512, "their largest side; a multiple of 64", within=(64, MAX_VLM_SIZE))
    # Additions to the paper. The switches are off by default.
    max_miss: float = setting(0.1, "share of anomalies that screening may miss", within=(0.001, 0.999))
    refit: bool = setting(False, "fit a multiclass model's last layer again after the last round")
    platt: bool = setting(False, "calibrate the gate's score on validation, with a slope and a bias")
    vlm_focus: bool = setting(False, "choose the VLM's frames in proportion to the gate's score")
    vlm_orders: int = setting(1, "average over this many orders of the VLM's options", within=(1, 20))
    vlm_clears: bool = setting(False, "let the VLM call a flagged video normal")

    @property
    def classes(self) -> Classes:
        return Classes(list(self.descriptions))


SMALL_VLM = "google/siglip2-base-patch16-224"
PRESETS: dict[str, dict[str, Any]] = {
    "paper": {},
    "quick": {"size": 32, "frames": 8, "rounds": 10, "epochs": 1, "batch": 8,
              "vlm": SMALL_VLM, "vlm_frames": 4},
    "plus": {"size": 32, "frames": 5, "stride": 1, "rounds": 90, "epochs": 1, "batch": 8, "segment": 4,
             "motion": True, "augment": True, "jitter": True, "platt": True},
}
# fmt: on
