"""FedGate's local training under Flower, for a fleet that outgrows server.py. It needs `pip install flwr`.

    python examples/flower_fleet.py server 8080 --out flower.safetensors
    python examples/flower_fleet.py site 8080 --number 0 --data DIR --videos site-0.txt --counts 81 82

--counts is the anomalous and normal training videos of all sites, which Flower does not gather.
Flower's gRPC mode has no site identity, so this stays on loopback.
"""

import argparse
import os
import sys
from pathlib import Path
from typing import Any

os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
sys.path.insert(0, str(Path(__file__).parent.parent))

import flwr
import torch

from fedgate import fedavg, partition, train
from fedgate.beyond.precision import CPU
from fedgate.config import PRESETS, Recipe
from fedgate.footage import cache, dataset, names
from fedgate.model import new_model
from fedgate.runtime.models import Checkpoint
from fedgate.runtime.settings import configure


class Site(flwr.client.NumPyClient):
    def __init__(self, args: argparse.Namespace, recipe: Recipe) -> None:
        mine = names.named_in(args.videos, dataset.find_videos(args.data, recipe.folders))
        videos = cache.build(mine, recipe.fps, Path("fedgate-cache"))
        training, _ = partition.set_aside(videos, recipe.validation, recipe.seed)
        self.trainer = train.Trainer(new_model(recipe, CPU), training, recipe, CPU, args.number)
        self.counts = args.counts

    def fit(self, parameters: list, config: dict) -> tuple[list, int, dict]:
        weights = dict(
            zip(self.trainer.model.state_dict(), map(torch.as_tensor, parameters), strict=True)
        )
        update = fedavg.local_update(self.trainer, config["round"], weights, self.counts)
        return (
            [tensor.contiguous().numpy() for tensor in update.weights.values()],
            update.examples,
            {},
        )


def serve(args: argparse.Namespace, recipe: Recipe) -> None:
    first = new_model(recipe, CPU).state_dict()

    def after_round(number: int, parameters: list, config: Any) -> None:
        print(f"round {number}/{recipe.rounds}", flush=True)
        if number == recipe.rounds:
            weights = dict(zip(first, map(torch.as_tensor, parameters), strict=True))
            Checkpoint(weights, recipe, configure(args.preset).policy).write(args.out)

    strategy = flwr.server.strategy.FedAvg(
        min_fit_clients=recipe.clients,
        min_available_clients=recipe.clients,
        fraction_evaluate=0,
        evaluate_fn=after_round,
        on_fit_config_fn=lambda number: {"round": number - 1},
        initial_parameters=flwr.common.ndarrays_to_parameters(
            [t.contiguous().numpy() for t in first.values()]
        ),
    )
    config = flwr.server.ServerConfig(recipe.rounds)
    flwr.server.start_server(
        server_address=f"127.0.0.1:{args.port}", config=config, strategy=strategy
    )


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
        client = Site(args, recipe).to_client()
        flwr.client.start_client(
            server_address=f"127.0.0.1:{args.port}", client=client, insecure=True
        )


if __name__ == "__main__":
    main()
