from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Empty(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Description(_message.Message):
    __slots__ = ("recipe", "site", "vlm_problem")
    RECIPE_FIELD_NUMBER: _ClassVar[int]
    SITE_FIELD_NUMBER: _ClassVar[int]
    VLM_PROBLEM_FIELD_NUMBER: _ClassVar[int]
    recipe: str
    site: int
    vlm_problem: str
    def __init__(self, recipe: _Optional[str] = ..., site: _Optional[int] = ..., vlm_problem: _Optional[str] = ...) -> None: ...

class Task(_message.Message):
    __slots__ = ("job", "round", "weights", "counts", "title", "id")
    class Job(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        WAIT: _ClassVar[Task.Job]
        TRAIN: _ClassVar[Task.Job]
        VALIDATE: _ClassVar[Task.Job]
        SUM: _ClassVar[Task.Job]
        DONE: _ClassVar[Task.Job]
    WAIT: Task.Job
    TRAIN: Task.Job
    VALIDATE: Task.Job
    SUM: Task.Job
    DONE: Task.Job
    JOB_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    TITLE_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    job: Task.Job
    round: int
    weights: bytes
    counts: _containers.RepeatedScalarFieldContainer[int]
    title: str
    id: str
    def __init__(self, job: _Optional[_Union[Task.Job, str]] = ..., round: _Optional[int] = ..., weights: _Optional[bytes] = ..., counts: _Optional[_Iterable[int]] = ..., title: _Optional[str] = ..., id: _Optional[str] = ...) -> None: ...

class Reply(_message.Message):
    __slots__ = ("join", "task", "tensors", "loss", "validation", "validation_loss", "validation_videos")
    JOIN_FIELD_NUMBER: _ClassVar[int]
    TASK_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    LOSS_FIELD_NUMBER: _ClassVar[int]
    VALIDATION_FIELD_NUMBER: _ClassVar[int]
    VALIDATION_LOSS_FIELD_NUMBER: _ClassVar[int]
    VALIDATION_VIDEOS_FIELD_NUMBER: _ClassVar[int]
    join: Join
    task: str
    tensors: bytes
    loss: float
    validation: _containers.RepeatedCompositeFieldContainer[Validated]
    validation_loss: float
    validation_videos: int
    def __init__(self, join: _Optional[_Union[Join, _Mapping]] = ..., task: _Optional[str] = ..., tensors: _Optional[bytes] = ..., loss: _Optional[float] = ..., validation: _Optional[_Iterable[_Union[Validated, _Mapping]]] = ..., validation_loss: _Optional[float] = ..., validation_videos: _Optional[int] = ...) -> None: ...

class Join(_message.Message):
    __slots__ = ("process", "recipe", "data", "counts", "anomalies")
    PROCESS_FIELD_NUMBER: _ClassVar[int]
    RECIPE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    ANOMALIES_FIELD_NUMBER: _ClassVar[int]
    process: str
    recipe: str
    data: str
    counts: _containers.RepeatedScalarFieldContainer[int]
    anomalies: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, process: _Optional[str] = ..., recipe: _Optional[str] = ..., data: _Optional[str] = ..., counts: _Optional[_Iterable[int]] = ..., anomalies: _Optional[_Iterable[str]] = ...) -> None: ...

class Validated(_message.Message):
    __slots__ = ("anomalous", "mean", "highest", "digest")
    ANOMALOUS_FIELD_NUMBER: _ClassVar[int]
    MEAN_FIELD_NUMBER: _ClassVar[int]
    HIGHEST_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    anomalous: bool
    mean: float
    highest: float
    digest: str
    def __init__(self, anomalous: bool = ..., mean: _Optional[float] = ..., highest: _Optional[float] = ..., digest: _Optional[str] = ...) -> None: ...

class Process(_message.Message):
    __slots__ = ("process",)
    PROCESS_FIELD_NUMBER: _ClassVar[int]
    process: str
    def __init__(self, process: _Optional[str] = ...) -> None: ...

class GateRequest(_message.Message):
    __slots__ = ("known",)
    KNOWN_FIELD_NUMBER: _ClassVar[int]
    known: str
    def __init__(self, known: _Optional[str] = ...) -> None: ...

class Gate(_message.Message):
    __slots__ = ("model",)
    MODEL_FIELD_NUMBER: _ClassVar[int]
    model: bytes
    def __init__(self, model: _Optional[bytes] = ...) -> None: ...

class Frames(_message.Message):
    __slots__ = ("jpegs", "seconds")
    JPEGS_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    jpegs: _containers.RepeatedScalarFieldContainer[bytes]
    seconds: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, jpegs: _Optional[_Iterable[bytes]] = ..., seconds: _Optional[_Iterable[float]] = ...) -> None: ...

class Verdict(_message.Message):
    __slots__ = ("predicted", "probability")
    PREDICTED_FIELD_NUMBER: _ClassVar[int]
    PROBABILITY_FIELD_NUMBER: _ClassVar[int]
    predicted: str
    probability: float
    def __init__(self, predicted: _Optional[str] = ..., probability: _Optional[float] = ...) -> None: ...
