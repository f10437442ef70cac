"""The things that can be measured, and how to run each once."""

import json
import os
import shlex
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import IO

Metrics = dict[str, float]
STOCK = "libtirpc"
KIB, MIB = 1 << 10, 1 << 20
PATIENCE = 300
OWN_ADDRESS = "192.0.2.1"
"""The sandbox is given this, since a connection over loopback gets no RDMA."""
FAR_NS = 300
"""Two processors are far apart if a polled cache line takes longer than this there and back."""


class Failure(Exception):
    """A measurement that could not be made, and why."""


@dataclass(frozen=True)
class Site:
    """Where and for how long measurements run."""

    build: Path
    address: str
    shell: tuple[str, ...]
    """Runs a line of shell on the server's host."""
    seconds: float
    emulated: bool

    def program(self, name: str, command: str, **settings: object) -> list[str]:
        given = [f"{key}={value}" for key, value in settings.items()]
        return [f"{self.build}/c/bench/{name}", command, f"seconds={self.seconds}", *given]

    def library(self, transport: str, last_release: bool = False) -> list[str]:
        """What goes before a command to run it on libtirpc, or on a transport of librdmarpc."""
        if transport == STOCK:
            return ["env"]
        # Shared memory is measured as an unmodified program gets it, by the upgrade.
        setting = "auto" if transport == "shm" else transport
        released = self.build.parent / "last-release/target" / self.build.name
        library = (released if last_release else self.build) / "librdmarpc.so"
        # The loader only warns of a library that is missing.
        if not library.exists():
            raise Failure(f"{library} is missing")
        return ["env", f"LD_PRELOAD={library}", f"RDMARPC_TRANSPORT={setting}"]

    @contextmanager
    def serving(self, command: list[str]) -> Iterator[IO[str]]:
        # Ending with its input, the server cannot outlive us even at the far end of ssh.
        line = f"{shlex.join(command)} & exec >&-; read -r _; kill $! 2>/dev/null; wait"
        with started([*self.shell, line]) as output:
            yield output


@contextmanager
def started(command: list[str]) -> Iterator[IO[str]]:
    """Runs a command that ends when its input does, and gives its output."""
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as process:
        assert process.stdout
        yield process.stdout


def first_line(output: IO[str]) -> str:
    if line := output.readline().strip():
        return line
    raise Failure("a program ended before it was ready")


def run(command: list[str]) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Failure(str(error)) from error
    if done.returncode:
        said = (done.stderr or done.stdout).strip() or f"exit status {done.returncode}"
        raise Failure(said.splitlines()[0])
    return done.stdout


def run_when_served(command: list[str]) -> str:
    """For the client of a tool whose server does not say when it listens."""
    for pause in (0.2, 0.5, 1, 2, 4):
        time.sleep(pause)
        with suppress(Failure):
            return run(command)
    return run(command)


def metrics(line: str) -> Metrics:
    return dict(json.loads(line))


def cache_line_ns(site: Site) -> float:
    probe = replace(site, seconds=0.003).program("rpcbench", "limit", work="roundtrip")
    return round(1e9 / metrics(run(probe))["rate"], 1)


def placement(sample: Metrics) -> str:
    """How far apart the processors were, or nothing if that is not known or changed."""
    are_far = {sample[key] > FAR_NS for key in ("line_before_ns", "line_after_ns") if key in sample}
    return "" if len(are_far) != 1 else "far" if are_far.pop() else "near"


@dataclass(frozen=True)
class Case:
    def measure(self, site: Site) -> Metrics:
        raise NotImplementedError

    def rounds(self, wanted: int) -> int:
        """A count needs one sample."""
        return wanted

    def is_placed(self) -> bool:
        """Whether its figures depend on how far apart two processors are."""
        return False

    def __str__(self) -> str:
        given = (
            f"{f.name}={getattr(self, f.name)}"
            for f in fields(self)
            if getattr(self, f.name) != f.default
        )
        return " ".join([type(self).__name__.lower(), *given])


