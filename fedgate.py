"""FedGate: federated binary gating with server-side vision-language inference (arXiv:2609.07403).

--role all      the paper's experiment on this machine; with no --data, a synthetic demo
--role server   FedAvg rounds, then the VLM service
--role client   a site that trains on its own footage
--role screen   gate new footage in PATH..., and send frames of what is flagged
--role report   report on the predictions of a run, or on the events of a screener
"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

__path__ = [str(Path(__file__).parent)]  # makes this file a package, and its neighbours the modules

from fedgate.runtime import command, processes
from fedgate.runtime.settings import configure

if TYPE_CHECKING:
    from fedgate.screening.judge import Gate


def load(
    model: str | Path, rule: str = "conformal", device: str = "auto", precision: str = "auto"
) -> "Gate":
    """A saved gate, for use from Python: `load("model.safetensors").judge("clip.mp4")`."""
    from fedgate.screening.judge import Gate

    settings = configure("paper", rule=rule, device=device, precision=precision)
    return Gate(Path(model), settings.options)


def is_screeners_folder(out: Path) -> bool:
    return (out / "decisions.jsonl").exists() and not (out / "predictions").exists()


def run(role: str, preset: str, paths: list[str], given: dict[str, Any]) -> None:
    # Each role imports only what it needs, so --help is quick and a site never loads transformers.
    if role == "all":
        from fedgate.experiment import run as experiment

        experiment.run(preset, given)
    elif role == "server":
        from fedgate.nodes import server

        server.run(preset, given)
    elif role == "client":
        from fedgate.nodes import client

        client.run(configure(preset, **given).options)
    elif role == "screen":
        from fedgate.screening import run as screening

        screening.run(paths, configure(preset, **given).options, given.get("fps"))
    elif is_screeners_folder(given["out"]):
        from fedgate.screening import report as events

        events.build(given["out"])
    else:
        from fedgate.experiment import report

        report.build(given["out"])


def main() -> None:
    processes.tune()
    with command.one_line_errors():
        run(*command.parse(__doc__))


if __name__ == "__main__":
    main()
