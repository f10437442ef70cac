# make              the library and the command, target/release/librdmarpc.so and rdmarpc
# make demo         copy a file (FILE=path) through the example, on libtirpc and on librdmarpc
# make demo-rdma    the same over verbs: on this machine's device, or between two lab guests
# make demo-nfs     Linux mounts the NFS example over RDMA, in a lab guest
# make bench-nfs    that mount's throughput, beside that of Linux's own server
# make check        the quick tests, with no guests
# make test         the tests that every change must pass; scripts/test runs some
# make test-long    the slowest tests, which that leaves out
# make test-adapters  all tests on Soft-iWARP, and the RPC tests as on each adapter (ARGS=PATTERN for some)
# make test-ports   other projects' builds, other libtirpc headers, RPM, Debian 13 and aarch64 (ARGS=NAME for some)
# make fuzz         each parser for ten minutes (ARGS='SECONDS TARGET...' for others)
# make miri         the pool's and the protocol's tests under Miri, which rustup must have
# make planted-faults  show that the simulation notices faults in the sessions (ARGS=AREA for some)
# make soak         10 million calls on 10,000 connections (ARGS='CALLS CONNECTIONS')
# make bench        the benchmark (ARGS='--help' for its options)
# make instructions  those of each kind of call, against their budgets (ARGS='--help')
# make install      also uninstall; with PREFIX, BINDIR, LIBDIR, INCLUDEDIR, MANDIR and DESTDIR
# make deb          a Debian package, in target/release; make rpm leaves RPM packages there
# make header       bring include/rdmarpc.h up to date
# make abi          record new extensions in build/extensions.abi
# make lint         formatting, clippy, compiler warnings, shellcheck, ruff and mypy

PROFILE ?= release
CARGO ?= cargo
export PROFILE

VERSION := $(shell sed -n '/^version/{s/.*"\(.*\)"/\1/p;q}' Cargo.toml)
OUT := target/$(PROFILE)
BIN := $(OUT)/c
LIBRARY := $(OUT)/librdmarpc.so
SONAME := librdmarpc.so.0
CARGO_BUILD = $(CARGO) build --profile $(PROFILE:debug=dev) --target-dir target

.PHONY: all library demo demo-rdma demo-tls test bench header abi check-header lint clean
.DELETE_ON_ERROR:

all: library

# Cargo knows what is stale, so it is always asked.
library:
	@command -v $(CARGO) >/dev/null || { echo "cargo is missing: install Rust from rustup.rs" >&2; exit 1; }
	$(CARGO_BUILD)
	@ln -sf librdmarpc.so $(OUT)/$(SONAME)

$(LIBRARY):
	@$(MAKE) --no-print-directory library

include build/programs.mk

# FILE reaches the script through the environment and unexpanded, so any name works.
unexport FILE
MAKEOVERRIDES :=
demo demo-rdma demo-tls: export DEMO_FILE := $(value FILE)
demo demo-rdma demo-tls:
	@scripts/install-packages build example sandbox
	@$(MAKE) -s library example-stock
	@scripts/demo $(if $(filter demo,$@),local,$(@:demo-%=%)) "$$DEMO_FILE"

.PHONY: demo-nfs bench-nfs
demo-nfs bench-nfs:
	@scripts/install-packages build example sandbox lab nfs
	@$(MAKE) -s library example-nfs
	@$(if $(filter demo-nfs,$@),scripts/demo-nfs,bench/nfs $(ARGS))

test:
	@scripts/install-packages build example sandbox lab nfs test bench
	$(CARGO) test --target-dir target
	scripts/test

.PHONY: check test-ports
check:
	@scripts/install-packages build example sandbox test bench
	scripts/test quick

test-ports:
	@scripts/install-packages build example sandbox rpm ports arm
	set -e; for port in $(or $(ARGS),relink headers rpm debian-13 aarch64); do ctest/ports/$$port; done

.PHONY: test-long test-adapters test-tls
test-long:
	@scripts/install-packages build example sandbox lab nfs test bench
	xargs scripts/test <ctest/long.txt

test-adapters:
	@scripts/install-packages build example sandbox lab nfs test bench
	scripts/test siw adapters $(ARGS)

test-tls:
	@scripts/install-packages build example sandbox lab nfs test bench
	scripts/test tls $(ARGS)

.PHONY: fuzz miri planted-faults soak
fuzz:
	@scripts/install-packages build
	fuzz/run $(ARGS)

miri:
	@scripts/install-packages build
	scripts/miri $(ARGS)

planted-faults:
	@scripts/install-packages build test
	scripts/planted-faults $(ARGS)

soak:
	@scripts/install-packages build sandbox
	@$(MAKE) -s library $(BIN)/tools/soak
	scripts/sandbox env TEST_HOST=127.0.0.1 LD_PRELOAD='$(abspath $(LIBRARY))' \
	    $(BIN)/tools/soak $(or $(ARGS),10000000 10000)

bench:
	@scripts/install-packages build sandbox bench
	@$(MAKE) -s library $(BENCHMARKS)
	@bench/run $(ARGS)

.PHONY: instructions
instructions:
	@scripts/install-packages build sandbox bench
	@$(MAKE) -s library $(COUNTERS)
	@set -f; bench/instructions $(ARGS)

include build/install.mk

# build.rs leaves the header in a directory that only cargo can name.
GENERATED_HEADER = "$$($(CARGO_BUILD) -q --message-format json-render-diagnostics | \
	sed -n 's|.*"out_dir":"\(.*/rdmarpc-[0-9a-f]*/out\)".*|\1|p')/rdmarpc.h"

header:
	install -m 644 $(GENERATED_HEADER) include/rdmarpc.h

abi: library
	scripts/abi add $(LIBRARY)

check-header:
	@diff -u include/rdmarpc.h $(GENERATED_HEADER) || { echo "Stale: run make header" >&2; exit 1; }
	$(CC) -std=c99 -pedantic $(HEADER_CHECK) -x c include/rdmarpc.h
	$(CXX) -std=c++11 -pedantic $(HEADER_CHECK) -x c++ include/rdmarpc.h

HEADER_CHECK = $(WARNINGS) $(TIRPC_CFLAGS:-I%=-isystem %) -fsyntax-only

lint:
	@scripts/install-packages build example test bench lint
	scripts/lint
	@$(MAKE) --no-print-directory library check-header
	@$(MAKE) -s -j"$$(nproc)" all-programs

clean:
	rm -rf target
