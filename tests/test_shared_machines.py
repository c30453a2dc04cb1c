"""Clusters and notebooks: a job uses what it was given, and loses no work to a small thing."""

import os
import shutil
import stat
import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from helpers import ROOT, TINY, copy_of_the_code, tiny, write_file, write_frames

from fedgate import gate
from fedgate.beyond.precision import CPU
from fedgate.beyond.speed import scoring_batch
from fedgate.config import Refusal
from fedgate.experiment import launch, plots, run
from fedgate.footage import cache
from fedgate.footage.dataset import find_videos
from fedgate.model import new_model
from fedgate.runtime import machine, processes, provenance
from fedgate.runtime.settings import Options

FOLDERS = tiny().recipe.folders


@pytest.fixture
def one_round(scenes, tmp_path):
    own = {"data": scenes.data, "cache": scenes.cache, "out": tmp_path / "out"}
    return TINY | own | {"rounds": 1, "clients": 1, "systems": "f-binary"}


def test_a_notebooks_plots_a_long_tmpdir_and_a_umask_are_all_served(start, one_round, tmp_path):
    (scratch := tmp_path / ("scratch" * 12)).mkdir()
    env = os.environ | {"MPLBACKEND": "module://not_installed", "TMPDIR": str(scratch)}
    umask = os.umask(0o027)
    try:
        node = start("all", env=env, **one_round)
    finally:
        os.umask(umask)
    node.ends(0)
    files = [file for file in (tmp_path / "out").rglob("*.*") if file.is_file()]
    modes = {(file.suffix, stat.S_IMODE(file.stat().st_mode)) for file in files if file.suffix}
    shared = {".md", ".json", ".csv", ".png", ".txt", ".safetensors"}
    assert modes == {(".pem", 0o600), *((suffix, 0o640) for suffix in shared)}


def test_cached_frames_are_private(scenes):
    assert {stat.S_IMODE(file.stat().st_mode) for file in scenes.cache.iterdir()} == {0o600}


def test_a_plot_that_fails_does_not_cost_the_report(one_round, tmp_path, monkeypatch):
    monkeypatch.setattr(plots, "save_all", Mock(side_effect=RuntimeError("no fonts")))
    run.run(one_round.pop("preset"), one_round | {"in_process": True})
    assert "no fonts" in (tmp_path / "out/report.md").read_text()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells a job its cores")
@pytest.mark.parametrize(
    "affinity, slurm, threads, expected", [(3, "", None, 3), (64, "2", None, 2), (64, "", 1, 1)]
)
def test_decoding_uses_the_jobs_cores(tmp_path, monkeypatch, affinity, slurm, threads, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(affinity))
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", slurm)
    monkeypatch.setattr(processes, "pool", pool := Mock(wraps=processes.pool))
    cache.build([], 3, tmp_path, threads=threads)
    pool.assert_called_once_with(expected)


def test_the_limits_of_cgroups_above_ours_count(tmp_path, monkeypatch):
    for file, text in [
        ("own", "0::/slurm/job/step"),
        ("slurm/job/memory.max", "4096"),
        ("slurm/job/step/memory.max", "max"),
        ("slurm/cpu.max", "50000 100000"),
        ("slurm/job/cpu.max", "max 100000"),
    ]:
        write_file(tmp_path / file, text)
    monkeypatch.setattr(processes, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(processes, "CGROUP_ROOT", tmp_path)
    assert (machine.memory(CPU.device), processes.cores()) == (4096, 1)


def test_a_job_leaves_the_entries_of_one_whose_footage_it_cannot_see(tmp_path):
    for job in "ab":
        write_frames(tmp_path / job / "Arson/a_{}.png")
    cache.build(find_videos(tmp_path / "a", FOLDERS), 3, tmp_path / "cache")
    (entry,) = (tmp_path / "cache").iterdir()
    os.utime(entry, (0, 0))
    cache.build(find_videos(tmp_path / "a", FOLDERS), 3, tmp_path / "cache")  # uses it again
    shutil.rmtree(tmp_path / "a")
    cache.build(find_videos(tmp_path / "b", FOLDERS), 3, tmp_path / "cache")
    assert entry.exists()


def test_a_cache_that_is_deleted_in_mid_run_is_filled_again(tmp_path):
    write_frames(tmp_path / "Arson/a_{}.png")
    (video,) = cache.build(find_videos(tmp_path, FOLDERS), 3, tmp_path / ".cache")
    before = video.frames().copy()
    shutil.rmtree(tmp_path / ".cache")
    assert np.array_equal(video.frames(), before)


def test_two_runs_at_once_with_one_cache_and_different_data_both_finish(start, one_round, tmp_path):
    shared = one_round | {"cache": tmp_path / "cache", "systems": "c-binary"}
    jobs = []
    for name in "ab":
        data = shutil.copytree(one_round["data"], tmp_path / f"data-{name}")
        write_frames(data / f"Train/Violence/{name}_{{}}.png")
        jobs.append(start("all", **shared | {"data": data, "out": name}))
    for job in jobs:
        job.ends(0)


@pytest.mark.parametrize(
    "file, changes",
    [
        ("runtime/site_records.py", True),
        ("my_loss.py", True),  # train.py imports it
        ("../my_network.py", True),  # the user's script imports it
        ("../script.py", True),
        ("screening/judge.py", False),
        ("my_plots.py", False),
        ("crime_detection/main.py", False),
    ],
)
def test_an_edit_is_noticed_if_it_can_change_the_weights(tmp_path, monkeypatch, file, changes):
    def append(name, text):
        (root / name).parent.mkdir(exist_ok=True)
        with open(root / name, "a") as opened:
            opened.write(text)

    root = copy_of_the_code(tmp_path / "clone")
    append("train.py", "from .my_loss import MU\n")
    append("my_loss.py", "MU = 1\n")
    append("../script.py", "import my_network\n")
    append("../my_network.py", "WIDTH = 1\n")
    monkeypatch.setattr(provenance, "ROOT", root)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "script", Mock(__file__=str(tmp_path / "script.py")))
    before = provenance.training_hash("script")
    append(file, "# a comment\n")
    assert provenance.training_hash("script") == before
    append(file, "EDITED = True\n")
    assert (provenance.training_hash("script") != before) == changes


