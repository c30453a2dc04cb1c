"""The commands, the package and the docs."""

import ast
import os
import re
import shlex
import sys
import zipfile
from dataclasses import asdict

import pytest
import safetensors.torch
import torch
from helpers import (
    ROOT,
    assert_refused_in_one_line,
    copy_of_the_code,
    run_command,
    same_weights,
    tiny,
)

from fedgate.beyond.precision import CPU
from fedgate.config import Recipe, Refusal
from fedgate.model import new_model, weights_of
from fedgate.runtime import command, weights_file
from fedgate.runtime.settings import configure


def test_help_groups_options_by_role():
    everything = run_command(sys.executable, ROOT / "fedgate.py", "--help").stdout
    assert "--role screen:" in everything
    assert "--max-miss" in everything
    client = run_command(sys.executable, ROOT / "fedgate.py", "--role", "client", "--help").stdout
    assert "--videos" in client
    assert "--rounds" not in client


def test_help_imports_nothing_heavy():
    imports = run_command(sys.executable, "-X", "importtime", ROOT / "fedgate.py", "--help").stderr
    assert "argparse" in imports
    assert not re.search("torch|numpy|grpc", imports)


def test_version():
    assert run_command(sys.executable, ROOT / "fedgate.py", "--version").stdout == "FedGate 0.5.0\n"


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("--role all --rounds 0", "--rounds is 0: give a value from 1"),
        ("--role all --alpha nan", "--alpha is nan"),
        ("--role all --rounds many", "invalid int"),
        ("--role all --systems f-binary,best", "has no 'best'"),
        ("--role all --data . --classes absent.toml", "absent.toml"),
        ("--role client --rounds 3", "--rounds is for --role all or server"),
        ("--role server --min-clients 2", "go together"),
        ("--role screen --model x --watch absent", "there is no absent to watch"),
        ("--role report", "no prediction files"),
    ],
)
def test_bad_input_gets_one_line(tmp_path, arguments, message):
    done = run_command(sys.executable, ROOT / "fedgate.py", *arguments.split(), cwd=tmp_path)
    assert_refused_in_one_line(done, message)


def test_a_url_is_refused_without_showing_its_password(tmp_path):
    arguments = ["--role", "screen", "--model", "x", "rtsp://user:sesame@127.0.0.1/"]
    done = run_command(sys.executable, ROOT / "fedgate.py", *arguments, cwd=tmp_path)
    assert_refused_in_one_line(done, "a URL cannot be screened")
    assert "sesame" not in done.stderr


def test_a_damaged_foreign_or_newer_model_is_refused(tmp_path):
    for content, message in [
        (b"half", "is damaged"),
        (safetensors.torch.save({"weight": torch.ones(1)}), "not written by FedGate"),
        (weights_file.pack({}, {"format": 99}), "has format 99"),
    ]:
        (tmp_path / "model.safetensors").write_bytes(content)
        with pytest.raises(Refusal, match=message):
            weights_file.read_model(tmp_path / "model.safetensors")


@pytest.mark.parametrize("byte", [b"\0", b"\xff"])
def test_a_lost_block_in_a_model_is_noticed(byte):
    weights = {
        name: t.contiguous() for name, t in weights_of(new_model(tiny().recipe, CPU)).items()
    }
    packed = weights_file.pack(weights, {})
    assert same_weights(weights_file.unpack(packed, "it")[0], weights)
    with pytest.raises(Refusal, match="it is damaged"):
        weights_file.unpack(packed[: 2**22] + byte * 4096 + packed[2**22 + 4096 :], "it")


def test_a_stored_model_gets_the_default_of_a_newer_setting():
    stored = asdict(tiny(augment=True).recipe)
    del stored["augment"]
    assert weights_file.from_metadata(Recipe, stored, "it") == tiny().recipe
    with pytest.raises(Refusal, match="unknown setting 'mu'"):
        weights_file.from_metadata(Recipe, stored | {"mu": 1}, "it")


