import itertools
import signal
from types import SimpleNamespace

from fedgate.runtime import processes

processes.tune()  # as fedgate.py does, before torch and gRPC are imported

import pytest
import torch
from helpers import ROOT, Node, tiny
from lamps import lamp, write_lamp_gate

from fedgate import partition
from fedgate.experiment import deal, synthetic
from fedgate.footage import cache, dataset

torch.set_num_threads(1)  # like the nodes below: sums depend on the number of threads
# In a background job, nodes would inherit "ignore".
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """A small synthetic data set, cached, and dealt to three sites."""
    folder, (recipe, _, _) = tmp_path_factory.mktemp("scenes"), tiny()
    data = synthetic.write(folder / "data", {"Train": [6, 6, 6, 6, 16], "Test": [1, 1, 1, 1, 3]})
    splits = deal.train_and_test(dataset.find_videos(data, recipe.folders), recipe.seed)
    pool, test = (cache.build(found, recipe.fps, folder / "cache") for found in splits)
    sites = partition.dirichlet(pool, 3, 0.3, recipe.seed)
    deal.write_sites(sites, recipe.classes, folder)
    return SimpleNamespace(
        folder=folder, data=data, cache=folder / "cache", sites=sites, pool=pool, test=test
    )


@pytest.fixture
def start(tmp_path):
    """Starts nodes in the test's folder, and leaves none behind."""
    nodes, numbers = [], itertools.count()

    def start_node(role, *paths, env=None, root=ROOT, **settings):
        # As the tests' own references are. The first release has no other.
        exact = {} if "b66716e" in root.name else {"precision": "float32"}
        settings |= {"role": role} | (
            {} if role == "report" else {"threads": 1, "device": "cpu"} | exact
        )
        nodes.append(Node(tmp_path / f"{role}-{next(numbers)}.log", paths, settings, env, root))
        return nodes[-1]

    yield start_node
    for node in nodes:
        node.kill()


@pytest.fixture
def hub(tmp_path):
    lamp(tmp_path / "cams/dark.mp4"), lamp(tmp_path / "cams/bright.mp4", [(0, 2)], rate=15)
    return write_lamp_gate(tmp_path / "hub")
