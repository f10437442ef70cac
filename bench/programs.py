"""Cases that run Debian's own programs, unmodified, with librdmarpc preloaded or without."""

import random
import subprocess
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from cases import Case, Failure, Metrics, Site, run

HOST = "127.0.0.1"
TILE = 128
"""The side of a tile of an ADRG image, in pixels."""
RUN = 16


def await_service(program: int, version: int) -> None:
    ping = ["rpcinfo", "-T", "tcp", HOST, str(program), str(version)]
    for _ in range(200):
        with suppress(Failure):
            run(ping)
            return
        time.sleep(0.05)
    run(ping)


def loopback_bytes() -> int:
    lines = (line.partition(":") for line in Path("/proc/net/dev").read_text().splitlines())
    return next(int(counts.split()[0]) for name, _, counts in lines if name.strip() == "lo")


@contextmanager
def carrying(transport: str, payload: int) -> Iterator[None]:
    """Fails unless the payload avoids the sandbox's network on shared memory, and else crosses it.

    Look-ups and a connection's first calls cross it on either.
    """
    before = loopback_bytes()
    yield
    share = (loopback_bytes() - before) / payload
    if share > 0.25 if transport == "shm" else share < 1:
        raise Failure(f"TCP carried {share:.0%} of the payload's length on {transport}")


def write_chart(directory: Path, across: int, down: int) -> None:
    """Writes a grey ADRG image of so many tiles, CHART001.IMG, in runs of one shade.

    It has only the fields that OGDI reads, at their offsets. A degree is 8 tiles.
    """
    west, east, south, north = (
        f"+{degrees:0{digits}}0000.00"
        for degrees, digits in ((0, 3), (across // 8, 3), (0, 2), (down // 8, 2))
    )
    corners = west + south + west + north + east + north + east + south
    grid = f"{360 * 8 * TILE:08}" * 2 + west + north
    image = f"{down:03}{across:03}{'':17}CHART001.IMGN"
    overview = f"\x1eOVV{'':17}{grid}{'':25}{image}"
    general = f"\x1eGIN{'':32}{corners}{'':9}01{'':6}{grid}{'':89}{image}"
    (directory / "CHART001.GEN").write_text(overview + general)

    shades = random.Random(0).randbytes(across * down * TILE * TILE // RUN)
    pixels = b"".join(bytes([shade]) * RUN for shade in shades)
    tiles = (pixels[at : at + TILE * TILE] for at in range(0, len(pixels), TILE * TILE))
    colours = b"".join(tile * 3 for tile in tiles)
    (directory / "CHART001.IMG").write_bytes(b"\x1eIMG---\x1e" + colours)


@dataclass(frozen=True)
class Ogdi(Case):
    """ogdi_import fetches a chart from gltpd, a few rows to a call. The server compresses them."""

    transport: str

    def rounds(self, wanted: int) -> int:
        """The two sleep for four seconds while they connect."""
        return min(wanted, 3)

    def measure(self, site: Site) -> Metrics:
        start, across, down = site.library(self.transport), 8, 32
        with TemporaryDirectory() as name, site.serving([*start, "gltpd"]):

            def fetch(server: str, into: str) -> list[str]:
                source = ["-u", f"gltp:{server}/adrg{name}", "-f", "Matrix"]
                return ["ogdi_import", *source, "-o", f"{name}/{into}", "-l", "CHART001.IMG"]

            write_chart(Path(name), across, down)
            # With no server it reads the files itself.
            run(fetch("", "local"))
            pixels = Path(name, "local.raw").read_bytes()
            if len(pixels) != across * down * TILE * TILE or len(set(pixels)) < 2:
                raise Failure("ogdi_import cannot read the chart")
            await_service(0x20000001, 1)
            with carrying(self.transport, len(zlib.compress(pixels))):
                said = run(start + fetch(f"//{HOST}", "copy"))
            header, copy = Path(name, "copy.aux"), Path(name, "copy.raw")
            if not copy.exists() or copy.read_bytes() != pixels:
                raise Failure(f"ogdi_import left a wrong chart, and said: {said[-200:]!r}")
            # It finishes the header just before it asks for the first row.
            return {"rate": 1 / (copy.stat().st_mtime - header.stat().st_mtime)}


@dataclass(frozen=True)
class Nis(Case):
    """ypxfr copies a map of 100,000 users from rpc.ypxfrd, in one call."""

    transport: str

    def measure(self, site: Site) -> Metrics:
        start = site.library(self.transport)
        users = "".join(
            f"user{n}\tuser{n}:x:{n}:100:User {n}:/home/user{n}:/bin/bash\n" for n in range(100_000)
        )
        with TemporaryDirectory() as name:
            master, slave = Path(name, "master"), Path(name, "slave")
            original, copy = (side / "example/passwd.byname" for side in (master, slave))
            for path in (original, copy):
                path.parent.mkdir(parents=True)
            (master / "securenets").write_text(f"host {HOST}\n")
            makedbm = ["/usr/lib/yp/makedbm", "-m", HOST, "-", str(original)]
            subprocess.run(makedbm, input=users, text=True, check=True)
            mount = 'mount --bind "$0" /var/yp && exec "$@" --foreground'
            daemon = ["unshare", "--mount", "sh", "-c", mount, str(master), *start]
            with site.serving([*daemon, "ypserv"]), site.serving([*daemon, "rpc.ypxfrd"]):
                await_service(100004, 2)
                await_service(600100069, 1)
                client = ["/usr/lib/yp/ypxfr", "-f", "-c", "-h", HOST, "-d", "example"]
                with carrying(self.transport, original.stat().st_size):
                    began = time.monotonic()
                    run([*start, *client, "-p", str(slave), original.name])
                    seconds = time.monotonic() - began
            if not copy.exists() or copy.read_bytes() != original.read_bytes():
                raise Failure("ypxfr left a wrong map")
        return {"rate": 1 / seconds}
