"""A federation over real gRPC on one machine: the server in this process, and a process for each site."""

import threading
from contextlib import ExitStack, redirect_stdout
from dataclasses import replace
from typing import Any

from tqdm import tqdm

from ..config import Refusal
from ..nodes import client
from ..nodes.server import Server
from ..runtime import command, processes
from ..runtime.settings import Options, Settings
from ..runtime.site_records import Declaration


def run_site(name: str, address: str, options: Options) -> None:
    processes.follow_parent()
    processes.tune()
    # tqdm's default lock is a semaphore, which a killed process would leak.
    tqdm.set_lock(threading.RLock())
    key, videos = options.out / f"keys/{name}.pem", options.out / f"{name}.txt"
    # The server prints the progress, so the sites print only errors.
    with command.one_line_errors(f"{name}: error"), redirect_stdout(None):
        client.run(replace(options, server=address, key=key, videos=videos))


def federate(settings: Settings, expected: list[Declaration]) -> None:
    """Train on the lists site-<n>.txt in --out. Each site's data must match its entry in `expected`."""
    server_options = Options(out=settings.options.out, listen="127.0.0.1:0", vlm="none")
    children: list[Any] = []

    def require_children_alive() -> None:
        for child in children:
            if child.exitcode:
                raise Refusal(
                    f"{child.name} ended early: fix what it reports, and run again to resume"
                )

    with Server(settings._replace(options=server_options)) as server, ExitStack() as cleanup:
        for name in (f"site-{n}" for n in range(len(expected))):
            child = processes.training_context().Process(
                target=run_site, args=(name, server.address, settings.options), name=name
            )
            child.start()
            children.append(child)
            cleanup.callback(child.kill)
        server.sites.while_waiting = require_children_alive
        server.sites.wait_until_joined()
        if server.sites.declared != dict(enumerate(expected)):
            raise Refusal("--data has changed since this run began: run it again")
        server.train()