def test_the_method_imports_no_plumbing():
    for file in set(ROOT.glob("*.py")) - {ROOT / "fedgate.py"}:
        imports = [
            node
            for node in ast.parse(file.read_text()).body
            if isinstance(node, ast.Import | ast.ImportFrom)
        ]
        assert not re.search(
            r"\b(backends|proto|footage|nodes|experiment|runtime|screening|grpc)\b",
            ast.unparse(imports),
        ), file


def test_additions_import_only_the_settings_and_each_other():
    for file in ROOT.glob("beyond/*.py"):
        assert set(re.findall(r"from (\.\S*) import", file.read_text())) <= {".", "..config"}


def test_only_the_front_door_imports_screening():
    for place in ("backends", "beyond", "proto", "footage", "nodes", "experiment", "runtime"):
        for file in ROOT.glob(f"{place}/*.py"):
            assert not re.search(r"(from|import) \S*screening", file.read_text())


def test_the_wheel_claims_one_name_and_runs_among_strangers(tmp_path, scenes):
    source = copy_of_the_code(tmp_path / "source")
    assert (
        run_command(
            sys.executable, "-m", "pip", "wheel", "--no-deps", source, "-w", tmp_path
        ).returncode
        == 0
    )
    (wheel,) = tmp_path.glob("*.whl")
    assert {
        name.split("/")[0] for name in zipfile.ZipFile(wheel).namelist() if "dist-info" not in name
    } == {"fedgate"}
    site = tmp_path / "site"
    assert (
        run_command(
            sys.executable, "-m", "pip", "install", "--no-deps", wheel, "--target", site
        ).returncode
        == 0
    )
    (site / "proto").mkdir()  # as proto-plus has
    for stranger in (site / "proto/__init__.py", tmp_path / "metrics.py"):
        stranger.write_text("raise SystemExit('the wrong module')")
    (tmp_path / "config.py").write_text("raise SystemExit('the wrong module')")
    (tmp_path / "model.py").write_text("MINE = True")
    arguments = (
        "--role all --preset quick --rounds 1 --clients 1 --vlm none --systems f-binary --data"
    )
    installed = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    done = run_command(site / "bin/fedgate", *arguments.split(), scenes.data, **installed)
    assert done.returncode == 0 and (tmp_path / "runs/all/report.md").exists(), done.stderr
    (gate,) = tmp_path.glob("runs/all/models/*/model.safetensors")
    program = f"import fedgate, model; fedgate.load({str(gate)!r}, 'fixed');"
    program += "from fedgate.model import LiteCNN3D; print(model.MINE)"
    for place in (site, ROOT):
        done = run_command(
            sys.executable, "-c", program, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(place)}
        )
        assert done.stdout == "True\n", done.stderr


def test_each_function_and_test_named_in_the_docs_exists():
    named = re.findall(r"`([\w/]+\.py):(\w+)`", (ROOT / "docs/paper.md").read_text())
    assert len(named) > 30
    for file in re.findall(r"`(test_\w+\.py)`", (ROOT / "docs/paper.md").read_text()):
        assert (ROOT / "tests" / file).exists()
    for file, name in named:
        tree = ast.parse((ROOT / file).read_text())
        assert name in {getattr(node, "name", None) for node in ast.walk(tree)}, f"{file}:{name}"


def test_each_fedgate_command_in_the_docs_parses():
    docs = "".join(file.read_text() for file in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")])
    commands = re.findall(
        r"^(?:python fedgate.py|fedgate|bash run_all.sh)( [^#\n]*)", docs.replace("\\\n", ""), re.M
    )
    assert len(commands) > 10
    for typed in commands:
        typed = shlex.split(typed)
        role, preset, _, given = command.parse("", ["--role", "all", *typed])
        assert role == (typed[typed.index("--role") + 1] if "--role" in typed else "all")
        # It takes each value.
        assert asdict(configure(preset, **given).options)["out"] == given["out"]
