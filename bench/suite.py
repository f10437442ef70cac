"""What the benchmark compares: the rows of its table, with their targets, and its plots."""

import re
from dataclasses import dataclass, replace

from cases import KIB, MIB, STOCK, Alone, Case, Perftest, Rpc, Ucx, Verbs
from encrypted import Encrypted, Sealing
from programs import Nis, Ogdi
from simulated import BareSends, Copies, EveryAdapter, Links, Simulated

SIZES = [0, 256, 4 * KIB, 64 * KIB, MIB, 16 * MIB, 64 * MIB, 128 * MIB, 1024 * MIB]


@dataclass(frozen=True)
class Row:
    """A metric of the subject, divided by the reference's if there is one."""

    name: str
    title: str
    subject: Case
    reference: Case | None = None
    metric: str = "rate"
    at_least: float | None = None
    at_most: float | None = None
    worst_round: bool = False
    """Take the round with the lowest ratio, and not the medians."""
    worst_of: tuple["Row", ...] = ()
    """Show the one of these that has the lowest ratio."""

    def cases(self) -> list[Case]:
        if self.worst_of:
            return [case for row in self.worst_of for case in row.cases()]
        return [self.reference, self.subject] if self.reference else [self.subject]


@dataclass(frozen=True)
class Plot:
    name: str
    title: str
    x_label: str
    metric: str
    lines: dict[str, dict[int, Case]]

    def cases(self) -> list[Case]:
        """By x and then by line, so that points to be compared are measured close in time."""
        points = [point for line in self.lines.values() for point in line.items()]
        return [case for _, case in sorted(points, key=lambda point: point[0])]


def against_stock(name: str, title: str, case: Rpc | Alone, at_least: float | None = None) -> Row:
    stock = replace(case, transport=STOCK)
    if isinstance(stock, Rpc):
        buffers = stock.buffers.replace("zerocopy", "plain").replace("own", "reused")
        stock = replace(stock, buffers=buffers, workers=0, work=stock.work.replace("async", "null"))
    return Row(name, title, case, stock, at_least=at_least)


def bulk_rows(transport: str, plain: float | None, zerocopy: float | None) -> list[Row]:
    return [
        against_stock(
            f"{work}-1m{suffix}", f"1 MiB {work}{how}", Rpc(transport, work, MIB, buffers), target
        )
        for suffix, how, buffers, target in (
            ("", "", "plain", plain),
            ("-reused", ", decoded into a kept buffer", "reused", None),
            ("-zerocopy", ", with rdma_buf_alloc", "zerocopy", zerocopy),
            ("-own", ", between registered buffers", "own", zerocopy),
        )
        for work in ("read", "write")
    ]


def file_row(name: str, how: str, case: Rpc, reference: str, at_least: float | None) -> Row:
    """`case` reads by rdmarpc_xdr_file, and the reference by pread and xdr_bytes."""
    whose = "libtirpc" if reference == STOCK else "pread and xdr_bytes"
    by_pread = replace(case, transport=reference, work="pread", buffers="plain")
    title = f"1 MiB of a cached file{how}, against {whose}"
    return Row(f"file-1m{name}", title, case, by_pread, at_least=at_least)


def against_no_workers(name: str, title: str, case: Rpc, at_least: float) -> Row:
    return Row(name, title, case, replace(case, workers=0), at_least=at_least)


def shared_handle_rows(threads: int, workers: int) -> list[Row]:
    name = f"threads-{threads}" + ("-workers" if workers else "")
    title = f"{threads} threads on one handle" + (f", {workers} workers" if workers else "")
    case = Rpc("shm", "null", threads=threads, workers=workers)
    rate = against_stock(name, title, case, None if workers else 5)
    wait = Row(
        f"{name}-wait",
        f"{title}: longest wait",
        case,
        rate.reference,
        "longest_wait_us",
        at_most=None if workers else 1,
    )
    return [rate, wait]


