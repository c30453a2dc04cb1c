"""Run FedGate's local training under Flower, as in the paper. It needs `pip install flwr`.

    python examples/flower_fleet.py server 8080 --out flower.safetensors
    python examples/flower_fleet.py site 8080 --number 0 --data DIR --videos site-0.txt --counts 81 82

--counts gives the numbers of anomalous and of normal training videos, summed over all sites.
The class weights need them, and Flower does not gather them.
Flower's gRPC mode does not authenticate sites, so this example only connects within one machine.
The server writes a finished gate, which you can give to `fedgate.load` or `--model`.
"""

import argparse
import json
import os
import sys
from pathlib import Path

os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
sys.path.insert(0, str(Path(__file__).parent.parent))

import flwr
import torch
from flwr.common import Config, Metrics, NDArrays

from fedgate import fedavg
from fedgate.beyond.precision import CPU
from fedgate.config import PRESETS, Recipe
from fedgate.footage import cache, dataset, names
from fedgate.model import Weights, new_model
from fedgate.nodes.site import Site
from fedgate.runtime import storage
from fedgate.runtime.checkpoints import Checkpoint
from fedgate.runtime.settings import configure
from fedgate.runtime.site_records import ValidationScore


def as_weights(parameters: NDArrays, template: Weights) -> Weights:
    """Restore the names and the types that the template has.

    Flower passes arrays without their names, and turns BatchNorm's counter into a float.
    """
    pairs = zip(template, parameters, strict=True)
    return {name: torch.as_tensor(array).to(template[name].dtype) for name, array in pairs}


def as_parameters(weights: Weights) -> NDArrays:
    return [tensor.contiguous().numpy() for tensor in weights.values()]


class Client(flwr.client.NumPyClient):
    """A site. Flower calls `fit` and then `evaluate` in each round."""

    def __init__(self, args: argparse.Namespace, recipe: Recipe) -> None:
        on_disk = dataset.find_videos(args.data, recipe.folders)
        listed = names.named_in(args.videos, on_disk)
        videos = cache.build(listed, recipe.fps, Path("fedgate-cache"))
        self.site = Site(args.number, videos, recipe, CPU)
        self.all_counts = args.counts

    def fit(self, parameters: NDArrays, config: Config) -> tuple[NDArrays, int, Metrics]:
        weights = as_weights(parameters, self.site.global_model.state_dict())
        round_ = int(config["round"])
        update = fedavg.local_update(self.site.trainer, round_, weights, self.all_counts)
        return as_parameters(update.weights), update.examples, {}

    def evaluate(self, parameters: NDArrays, config: Config) -> tuple[float, int, Metrics]:
        """After the last round, send the validation videos' scores, which set the gate's thresholds."""
        self.site.global_model.load_state_dict(
            as_weights(parameters, self.site.global_model.state_dict())
        )
        videos = self.site.validation_scores() if config["is_last"] else []
        rows = [(video.anomalous, video.mean, video.highest) for video in videos]
        # Flower requires a loss and a number of examples, but this server uses neither.
        return 0.0, 1, {"validation": json.dumps(rows)}


def serve(args: argparse.Namespace, recipe: Recipe) -> None:
    """Run the rounds with Flower's FedAvg, and write the gate."""
    weights = new_model(recipe, CPU).state_dict()
    validation: list[ValidationScore] = []

    def after_round(number: int, parameters: NDArrays, config: Config) -> None:
        print(f"round {number}/{recipe.rounds}", flush=True)
        weights.update(as_weights(parameters, weights))

    def after_validation(replies: list[tuple[int, Metrics]]) -> Metrics:
        for _, metrics in replies:
            rows = json.loads(str(metrics["validation"]))
            validation.extend(ValidationScore(*row) for row in rows)
        return {}

    strategy = flwr.server.strategy.FedAvg(
        min_fit_clients=recipe.clients,
        min_evaluate_clients=recipe.clients,
        min_available_clients=recipe.clients,
        evaluate_fn=after_round,
        evaluate_metrics_aggregation_fn=after_validation,
        on_fit_config_fn=lambda number: {"round": number - 1},  # Flower counts from 1.
        on_evaluate_config_fn=lambda number: {"is_last": number == recipe.rounds},
        initial_parameters=flwr.common.ndarrays_to_parameters(as_parameters(weights)),
    )
    config = flwr.server.ServerConfig(recipe.rounds)
    flwr.server.start_server(
        server_address=f"127.0.0.1:{args.port}", config=config, strategy=strategy
    )
    finished = Checkpoint(weights, recipe, configure(args.preset).policy, validation=validation)
    storage.write(args.out, finished.finished_model().pack())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("role", choices=["server", "site"])
    parser.add_argument("port", type=int)
    parser.add_argument("--preset", choices=PRESETS, default="paper")
    parser.add_argument("--rounds", type=int)
    parser.add_argument("--out", type=Path, default=Path("flower.safetensors"))
    parser.add_argument("--number", type=int, default=0)
    parser.add_argument("--data", type=Path, default=Path("data"))
    parser.add_argument("--videos", type=Path, default=Path("site-0.txt"))
    parser.add_argument("--counts", type=int, nargs=2, default=[1, 1])
    args = parser.parse_args()
    given = {"rounds": args.rounds} if args.rounds else {}
    recipe = configure(args.preset, **given).recipe
    if args.role == "server":
        serve(args, recipe)
    else:
        client = Client(args, recipe).to_client()
        flwr.client.start_client(
            server_address=f"127.0.0.1:{args.port}", client=client, insecure=True
        )


if __name__ == "__main__":
    main()
