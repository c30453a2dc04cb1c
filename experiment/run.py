"""--role all: the paper's experiment, from a folder of footage to a report."""

from dataclasses import replace
from itertools import chain
from typing import Any

from ..config import Refusal
from ..footage import dataset
from ..runtime import machine, storage
from ..runtime.settings import Settings
from ..runtime.terminal import say
from . import assign_videos, compare, inputs
from .answers import CachedVLM


def run(preset: str, given: dict[str, Any]) -> None:
    settings = inputs.choose_settings(preset, given)
    print(f"running on {machine.hardware(settings.options)}")
    with storage.exclusive(settings.options.out):
        run_on_footage(settings)


def run_on_footage(settings: Settings) -> None:
    """Find and decode the videos, and run the systems. The data and VLM are checked before training."""
    recipe, policy, options = settings
    if recipe.classes != policy.classes:
        raise Refusal(
            "this gate was served with other classes than it was trained on: give --classes"
        )
    notes = []

    def note(line: str) -> None:
        notes.append(line)  # for the report
        say(line)

    data = inputs.data_folder(settings)
    on_disk = inputs.find_videos(data, settings, note)
    drawn, test_files = assign_videos.partitions_and_test(on_disk, settings)
    inputs.require_enough([*chain(*drawn[0])], test_files, settings)
    needs_vlm = any(system.uses_vlm for system in compare.choose_systems(options).values())
    vlm = CachedVLM(test_files, settings) if needs_vlm else None

    *sites, test = inputs.decode([*chain(*drawn), test_files], settings, note)
    clients = len(drawn[0])  # --sites may differ from --clients
    partitions = [sites[n * clients : (n + 1) * clients] for n in range(len(drawn))]
    train = [*chain(*partitions[0])]
    dataset.print_counts({"train": train, "test": test}, recipe.classes)
    inputs.require_enough(train, test, settings)
    data_name = str(data) if options.data else None
    recipe = replace(recipe, clients=clients or recipe.clients)
    settings = Settings(recipe, policy, replace(options, data=data))
    compare.run_systems(partitions, test, settings, data_name, vlm=vlm, notes=notes)