def paced_rows(pace: int) -> list[Row]:
    case = Rpc("shm", "null", pace=pace)
    return [
        Row(
            f"paced-{pace}-{name}",
            f"{pace:,} calls a second: {title}",
            case,
            replace(case, transport=STOCK),
            metric,
            at_most=at_most,
        )
        for name, title, metric, at_most in (
            ("client", "client's CPU for each", "client_cpu_us", 2),
            ("server", "server's CPU for each", "server_cpu_us", 2),
            ("rate", "rate achieved", "rate", None),
            ("even", "calls evenly spaced", "on_time_percent", None),
        )
    ]


def busy_row(name: str, workers: int) -> Row:
    title = f"Beside two busy processes a core, {workers or 'no'} workers: worst round"
    row = against_stock(name, title, Rpc("shm", "null", workers=workers, busy=2), 1)
    return replace(row, worst_round=True)


def worst_size(transport: str, work: str) -> Row:
    title = f"{work.capitalize()}s of 0 bytes to 1 GiB on {transport}, at their worst"
    rows = tuple(
        against_stock(
            f"sizes-{transport}-{work}", f"{title}: {size:,}", Rpc(transport, work, size), 1
        )
        for size in SIZES
    )
    return replace(rows[0], title=title, worst_of=rows)


def sweeps(transport: str, sizes: list[int], counts: list[int]) -> list[Plot]:
    libraries = {STOCK: STOCK, f"rdmarpc, {transport}": transport}
    ways = [(label, which, "plain") for label, which in libraries.items()]
    ways += [("rdmarpc, tcp", "tcp", "plain")] if transport == "shm" else []
    ways.append((f"rdmarpc, {transport}, rdma_buf_alloc", transport, "zerocopy"))
    by_size = [
        Plot(
            f"sweep-{work}",
            f"{work.capitalize()}s by size",
            "bytes",
            "rate",
            {label: {n: Rpc(which, work, n, how) for n in sizes} for label, which, how in ways},
        )
        for work in ("read", "write")
    ]
    clients = Plot(
        "sweep-clients",
        "Null calls by number of clients",
        "clients",
        "rate",
        {
            label: {n: Rpc(which, "null", clients=n) for n in counts}
            for label, which in libraries.items()
        },
    )
    workers = Plot(
        "sweep-workers",
        "16 clients by number of workers",
        "workers",
        "rate",
        {
            label: {n: Rpc(transport, work, size, clients=16, workers=n) for n in counts}
            for label, work, size in (
                ("handler sleeps 1 ms", "sleep", 0),
                ("64 KiB read", "read", 64 * KIB),
            )
        },
    )
    return [*by_size, clients, workers]


