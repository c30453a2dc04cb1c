"""--role server: run the rounds, write the model, and then serve the gate and the VLM."""

from contextlib import suppress
from dataclasses import fields, replace
from typing import Any

from ..backends.backend import Backend
from ..beyond.precision import CPU
from ..config import Policy
from ..model import new_model
from ..proto import fedgate_pb2_grpc as rpc
from ..proto import wire
from ..runtime import checkpoints, machine, storage, weights_file
from ..runtime.settings import Settings, configure_for_model
from ..runtime.terminal import say
from . import validation_summary
from .federation import Federation
from .remote_sites import RemoteSites
from .service import Service

# The user may change these settings after training has begun, since the rounds do not depend on them.
CHANGEABLE = ["segment", *(field.name for field in fields(Policy))]


class Server:
    """The gRPC server and its training. It listens from the start of a `with` block to its end."""

    def __init__(self, settings: Settings) -> None:
        recipe, policy, options = settings
        self.folder = options.out
        checkpoint_file = options.out / checkpoints.CHECKPOINT_FILE
        model = new_model(recipe, CPU)
        checkpoint = checkpoints.resume(checkpoint_file, model, recipe, policy)
        self.sites = RemoteSites(recipe, options, checkpoint.sites)
        self.federation = Federation(checkpoint, checkpoint_file, self.sites, model)
        self.grpc, port = wire.listen(
            options.listen, self.folder / "keys", recipe.clients, checkpoint.weights
        )
        self.address = f"{options.listen.rpartition(':')[0]}:{port}"
        has_vlm = options.vlm != "none" and recipe.task == "binary"
        backend = Backend(policy, options, machine.hardware(options)) if has_vlm else None
        self.service = Service(self.sites, policy, backend)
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
            self.sites.wait_until_joined()
            # A declaration that an earlier release stored does not list the validation anomalies.
            knows_anomalies = all(
                site.is_from_this_release for site in self.sites.declared.values()
            )
            if start.recipe.task == "binary" and knows_anomalies:
                say(validation_summary.before_training(self.sites.declared, start.policy))
            self.federation.train()

    def serve(self) -> None:
        """Write the model, and serve it until the process is stopped.

        A site may have been offline while a gate was validated. When that site reconnects, it is asked
        for its validation scores. The loop then chooses the thresholds again, and rewrites the model.
        """
        while True:
            checkpoint = self.federation.checkpoint
            model_file = self.folder / weights_file.MODEL_FILE
            saved = checkpoint.finished_model()
            packed = saved.pack()
            storage.write(model_file, packed)
            validation_summary.print_summary(checkpoint, saved.rules)
            self.service.gate = packed
            all_sites = range(checkpoint.recipe.clients)
            # Only a gate has rules and needs validation scores. For any other model, every site is finished.
            self.sites.finished_sites = set(checkpoint.validated_by if saved.rules else all_sites)
            say(f"training is over, and the model is in {model_file}: serving until stopped")
            self.federation.validate()  # blocks until an unfinished site replies, perhaps for ever
            self.federation.checkpoint.write(self.federation.checkpoint_file)


def run(preset: str, given: dict[str, Any]) -> None:
    stored = checkpoints.stored_settings(given["out"])
    is_gate = stored.get("task") == "binary" and (given["out"] / weights_file.MODEL_FILE).exists()
    changeable = [*CHANGEABLE, "folders"] if is_gate else CHANGEABLE
    settings = configure_for_model(given["out"], stored, changeable, preset, given)
    if is_gate:  # other --classes change only the VLM's options, and the sites' labels stay
        settings = settings._replace(recipe=replace(settings.recipe, folders=stored["folders"]))
    with storage.exclusive(settings.options.out), Server(settings) as server:
        server.train()
        with suppress(KeyboardInterrupt):
            server.serve()
