"""Cases under TLS, and what they are compared with."""

import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from cases import MIB, STOCK, Case, Failure, Metrics, Rpc, Site, first_line, metrics, run

TUNNEL_PORTS = (7443, 7444)
"""The rows run in a network namespace of their own."""


def make_certificate(site: Site, directory: Path) -> list[str]:
    """Returns the settings with which both ends require it."""
    script = Path(__file__).resolve().parent.parent / "scripts/make-certificates"
    run([str(script), str(directory), f"bench=IP:{site.address}"])
    files = {"CERT": "bench.pem", "KEY": "bench.key", "CA": "ca.pem"}
    named = (f"RDMARPC_TLS_{setting}={directory / file}" for setting, file in files.items())
    return ["RDMARPC_TLS=require", *named]


@dataclass(frozen=True)
class Encrypted(Case):
    """Calls under TLS on TCP: by the library's own, or on libtirpc through stunnel at both ends."""

    transport: str
    work: str
    size: int = 0

    def is_placed(self) -> bool:
        return True

    def measure(self, site: Site) -> Metrics:
        with TemporaryDirectory() as directory:
            settings = make_certificate(site, Path(directory))
            if self.transport != STOCK:
                start = site.library(self.transport) + settings
                return Rpc(self.transport, self.work, self.size).measure_with(site, start)
            given = {"address": site.address, "size": self.size}
            with (
                site.serving(site.program("rpcbench", "server", **given)) as said,
                tunnel(site, Path(directory), first_line(said)) as port,
            ):
                client = site.program("rpcbench", "client", port=port, work=self.work, **given)
                return metrics(run(client))


@contextmanager
def tunnel(site: Site, directory: Path, port: str) -> Iterator[int]:
    """Gives the port that leads to the server's. It has the library's cipher suite."""
    near, far = (f"{site.address}:{number}" for number in TUNNEL_PORTS)
    common = ["foreground = quiet", "debug = 0", "pid =", "[rpc]"]
    common += ["ciphersuites = TLS_AES_128_GCM_SHA256"]
    common += [f"cert = {directory}/bench.pem", f"key = {directory}/bench.key"]
    ends = {
        "client": ["client = yes", f"accept = {near}", f"connect = {far}"],
        "server": [f"accept = {far}", f"connect = {site.address}:{port}"],
    }
    for name, route in ends.items():
        (directory / name).write_text("\n".join([*common, *route, ""]))
    tunnels = [subprocess.Popen(["stunnel4", directory / name]) for name in ends]
    try:
        for _ in range(200):
            if all(end in run(["ss", "-Hltn"]) for end in (near, far)):
                break
            time.sleep(0.02)
        else:
            raise Failure("stunnel does not listen")
        yield TUNNEL_PORTS[0]
    finally:
        for process in tunnels:
            process.kill()
            process.wait()


@dataclass(frozen=True)
class Sealing(Case):
    """What one core seals with AES-128-GCM in blocks of 1 MiB, by `openssl speed`."""

    def measure(self, site: Site) -> Metrics:
        said = run(f"openssl speed -mr -seconds 1 -bytes {MIB} -evp aes-128-gcm".split())
        return {"gbit_per_s": float(said.strip().rpartition(":")[2]) * 8e-9}