def simulated_rows() -> list[Row]:
    """The verbs fabric on the simulated device. Counts are for each call."""
    counted, timed = Simulated("null", "stepped"), Simulated("null", "timed")
    crowd, pipelined = replace(counted, links=10_000), replace(timed, window=32)
    rows = [
        *(
            Row(
                f"{side}-{name}",
                f"{title}: {side}'s {what}",
                case,
                None,
                f"{side}_{what}",
                None,
                most,
            )
            for name, title, case, what, most in (
                ("instructions", "null call", counted, "instructions", 1000),
                ("doorbells", "null call", counted, "doorbells", 1),
                ("batching", "32 in flight", pipelined, "doorbells", 0.25),
            )
            for side in ("client", "server")
        ),
        Row("null", "null call, against bare Sends", timed, BareSends(), "mean_us", at_most=1.15),
        *(
            Row(
                f"{work}-1m",
                f"1 MiB {work}s, 4 in flight, at 100 Gb/s",
                Simulated(work, "timed", MIB, 4),
                metric="gbit_per_s",
                at_least=90,
            )
            for work in ("read", "write")
        ),
        Row(
            "sealed-read-1m",
            "sealed 1 MiB reads, 4 in flight, against one core's sealing",
            Simulated("read", "timed", MIB, 4, sealed=True),
            Sealing(),
            "gbit_per_s",
            at_least=0.7,
        ),
        Row(
            "exposures",
            "1 MiB: registrations, binds and invalidations on the worst adapter",
            EveryAdapter(),
            metric="exposures",
            at_most=0,
        ),
        *(
            Row(
                f"{work}-copies",
                f"1 MiB {work}, own memory at both ends: bytes copied",
                Copies(work, "own"),
                metric="copied_bytes",
                at_most=0,
            )
            for work in ("read", "write")
        ),
        *(
            Row(
                f"{side}-stats",
                f"null call: {side}'s instructions, against RDMARPC_STATS=off",
                counted,
                replace(counted, stats=False),
                f"{side}_instructions",
                at_most=1.02,
            )
            for side in ("client", "server")
        ),
        Row(
            "links-memory",
            "10,000 links: memory for each",
            replace(crowd, clock=""),
            None,
            "kib_per_link",
            None,
            16,
        ),
        Row(
            "links-call",
            "10,000 links: server's instructions, against one link",
            replace(crowd, polls=False),
            replace(counted, polls=False),
            "server_instructions",
            at_most=1.2,
        ),
        Row(
            "file-copies",
            "1 MiB of a file, against pread and xdr_bytes: bytes that the server copies",
            Copies("file"),
            Copies("pread"),
            "server_copied_bytes",
            at_most=0,
        ),
        Row("links-mlx5", "links within the default limits, as mlx5", Links("mlx5"), None, "links"),
    ]
    return [replace(r, name=f"simulated-{r.name}", title=f"Simulated, {r.title}") for r in rows]


def with_last_release(items: list[Row | Plot]) -> list[Row | Plot]:
    """After the first row that has a case's rate, adds one that compares it with the release's."""
    extended: list[Row | Plot] = []
    seen = set()
    for item in items:
        extended.append(item)
        if isinstance(item, Plot) or item.metric != "rate" or item.worst_of:
            continue
        if isinstance(case := item.subject, Rpc) and case not in seen and case.work != "file":
            seen.add(case)
            work = re.sub(r",? against [^:]*", "", item.title)
            name, title = f"release-{item.name}", f"{work}, against the last release"
            released = replace(case, last_release=True)
            extended.append(replace(item, name=name, title=title, reference=released, at_least=1))
    return extended


