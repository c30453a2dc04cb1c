"""A federation over real gRPC on loopback: the server in this process, and a process for each site."""

import os
import sys
import threading
from contextlib import redirect_stdout
from dataclasses import replace
from multiprocessing.process import BaseProcess

from tqdm import tqdm

from ..config import Options, Refusal, Settings
from ..nodes import client
from ..nodes.server import Server
from ..runtime import machine, processes
from ..runtime.models import Declaration
from ..runtime.terminal import printable


def run_site(name: str, options: Options) -> None:
    processes.follow_parent()
    machine.tune()
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which a killed process leaves behind
    try:
        # The server tells the story.
        with (
            open(os.devnull, "w") as nowhere,
            redirect_stdout(nowhere),
        ):
            client.run(options)
    except (Refusal, OSError) as error:
        sys.exit(printable(f"{name}: error: {error}"))


def watch(site: BaseProcess, server: Server) -> None:
    site.join()
    if site.exitcode:
        server.sites.stop(
            Refusal(f"{site.name} ended early: mend what it reports, and run again to resume")
        )


def federate(settings: Settings, plan: dict[int, Declaration]) -> None:
    """Train from the lists site-<n>.txt in --out, which becomes the server's folder."""
    recipe, policy, options = settings
    folder = options.out
    hub = Options(out=folder, listen="127.0.0.1:0", vlm="none", device="cpu")
    sites = []
    with Server(Settings(recipe, policy, hub)) as server:
        try:
            for n in range(recipe.clients):
                name = f"site-{n}"
                own = replace(options, server=server.address, key=folder / "keys" / f"{name}.pem")
                own = replace(own, videos=folder / f"{name}.txt")
                site = processes.with_torch().Process(target=run_site, args=(name, own), name=name)
                site.start()
                sites.append(site)
                threading.Thread(target=watch, args=(site, server), daemon=True).start()
            server.sites.gather()
            if server.sites.declared != plan:
                raise Refusal(
                    "the sites found other videos than the plan has: leave --data as it is, and run again"
                )
            server.train()
        finally:
            server.sites.stop(Refusal("the training has ended"))
            for site in sites:
                site.kill()
