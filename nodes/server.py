"""--role server: run the rounds, publish the model, and then serve the gate and the VLM."""

from contextlib import suppress
from dataclasses import asdict
from typing import Any

from ..beyond.precision import CPU
from ..model import new_model
from ..proto import fedgate_pb2_grpc as rpc
from ..proto import wire
from ..runtime import machine, models, storage
from ..runtime.settings import Settings, configure, differences, require_same, values_of
from ..runtime.terminal import say
from ..runtime.vlm_backend import Backend
from . import quality
from .federation import Federation
from .hub import Hub
from .service import Service


class Server:
    """Listens from the start of a `with` block to its end."""

    def __init__(self, settings: Settings) -> None:
        recipe, policy, options = settings
        self.folder = options.out
        file = options.out / models.CHECKPOINT
        model = new_model(recipe, CPU)
        checkpoint = models.resume(file, model, recipe, policy)
        self.hub = Hub(recipe, options, checkpoint.sites)
        self.federation = Federation(checkpoint, file, self.hub, model)
        self.grpc, port = wire.listen(
            options.listen, self.folder / "keys", recipe.clients, checkpoint.weights
        )
        self.address = f"{options.listen.rpartition(':')[0]}:{port}"
        has_vlm = options.vlm != "none" and recipe.task == "binary"
        backend = Backend(policy, options, machine.hardware(options)) if has_vlm else None
        self.service = Service(self.hub, policy, backend)
        rpc.add_FedGateServicer_to_server(self.service, self.grpc)

    def __enter__(self) -> "Server":
        self.grpc.start()
        say(f"listening on {self.address}; the sites' keys are in {self.folder / 'keys'}")
        return self

    def __exit__(self, *_: object) -> None:
        self.grpc.stop(None).wait(2)

    def train(self) -> None:
        start = self.federation.checkpoint
        if not start.finished:
            self.hub.gather()
            sites = self.hub.declared
            if start.recipe.task == "binary" and all(site.binds for site in sites.values()):
                say(quality.outlook(sites, start.policy))
            self.federation.train()

    def serve(self) -> None:
        """For ever. A site that missed a gate's validation is asked when it comes back."""
        while True:
            last = self.federation.checkpoint
            file = self.folder / models.MODEL
            saved = last.model()
            packed = saved.pack()
            storage.write(file, packed)
            quality.describe(last, saved.rules)
            self.service.gate = packed
            self.hub.done = set(
                last.validated_by if last.recipe.task == "binary" else self.hub.heard
            )
            say(f"training is over, and the model is in {file}: serving until stopped")
            self.federation.validate()  # waits until such a site answers
            self.federation.checkpoint.write(self.federation.file)


def own_settings(preset: str, given: dict[str, Any]) -> Settings:
    """A run that has begun keeps its settings, whatever its preset means today."""
    out, stored = given["out"], models.stored_settings(given["out"])
    settings = configure(preset, stored, **given)
    require_same(
        out, stored, values_of(settings.recipe), free=["segment", *asdict(settings.policy)]
    )
    usual = values_of(*configure(preset)[:2])
    replaced = {*given, "folders", "descriptions"} if "classes" in given else given
    kept = differences({name: stored[name] for name in stored if name not in replaced}, usual)
    if kept:
        say(f"{out} keeps its own settings: {'; '.join(kept)}")
    return settings


def run(preset: str, given: dict[str, Any]) -> None:
    settings = own_settings(preset, given)
    with storage.exclusive(settings.options.out), Server(settings) as server:
        server.train()
        with suppress(KeyboardInterrupt):
            server.serve()