def native() -> list[Row | Plot]:
    """One host, with no RDMA device."""
    null, idle = Rpc("shm", "null"), Rpc("shm", "null", idle=1000)
    file = Rpc("shm", "file", MIB)
    items: list[Row | Plot] = [
        against_stock("null", "Null call", null, 25),
        against_no_workers(
            "workers-null", "Null call, 8 workers against none", replace(null, workers=8), 0.8
        ),
        against_stock("read-4k", "4 KiB read", Rpc("shm", "read", 4 * KIB), 15),
        *bulk_rows("shm", 5, 8),
        file_row("", "", file, "shm", 1.3),
        file_row("-tcp", " on TCP", replace(file, transport="tcp"), "tcp", 1),
        file_row("-libtirpc", "", file, STOCK, 5),
        file_row("-lent", ", lent to the client", replace(file, buffers="zerocopy"), STOCK, 5),
        Row(
            "stats",
            "Null call, against RDMARPC_STATS=off",
            null,
            replace(null, stats=False),
            at_least=0.98,
        ),
        *(
            Row(f"ucx{name}", f"{title}, against UCX", Rpc("shm", work, size), Ucx(work, size))
            for name, title, work, size in (
                ("", "Null call", "null", 0),
                ("-read-4k", "4 KiB read", "read", 4 * KIB),
                ("-read-64k", "64 KiB read", "read", 64 * KIB),
                ("-read-1m", "1 MiB read", "read", MIB),
                ("-write-1m", "1 MiB write", "write", MIB),
            )
        ),
        Row(
            "limit-roundtrip",
            "Null call, against a polled cache line",
            null,
            Alone(STOCK, "limit", "roundtrip"),
        ),
        Row(
            "limit-copy",
            "1 MiB read, against one memcpy",
            Rpc("shm", "read", MIB),
            Alone(STOCK, "limit", "copy"),
        ),
        Row("debian-ogdi", "Debian's OGDI fetches a chart", Ogdi("shm"), Ogdi(STOCK)),
        Row("debian-nis", "Debian's NIS copies a map", Nis("auto"), Nis(STOCK)),
        against_stock("clients-8", "8 clients on two cores", replace(null, clients=8, cores=2), 3),
        against_stock("one-core", "Client and server on one core", replace(null, cores=1), 1.2),
        against_stock("async", "Null calls, 32 in flight", Rpc("shm", "async"), 150),
        Row(
            "deferred-null",
            "Null call, deferred and answered by the same thread, against at once",
            Rpc("shm", "defer"),
            null,
            at_least=0.7,
        ),
        Row(
            "deferred-disk",
            "4 KiB reads of a 200 µs disk, 32 in flight and deferred",
            Rpc("shm", "disk", 4 * KIB, window=32),
            Rpc(STOCK, "disk", 4 * KIB),
            at_least=20,
        ),
        against_stock(
            "workers-16",
            "16 workers, 16 clients, handler sleeps 1 ms",
            Rpc("shm", "sleep", clients=16, workers=16),
            10,
        ),
        against_no_workers(
            "workers-clients-8",
            "8 clients, 8 workers against none",
            replace(null, clients=8, workers=8),
            0.8,
        ),
        against_no_workers(
            "workers-compute",
            "Handler computes 200 µs, 2 workers against none: 4 clients",
            Rpc("shm", "compute", clients=4, workers=2),
            1.7,
        ),
        against_no_workers(
            "workers-compute-async",
            "Handler computes 200 µs, 2 workers against none: 8 in flight",
            Rpc("shm", "compute", window=8, workers=2),
            1.7,
        ),
        *(row for n in (64, 256) for workers in (0, 8) for row in shared_handle_rows(n, workers)),
        *(row for pace in (1000, 5000, 20000) for row in paced_rows(pace)),
        busy_row("busy", 0),
        busy_row("busy-workers", 8),
        against_stock("tcp-null", "TCP only: null call", Rpc("tcp", "null"), 1.3),
        against_stock("tcp-read-1m", "TCP only: 1 MiB read", Rpc("tcp", "read", MIB), 1.2),
        against_stock("tcp-write-1m", "TCP only: 1 MiB write", Rpc("tcp", "write", MIB), 1.2),
        *(
            Row(
                f"tls-{name}",
                f"TLS on TCP: {title}, against stunnel",
                Encrypted("tcp", work, size),
                Encrypted(STOCK, work, size),
                at_least=2,
            )
            for name, title, work, size in (
                ("null", "null call", "null", 0),
                ("read-1m", "1 MiB read", "read", MIB),
            )
        ),
        Row(
            "create",
            "Create, one call, destroy",
            Rpc("shm", "create"),
            Rpc(STOCK, "create"),
            "mean_us",
            at_most=1.2,
        ),
        against_stock("xdr-integers", "XDR of 16,384 integers", Alone("shm", "xdr", "integers"), 3),
        against_stock(
            "xdr-listing", "XDR of 1,000 directory entries", Alone("shm", "xdr", "listing"), 1.3
        ),
        Row(
            "idle-1-cpu",
            "Idle server, one connection",
            replace(null, idle=1),
            None,
            "idle_cpu_percent",
            at_most=0.1,
        ),
        Row(
            "idle-1000-cpu",
            "1,000 idle connections: server's CPU",
            idle,
            None,
            "idle_cpu_percent",
            at_most=1,
        ),
        Row(
            "idle-1000-memory",
            "1,000 idle connections: server's memory",
            idle,
            None,
            "idle_server_mib",
            at_most=64,
        ),
        Row(
            "idle-1000-rate",
            "Null call beside 1,000 idle connections, against none",
            idle,
            null,
            at_least=0.8,
        ),
        *simulated_rows(),
        *(
            worst_size(transport, work)
            for transport in ("shm", "tcp")
            for work in ("read", "write")
        ),
        *sweeps("shm", SIZES, [1, 2, 4, 8, 16]),
    ]
    return with_last_release(items)


