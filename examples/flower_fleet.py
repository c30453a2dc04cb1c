"""FedGate's local training under Flower, as in the paper. It needs `pip install flwr`.

    python examples/flower_fleet.py server 8080 --out flower.safetensors
    python examples/flower_fleet.py site 8080 --number 0 --data DIR --videos site-0.txt --counts 81 82

--counts is the anomalous and normal training videos of all sites, which Flower does not gather.
Flower's gRPC mode has no site identity, so this stays on loopback.
The server writes a finished gate, which `fedgate.load` and `--model` take.
"""

import argparse
import json
import os
import sys
from pathlib import Path
from typing import Any

os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
sys.path.insert(0, str(Path(__file__).parent.parent))

import flwr
import torch

from fedgate import fedavg
from fedgate.beyond.precision import CPU
from fedgate.config import PRESETS, Recipe
from fedgate.footage import cache, dataset, names
from fedgate.model import Weights, new_model
from fedgate.nodes.site import Site
from fedgate.runtime import storage
from fedgate.runtime.models import Checkpoint, Validated
from fedgate.runtime.settings import configure


def as_weights(parameters: list, like: Weights) -> Weights:
    """Flower passes arrays without their names, and turns BatchNorm's counter into a float."""
    pairs = zip(like, parameters, strict=True)
    return {name: torch.as_tensor(array).to(like[name].dtype) for name, array in pairs}


def as_parameters(weights: Weights) -> list:
    return [tensor.contiguous().numpy() for tensor in weights.values()]


class Client(flwr.client.NumPyClient):
    def __init__(self, args: argparse.Namespace, recipe: Recipe) -> None:
        listed = names.named_in(args.videos, dataset.find_videos(args.data, recipe.folders))
        videos = cache.build(listed, recipe.fps, Path("fedgate-cache"))
        self.site = Site(args.number, videos, recipe, CPU)
        self.counts = args.counts

    def fit(self, parameters: list, config: dict) -> tuple[list, int, dict]:
        weights = as_weights(parameters, self.site.model.state_dict())
        update = fedavg.local_update(self.site.trainer, config["round"], weights, self.counts)
        return as_parameters(update.weights), update.examples, {}

    def evaluate(self, parameters: list, config: dict) -> tuple[float, int, dict]:
        """After the last round, the validation videos' scores give the gate its thresholds."""
        self.site.model.load_state_dict(as_weights(parameters, self.site.model.state_dict()))
        videos = self.site.validate() if config["is_last"] else []
        rows = [(video.anomalous, video.mean, video.highest) for video in videos]
        return 0.0, 1, {"validation": json.dumps(rows)}


def serve(args: argparse.Namespace, recipe: Recipe) -> None:
    weights = new_model(recipe, CPU).state_dict()
    validation = []

    def after_round(number: int, parameters: list, config: Any) -> None:
        print(f"round {number}/{recipe.rounds}", flush=True)
        weights.update(as_weights(parameters, weights))

    def after_validation(results: list) -> dict:
        for _, metrics in results:
            validation.extend(Validated(*row) for row in json.loads(metrics["validation"]))
        return {}

    strategy = flwr.server.strategy.FedAvg(
        min_fit_clients=recipe.clients,
        min_evaluate_clients=recipe.clients,
        min_available_clients=recipe.clients,
        evaluate_fn=after_round,
        evaluate_metrics_aggregation_fn=after_validation,
        on_fit_config_fn=lambda number: {"round": number - 1},
        on_evaluate_config_fn=lambda number: {"is_last": number == recipe.rounds},
        initial_parameters=flwr.common.ndarrays_to_parameters(as_parameters(weights)),
    )
    config = flwr.server.ServerConfig(recipe.rounds)
    flwr.server.start_server(
        server_address=f"127.0.0.1:{args.port}", config=config, strategy=strategy
    )
    finished = Checkpoint(weights, recipe, configure(args.preset).policy, validation=validation)
    storage.write(args.out, finished.model().pack())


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
    recipe, _, _ = configure(args.preset, **({"rounds": args.rounds} if args.rounds else {}))
    if args.role == "server":
        serve(args, recipe)
    else:
        client = Client(args, recipe).to_client()
        flwr.client.start_client(
            server_address=f"127.0.0.1:{args.port}", client=client, insecure=True
        )


if __name__ == "__main__":
    main()
