"""A federation over real gRPC on loopback: the server in this process, and a process for each site."""

import threading
from contextlib import ExitStack, redirect_stdout
from dataclasses import replace
from typing import Any

from tqdm import tqdm

from ..config import Refusal
from ..nodes import client
from ..nodes.server import Server
from ..runtime import command, processes
from ..runtime.models import Declaration
from ..runtime.settings import Options, Settings


def run_site(name: str, address: str, options: Options) -> None:
    processes.follow_parent()
    processes.tune()
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which a killed process leaves behind
    key, videos = options.out / f"keys/{name}.pem", options.out / f"{name}.txt"
    # The server prints the progress.
    with command.one_line_errors(f"{name}: error"), redirect_stdout(None):
        client.run(replace(options, server=address, key=key, videos=videos))


def federate(settings: Settings, plan: dict[int, Declaration]) -> None:
    """Train from the lists site-<n>.txt in --out, which becomes the server's folder."""
    own = Options(out=settings.options.out, listen="127.0.0.1:0", vlm="none")
    sites: list[Any] = []  # their processes

    def watch() -> None:
        for site in sites:
            if site.exitcode:
                raise Refusal(
                    f"{site.name} ended early: mend what it reports, and run again to resume"
                )

    with Server(settings._replace(options=own)) as server, ExitStack() as afterwards:
        for name in (f"site-{n}" for n in plan):
            arguments = name, server.address, settings.options
            sites.append(processes.with_torch().Process(target=run_site, args=arguments, name=name))
            sites[-1].start()
            afterwards.callback(sites[-1].kill)
        server.hub.watch = watch
        server.hub.gather()
        if server.hub.declared != plan:
            raise Refusal(
                "the sites found other videos than the plan has: leave --data as it is, and run again"
            )
        server.train()