def test_the_hash_of_a_training_misses_no_source_file(monkeypatch):
    hashed, imported_by = set(), provenance.imported_by
    monkeypatch.setattr(
        provenance, "imported_by", lambda file, tree: hashed.add(file) or imported_by(file, tree)
    )
    provenance.training_hash()
    packages = [file.parent for file in provenance.ROOT.glob("*/__init__.py")]
    source = {file for folder in (provenance.ROOT, *packages) for file in folder.glob("*.py")}
    missed = {file for file in source - hashed if file.name != "__init__.py"}
    assert {file for file in missed if provenance.may_change_weights(file)} == set()
    assert len(missed) < len(source) / 3


@pytest.mark.parametrize(
    "cause, remedy",
    [("CUDA error: out of memory", "free it"), ("The driver is too old", "install a torch")],
)
def test_a_gpu_that_cannot_be_used_is_refused_with_the_cause(monkeypatch, cause, remedy):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", Mock(side_effect=RuntimeError(f"{cause}\nand more")))
    with pytest.raises(Refusal, match=rf"\({cause}\): {remedy}.*--device cpu"):
        machine.hardware(Options())


def test_running_out_of_gpu_memory_in_training_gets_one_line():
    program = """
import torch, fedgate
from fedgate.runtime import command
with command.one_line_errors():
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB")
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr.count("\n") == 1 and "out of memory" in done.stderr


def test_the_gpus_memory_is_released_before_the_sites_start(one_round, monkeypatch):
    steps = Mock(**{"federate.side_effect": KeyboardInterrupt})
    monkeypatch.setattr(torch.cuda, "empty_cache", steps.empty_cache)
    monkeypatch.setattr(launch, "federate", steps.federate)
    with pytest.raises(KeyboardInterrupt):
        run.run(one_round.pop("preset"), one_round)
    assert [name for name, *_ in steps.mock_calls] == ["empty_cache", "federate"]


def test_cudnn_is_asked_for_deterministic_kernels(monkeypatch):
    monkeypatch.setattr(machine, "choose_device", lambda _: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    with torch.backends.cudnn.flags(benchmark=True, deterministic=False):
        machine.hardware(Options())
        assert torch.backends.cudnn.deterministic and not torch.backends.cudnn.benchmark


def test_a_gpus_larger_batches_give_the_same_scores(monkeypatch):
    recipe = tiny(batch=4).recipe
    assert [scoring_batch(recipe, torch.device(name)) for name in ("cpu", "cuda")] == [4, 32]
    model = new_model(recipe, CPU).eval()
    frames = np.random.default_rng(0).integers(0, 256, (300, 64, 64, 3), np.uint8)
    in_fours = gate.score_video(model, frames, recipe, CPU)
    monkeypatch.setattr(gate, "scoring_batch", lambda *_: 32)
    assert gate.score_video(model, frames, recipe, CPU) == pytest.approx(in_fours, abs=1e-6)


def test_a_clone_made_by_git_for_windows_has_unix_line_ends(tmp_path):
    for name in (".gitattributes", "run_all.sh"):
        shutil.copy(ROOT / name, tmp_path)
    steps = (
        "git init -q && git add . && git -c core.autocrlf=true checkout-index -a --prefix=clone/"
    )
    subprocess.run(steps, shell=True, cwd=tmp_path, check=True)
    assert b"\r" not in (tmp_path / "clone/run_all.sh").read_bytes()


def test_set_up_works_with_a_python_that_has_no_ensurepip(tmp_path):
    (python := tmp_path / "python").write_text(f"""#!/bin/sh
case "$*" in "-m venv --without-pip"*) ;; "-m venv"*) exit 1;; esac
exec {sys.executable} "$@"
""")
    python.chmod(0o755)
    project = "[project]\ndependencies = ['tqdm']\noptional-dependencies.video = []\n[dependency-groups]\n"
    (tmp_path / "pyproject.toml").write_text(project)
    shutil.copy(ROOT / "requirements.lock", tmp_path)
    steps = '. "$0" && set_up video && "$python" -c "import tqdm"'
    env = os.environ | {"root": str(tmp_path), "PYTHON": str(python)}
    subprocess.run(["bash", "-euc", steps, ROOT / "env.sh"], env=env, check=True)
