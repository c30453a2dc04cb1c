"""FedAvg (McMahan et al., 2017): a site's half, the server's half, and the loop over rounds."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from .model import Weights, weights_of
from .train import Trainer, new_optimizer


@dataclass(frozen=True)
class Update:
    """What a site returns after its local epochs."""

    site: int
    weights: Weights
    examples: int  # its training videos
    loss: float


@dataclass(frozen=True)
class Round:
    """The global model after a round."""

    weights: Weights
    sites: list[int]  # that took part
    loss: float
    state: Weights = field(default_factory=dict)  # what else the next round needs


def local_update(trainer: Trainer, round_: int, weights: Weights, all_counts: list[int]) -> Update:
    """A site's half: start from the global weights, with a fresh optimizer, and train."""
    trainer.model.load_state_dict(weights)
    loss = trainer.local_epochs(round_, new_optimizer(trainer.model), all_counts)
    return Update(trainer.site, weights_of(trainer.model), len(trainer.videos), loss)


def average(updates: list[Update]) -> Round:
    """The mean of the sites' weights, by their numbers of training videos."""
    updates = sorted(updates, key=lambda update: update.site)  # rounding depends on the order
    examples = sum(update.examples for update in updates)
    first, *others = updates
    weights = {}
    for name, tensor in first.weights.items():
        mean = tensor * (first.examples / examples)
        for update in others:
            mean.add_(update.weights[name], alpha=update.examples / examples)
        if not tensor.is_floating_point():  # BatchNorm's count of batches stays an integer
            mean = mean.round().to(tensor.dtype)
        weights[name] = mean
    loss = sum(update.examples * update.loss for update in updates) / examples
    return Round(weights, [update.site for update in updates], loss)


def server_update(weights: Weights, mean: Weights, state: Weights) -> tuple[Weights, Weights]:
    """The server's half: from the round's first weights and the sites' mean to the next weights.

    `state` goes from round to round, and into the checkpoint. It begins empty, and FedAvg needs none.
    """
    return mean, state


def federate(
    weights: Weights, state: Weights, rounds: range, ask: Callable[[int, Weights], list[Update]]
) -> Iterator[Round]:
    """Synchronous rounds. `ask` gets each site's `local_update`, in this process or over gRPC."""
    for round_ in rounds:
        mean = average(ask(round_, weights))
        weights, state = server_update(weights, mean.weights, state)
        yield Round(weights, mean.sites, mean.loss, state)