@dataclass(frozen=True)
class Rpc(Case):
    """Calls by rpcbench, whose usage text explains the work."""

    transport: str
    work: str
    size: int = 0
    buffers: str = "plain"
    clients: int = 1
    workers: int = 0
    cores: int = 0
    """How many cores server and clients share; 0 is all."""
    idle: int = 0
    """How many other connections are open and silent."""
    window: int = 0
    """How many calls each client keeps in flight."""
    threads: int = 0
    """How many threads share each client's handle."""
    pace: int = 0
    """Evenly spaced calls a second; 0 is as many as possible."""
    busy: int = 0
    """How many other processes spin, for each core."""
    stats: bool = True
    """Whether the library counts calls by procedure."""
    last_release: bool = False
    """Whether the library is the one that scripts/last-release builds."""

    def is_placed(self) -> bool:
        return self.cores != 1

    def rounds(self, wanted: int) -> int:
        """One call of the longest takes seconds."""
        return 1 if self.size > 256 * MIB else min(wanted, 3) if self.size > 16 * MIB else wanted

    def measure(self, site: Site) -> Metrics:
        return self.measure_with(site, site.library(self.transport, self.last_release))

    def measure_with(self, site: Site, start: list[str]) -> Metrics:
        if not self.stats:
            start.append("RDMARPC_STATS=off")
        if self.cores:
            cores = sorted(os.sched_getaffinity(0))[: self.cores]
            start = ["taskset", "-c", ",".join(map(str, cores)), *start]

        def rpcbench(command: str, **more: object) -> list[str]:
            return site.program(
                "rpcbench",
                command,
                address=site.address,
                size=self.size,
                buffers=self.buffers,
                expect="" if self.transport == STOCK else self.transport,
                **more,
            )

        with_rpcbind = self.work == "create"
        workers = [f"RDMARPC_THREADS={self.workers}"] if self.workers else []
        manner = {key: n for key in ("window", "threads", "pace") if (n := getattr(self, key))}
        with ExitStack() as running:
            if self.busy:
                processes = self.busy * len(os.sched_getaffinity(0))
                first_line(running.enter_context(started(rpcbench("busy", processes=processes))))
            server = start + workers + rpcbench("server", rpcbind=int(with_rpcbind))
            port = first_line(running.enter_context(site.serving(server)))
            port = "0" if with_rpcbind else port
            client = start + rpcbench(
                "client", port=port, work=self.work, clients=self.clients, **manner
            )
            if not self.idle:
                return metrics(run(client))
            with started(start + rpcbench("idle", port=port, connections=self.idle)) as idler:
                return metrics(first_line(idler)) | metrics(run(client))


@dataclass(frozen=True)
class Alone(Case):
    """Work that needs no server: rpcbench xdr or rpcbench limit."""

    transport: str
    command: str
    work: str

    def is_placed(self) -> bool:
        return self.command == "limit"

    def measure(self, site: Site) -> Metrics:
        program = site.program("rpcbench", self.command, work=self.work)
        return metrics(run(site.library(self.transport) + program))


@dataclass(frozen=True)
class Verbs(Case):
    """Large replies by verbsbench."""

    model: str
    size: int

    def measure(self, site: Site) -> Metrics:
        def verbsbench(side: str, port: str) -> list[str]:
            return site.program("verbsbench", side, address=site.address, port=port, **vars(self))

        with site.serving(verbsbench("server", "0")) as said:
            return metrics(run(verbsbench("client", first_line(said))))


@dataclass(frozen=True)
class Ucx(Case):
    """The same calls as UCX's active messages over shared memory."""

    work: str
    size: int = 0

    def is_placed(self) -> bool:
        return True

    def measure(self, site: Site) -> Metrics:
        return metrics(run(site.program("ucxbench", self.work, size=self.size)).splitlines()[-1])


@dataclass(frozen=True)
class Perftest(Case):
    """Round trips of 64-byte Sends, or a stream of 1 MiB Writes."""

    tool: str

    def measure(self, site: Site) -> Metrics:
        latency = self.tool == "ib_send_lat"
        if latency:
            options = f"-s 64 -n {2000 if site.emulated else 100000} --output=latency"
        else:
            options = f"-s {MIB} -n {50 if site.emulated else 5000} -t 8"
            options += " --report_gbits --output=bandwidth"
        command = [self.tool, "--rdma_cm", "--CPU-freq", *options.split()]
        # In a guest, perftest now and then reports zero.
        for _ in range(3):
            with site.serving(command):
                figure = float(run_when_served([*command, site.address]).split()[-1])
            if figure > 0:
                break
        else:
            raise Failure(f"{self.tool} reported zero")
        # The latency is of one way, in microseconds; the bandwidth is in gigabits a second.
        return {"rate": 1e6 / (2 * figure)} if latency else {"mb_per_s": figure * 125}