def verbs() -> list[Row | Plot]:
    """Over an RDMA device, real or emulated. Counts are for each call, and of both sides."""
    null, large = Rpc("rdma", "null"), Rpc("rdma", "read", MIB, "zerocopy")
    sleepers = Rpc("rdma", "sleep", clients=16, workers=1)
    readers = Rpc("rdma", "read", 64 * KIB, clients=16, workers=1)
    return [
        Row(
            "perftest-roundtrip",
            "Null call, against ib_send_lat",
            null,
            Perftest("ib_send_lat"),
            at_least=0.8,
        ),
        Row(
            "perftest-bandwidth",
            "1 MiB read with rdma_buf_alloc, against ib_write_bw",
            large,
            Perftest("ib_write_bw"),
            "mb_per_s",
            at_least=0.9,
        ),
        against_stock("null", "Null call", null),
        *bulk_rows("rdma", None, None),
        file_row("", "", Rpc("rdma", "file", MIB), "rdma", None),
        against_stock("rsocket-null", "Null call over rsockets", Rpc("rsocket", "null")),
        against_stock("rsocket-read", "1 MiB reads over rsockets", Rpc("rsocket", "read", MIB)),
        Row("links", "Links within the default limits", Links(), None, "links", at_least=1000),
        Row("count-small-sends", "Null call: Sends", null, None, "sends", at_most=2),
        Row(
            "count-small-registrations",
            "Null call: registrations",
            null,
            None,
            "registrations",
            at_most=0,
        ),
        Row("count-large-sends", "1 MiB reply: Sends", large, None, "sends", at_most=2),
        Row(
            "count-large-posts",
            "1 MiB reply: the server's calls of ibv_post_send",
            large,
            None,
            "server_posts",
            at_most=1,
        ),
        Row("count-large-all-posts", "1 MiB reply: those of both sides", large, None, "posts"),
        Row("count-large-reads", "1 MiB reply: RDMA Reads", large, None, "reads", at_most=0),
        Row(
            "count-large-copies",
            "1 MiB reply: bytes copied",
            large,
            None,
            "copied_bytes",
            at_most=0,
        ),
        *(
            Row(
                f"count-own-{work}",
                f"1 MiB {work}, own memory at both ends: bytes copied",
                Rpc("rdma", work, MIB, "own"),
                metric="copied_bytes",
                at_most=0,
            )
            for work in ("read", "write")
        ),
        *(
            Row(
                f"{name}-{size // KIB}k",
                f"{size // KIB} KiB reply: {title}",
                Verbs("push", size),
                Verbs(model, size),
            )
            for name, title, model in (
                ("push-pull", "pushed against pulled", "pull"),
                ("pool-register", "pool against registering for each call", "register"),
            )
            for size in (4 * KIB, 64 * KIB, MIB)
        ),
        Row(
            "workers-sleep",
            "16 workers against one: handler sleeps 1 ms",
            replace(sleepers, workers=16),
            sleepers,
        ),
        Row(
            "workers-read",
            "16 workers against one: 64 KiB read",
            replace(readers, workers=16),
            readers,
        ),
        Plot(
            "sweep-models",
            "Ways to return a reply, on raw verbs",
            "bytes",
            "mb_per_s",
            {
                label: {4**n * KIB: Verbs(model, 4**n * KIB) for n in range(1, 7)}
                for label, model in (
                    ("pushed", "push"),
                    ("pulled", "pull"),
                    ("pushed, registering for each call", "register"),
                )
            },
        ),
        *sweeps("rdma", [0, 4 * KIB, 64 * KIB, MIB, 16 * MIB], [1, 4, 16]),
    ]
