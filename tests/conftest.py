import signal
from types import SimpleNamespace

from fedgate.runtime import processes

processes.tune()  # as fedgate.py does, before torch and gRPC are imported

import pytest
import torch
from helpers import ROOT, model_server, node_starter, serving, tiny, write_file
from lamps import lamp, write_lamp_gate

from fedgate import partition
from fedgate.experiment import assign_videos, report, synthetic
from fedgate.footage import cache, dataset

torch.set_num_threads(1)  # like the nodes below: sums depend on the number of threads
# In a background job, nodes would inherit "ignore".
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """A small synthetic data set, cached, and dealt to three sites."""
    folder = tmp_path_factory.mktemp("scenes")
    recipe = tiny().recipe
    data = synthetic.write(folder / "data", {"Train": [6, 6, 6, 6, 16], "Test": [1, 1, 1, 1, 3]})
    splits = assign_videos.train_and_test(dataset.find_videos(data, recipe.folders), recipe.seed)
    pool, test = (cache.build(found, recipe.fps, folder / "cache") for found in splits)
    sites = partition.dirichlet(pool, 3, 0.3, recipe.seed)
    assign_videos.write_site_lists(sites, recipe.classes, folder)
    return SimpleNamespace(
        folder=folder, data=data, cache=folder / "cache", sites=sites, pool=pool, test=test
    )


@pytest.fixture
def start(tmp_path):
    """Starts nodes in the test's folder, and leaves none behind."""
    with node_starter(tmp_path) as start_node:
        yield start_node


@pytest.fixture
def hub(tmp_path):
    """A server's folder with the lamp gate. Beside it, cams/ has a calm video and an incident."""
    lamp(tmp_path / "cams/dark.mp4")
    lamp(tmp_path / "cams/bright.mp4", [(0, 2)], rate=15)
    return write_lamp_gate(tmp_path / "hub")


@pytest.fixture
def service(hub):
    """A server with the lamp gate. Its `http` is the model server behind it."""
    with model_server() as http, serving(hub, vlm=http.url) as node:
        node.http = http
        yield node


@pytest.fixture
def no_plots(monkeypatch):
    """Plots take most of a small report's time, so only the tests that look at them draw them."""
    monkeypatch.setattr(report, "plot_links", lambda *_: [])


@pytest.fixture
def eager(tmp_path):
    """A `root` for a node that asks for a new gate every second."""
    program = f"""
import sys
sys.path.insert(0, {str(ROOT)!r})
import fedgate
fedgate.processes.tune()
from fedgate.screening import run
run.GATE_CHECK_SECONDS = 1
fedgate.main()
"""
    return write_file(tmp_path / "eager/fedgate.py", program).parent
