"""Cases that run the verbs fabric on the simulated device of ctest/simulated."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from cases import MIB, Case, Failure, Metrics, Rpc, Site, first_line, metrics, run
from encrypted import make_certificate

SIDES = ("client", "server")
ADAPTERS = ("mlx5", "bnxt_re", "hns", "mana", "irdma", "cxgb4", "qedr", "erdma")
DEFAULT_LIMITS = ["prlimit", f"--memlock={8 * MIB}", "setpriv", "--bounding-set=-ipc_lock"]


@contextmanager
def fabric(site: Site, clock: str = "", adapter: str = "") -> Iterator[tuple[list[str], Path]]:
    """Gives what goes before a command to run it on a new fabric, and a directory for files."""
    layers = [*(["c/adapters.so"] if adapter else []), "c/simulated.so", "librdmarpc.so"]
    with TemporaryDirectory() as directory:
        settings = {
            "LD_PRELOAD": " ".join(str(site.build / layer) for layer in layers),
            "TEST_FABRIC": f"{directory}/fabric",
            "TEST_CLOCK": clock,
            "TEST_ADAPTER": adapter,
            "RDMARPC_TRANSPORT": "rdma",
            "RDMARPC_POLL": "always" if clock else "adaptive",
        }
        yield ["env", *(f"{name}={value}" for name, value in settings.items())], Path(directory)


def instructions(dumps: list[Path]) -> int:
    """What callgrind counted in the library and in what it calls, but for the device."""
    total, is_counted, is_call = 0, False, False
    for line in (line for dump in dumps for line in dump.read_text().splitlines()):
        if line.startswith("ob="):
            is_counted = not line.endswith(("/rpcbench", "/simulated.so"))
        elif cost := re.fullmatch(r"[-+*\d]\w* (\d+)", line):
            total += int(cost[1]) if is_counted and not is_call else 0
        is_call = line.startswith("calls=")
    if not total:
        raise Failure("callgrind counted nothing")
    return total


@dataclass(frozen=True)
class Simulated(Case):
    """Calls by rpcbench cost. One link has the default locked memory, and many have no limit."""

    work: str
    clock: str = ""
    """As in ctest/simulated/clock.c. With "stepped", instructions are counted."""
    size: int = 0
    window: int = 1
    links: int = 1
    adapter: str = ""
    polls: bool = True
    """Whether the clients do."""
    stats: bool = True
    sealed: bool = False

    def rounds(self, wanted: int) -> int:
        return wanted if self.clock == "timed" and self.links == 1 else 1

    def measure(self, site: Site) -> Metrics:
        calls = max(400 if self.size else 20_000 if self.clock == "timed" else 4000, 2 * self.links)
        counted = SIDES[self.links > 1 :] if self.clock == "stepped" else ()
        with fabric(site, self.clock, self.adapter) as (start, directory):
            start += make_certificate(site, directory) if self.sealed else []

            def rpcbench(side: str, command: str, **more: object) -> list[str]:
                counter = "valgrind -q --tool=callgrind --instr-atstart=no --compress-strings=no"
                return [
                    *(DEFAULT_LIMITS if self.links == 1 else []),
                    "prlimit",
                    "--nofile=16384",
                    *start,
                    *(["RDMARPC_POLL=never"] if side == "client" and not self.polls else []),
                    *([] if self.stats else ["RDMARPC_STATS=off"]),
                    *(counter.split() if side in counted else []),
                    *([f"--callgrind-out-file={directory}/{side}-%p"] if side in counted else []),
                    *site.program(
                        "rpcbench", command, address=site.address, size=self.size, **more
                    ),
                ]

            with site.serving(rpcbench("server", "server")) as said:
                manner = {"work": self.work, "window": self.window, "links": self.links}
                port = first_line(said)
                client = rpcbench("client", "cost", port=port, expect="rdma", calls=calls, **manner)
                found = metrics(run(client))
            for side in counted:
                dumps = list(directory.glob(f"{side}-*.1"))
                found[f"{side}_instructions"] = instructions(dumps) / found["calls"]
        kinds = ("registrations", "binds", "invalidations")
        return found | {"exposures": sum(found[f"{s}_{kind}"] for s in SIDES for kind in kinds)}


@dataclass(frozen=True)
class EveryAdapter(Case):
    """The most registrations, binds and invalidations for a large call, on any adapter."""

    def rounds(self, wanted: int) -> int:
        return 1

    def measure(self, site: Site) -> Metrics:
        cases = (
            Simulated(work, size=MIB, adapter=adapter)
            for work in ("read", "write")
            for adapter in ADAPTERS
        )
        return {"exposures": max(case.measure(site)["exposures"] for case in cases)}


@dataclass(frozen=True)
class Copies(Case):
    """Calls of 1 MiB by rpcbench, for the bytes that they copy."""

    work: str
    buffers: str = "plain"

    def rounds(self, wanted: int) -> int:
        return 1

    def measure(self, site: Site) -> Metrics:
        with fabric(site) as (start, _):
            calls = Rpc("rdma", self.work, MIB, self.buffers)
            return calls.measure_with(site, DEFAULT_LIMITS + start)


@dataclass(frozen=True)
class BareSends(Case):
    """Round trips of a Send, by bench/sends."""

    def measure(self, site: Site) -> Metrics:
        with fabric(site, "timed") as (start, _):
            return metrics(run(start + site.program("sends", "roundtrip", calls=20_000)))


@dataclass(frozen=True)
class Links(Case):
    """How many links a server holds with the default locked memory and 1,100 descriptors."""

    adapter: str = ""
    """On the simulated device; with none, on the site's own."""

    def rounds(self, wanted: int) -> int:
        return 1

    def measure(self, site: Site) -> Metrics:
        if not self.adapter:
            return self.count(site, site.library("rdma"), site.library("rdma"))
        with fabric(site, adapter=self.adapter) as (start, _):
            return self.count(site, start, start)

    @staticmethod
    def count(site: Site, server_start: list[str], client_start: list[str]) -> Metrics:
        limits = [*DEFAULT_LIMITS, "prlimit", "--nofile=1100"]
        server = site.program("rpcbench", "server", address=site.address)
        with site.serving(limits + server_start + server) as said:
            settings = {"port": first_line(said), "expect": "rdma", "links": 1050}
            client = site.program("rpcbench", "links", address=site.address, **settings)
            return metrics(run(client_start + client))
