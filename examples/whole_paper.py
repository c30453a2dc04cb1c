"""The paper's seven systems, in one process. It takes the flags of `fedgate.py --role all`."""

import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from torch import nn

from fedgate import fedavg, gate, metrics, partition, routing, systems, train
from fedgate.config import ANOMALY, Recipe, Refusal
from fedgate.experiment import answers, inputs
from fedgate.model import Weights, new_model, weights_of
from fedgate.runtime import command, machine, processes
from fedgate.runtime.settings import Settings

Sites = list[list[partition.Video]]  # each site's training videos


def centralized(sites: Sites, recipe: Recipe, hardware: machine.Hardware) -> nn.Module:
    """Train one LiteCNN3D on the pooled videos, for as many epochs as the sites get."""
    model = new_model(recipe, hardware)
    pooled = train.Trainer(model, sum(sites, []), recipe, hardware)
    for loss in train.centralized(pooled, train.new_optimizer(model), range(recipe.rounds)):
        print(f"centralized {recipe.task}: loss {loss:.3f}", file=sys.stderr)
    return model


def federated(sites: Sites, recipe: Recipe, hardware: machine.Hardware) -> nn.Module:
    """FedAvg: in each round, the sites train on their own videos, and their weights are averaged."""
    counts = train.count_targets(sum(sites, []), recipe)  # over all sites, to weight the loss
    trainers = [
        train.Trainer(new_model(recipe, hardware), videos, recipe, hardware, site)
        for site, videos in enumerate(sites)
    ]

    def ask_sites(round_: int, weights: Weights) -> list[fedavg.Update]:
        return [fedavg.local_update(trainer, round_, weights, counts) for trainer in trainers]

    model = new_model(recipe, hardware)
    rounds = range(recipe.rounds)
    for result in fedavg.federate(weights_of(model), state={}, rounds=rounds, ask=ask_sites):
        model.load_state_dict(result.weights)  # the mean of the sites' weights
        print(f"federated {recipe.task}: loss {result.loss:.3f}", file=sys.stderr)
    return model


def run(settings: Settings) -> Iterator[tuple[str, systems.Predictions]]:
    recipe, policy, options = settings  # config.py has the paper's values, such as 20 rounds
    hardware = machine.hardware(options)
    train_files, test_files = inputs.train_and_test(settings)  # UCF-Crime, in five metaclasses
    # Qwen3-VL-8B, unless --vlm names another. Its answers are saved, so it is asked only once.
    vlm = None if options.vlm == "none" else answers.CachedVLM(test_files, settings)

    # Non-IID partition: each class is dealt to 3 sites, in shares drawn from Dir(alpha = 0.3).
    site_files = partition.dirichlet(train_files, recipe.clients, options.alpha, recipe.seed)
    *site_videos, test_videos = inputs.decode([*site_files, test_files], settings)
    # Validation videos come from the training split. The test split only gives the results.
    sites, set_aside = [], []
    for videos in site_videos:
        training, held_out = partition.set_aside(videos, recipe.validation, recipe.seed)
        sites.append(training)
        set_aside += held_out
    validation = list({video.digest: video for video in set_aside}.values())  # without duplicates
    binary = replace(recipe, task="binary")  # the gate's recipe: anomaly or normal
    multiclass = replace(recipe, task="multiclass")

    def calibrate_and_score(model: nn.Module, its_recipe: Recipe) -> systems.Tested:
        """Give a model its routing rules, and the logits of each test video's 20-frame clips."""
        rules = routing.Rules(policy.threshold)  # the fixed rule: send a video if p >= 0.5
        if its_recipe is binary and validation:  # add the sensitive rule: T, p_low and h_low
            logits = gate.mean_logits(gate.score_videos(model, validation, binary, hardware))
            is_anomaly = train.targets(validation, binary) == ANOMALY
            rules = routing.calibrate(gate.log_odds(logits), is_anomaly, policy)
        return systems.Tested(gate.score_videos(model, test_videos, its_recipe, hardware), rules)

    # The four trainings.
    c_gate = calibrate_and_score(centralized(sites, binary, hardware), binary)
    f_gate = calibrate_and_score(federated(sites, binary, hardware), binary)
    c_multi = calibrate_and_score(centralized(sites, multiclass, hardware), multiclass)
    f_multi = calibrate_and_score(federated(sites, multiclass, hardware), multiclass)

    test = systems.TestSet(test_videos, recipe, policy)
    # Systems 1 and 2, the gate alone: p = sigmoid(mean anomaly logit - mean normal logit).
    yield "c-binary", systems.binary_cnn(test, c_gate)
    yield "f-binary", systems.binary_cnn(test, f_gate)
    # Systems 3 and 4, the CNN names the class: the softmax of a video's mean logits.
    yield "c-multi", systems.multiclass_cnn(test, c_multi)
    yield "f-multi", systems.multiclass_cnn(test, f_multi)
    if vlm:
        # System 5, the zero-shot VLM alone: it sees every video, and chooses among all classes.
        yield "vlm", systems.standalone_vlm(test, vlm)
        # Systems 6 and 7: a kept video is normal. For a sent one, the VLM names one of 4 anomalies.
        yield "c-hybrid", systems.hybrid(test, c_gate, "fixed", vlm)
        yield "f-hybrid", systems.hybrid(test, f_gate, "fixed", vlm)  # the proposed method
        # Table V: system 7, with its logits divided by T. Keep only if p < p_low and entropy < h_low.
        yield "f-hybrid-sensitive", systems.hybrid(test, f_gate, "sensitive", vlm)


def main() -> None:
    _, preset, _, given = command.parse(__doc__, ["--role", "all", *sys.argv[1:]])
    for name in given.keys() & {"systems", "draws", "sites", "model", "trained", "refit"}:
        raise Refusal(f"this example cannot honour --{name}: use fedgate.py --role all")
    # Tables II and III: a gate has F1-binary, and the other systems have F1-macro and macro AUC.
    # The VLM's AUC is from one-hot labels. A hybrid's is from 1 - p for normal and p for its label.
    for name, system in run(inputs.choose_settings(preset, given)):
        columns = system.label, system.predicted, system.sent, system.scores
        values = metrics.summary(*columns, system.is_gate)
        print(f"{name:20}", "F1 {f1:.3f}  AUC {auc:.3f}  sent {sent:.0%}".format(**values))


if __name__ == "__main__":
    processes.tune()
    with command.one_line_errors():
        main()
