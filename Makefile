# make              the library, target/release/librdmarpc.so
# make demo         copy a file (FILE=path) through the example, on libtirpc and on librdmarpc
# make demo-rdma    the same over verbs: on this machine's device, or between two lab guests
# make test         every test; scripts/test runs some
# make bench        the benchmark (ARGS='--help' for its options)
# make install      also uninstall; with PREFIX, LIBDIR, INCLUDEDIR and DESTDIR
# make header       bring include/rdmarpc.h up to date
# make lint         formatting, clippy, compiler warnings, shellcheck, ruff and mypy

PROFILE ?= release
CARGO ?= cargo
PREFIX ?= /usr/local
LIBDIR ?= $(PREFIX)/lib
INCLUDEDIR ?= $(PREFIX)/include
export PROFILE

VERSION := $(shell sed -n '/^version/{s/.*"\(.*\)"/\1/p;q}' Cargo.toml)
OUT := target/$(PROFILE)
BIN := $(OUT)/c
LIBRARY := $(OUT)/librdmarpc.so
SONAME := librdmarpc.so.0
CARGO_BUILD = $(CARGO) build --profile $(PROFILE:debug=dev) --target-dir target

.PHONY: all library demo demo-rdma test bench install uninstall header check-header lint clean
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
demo demo-rdma: export DEMO_FILE := $(value FILE)
demo demo-rdma:
	@scripts/install-packages build example sandbox
	@$(MAKE) -s library example-stock
	@scripts/demo $(if $(filter demo,$@),local,rdma) "$$DEMO_FILE"

test:
	@scripts/install-packages build example sandbox lab test
	$(CARGO) test --target-dir target
	scripts/test

bench:
	@scripts/install-packages build sandbox bench
	@$(MAKE) -s library $(BENCHMARKS)
	@bench/run $(ARGS)

# Under sudo there is often no cargo, and what `make` left is what is meant.
install: $(if $(SUDO_USER),$(LIBRARY),library)
	@$(MAKE) --no-print-directory install-files

.PHONY: install-files
install-files:
	install -d "$(DESTDIR)$(LIBDIR)/pkgconfig" "$(DESTDIR)$(LIBDIR)/rdmarpc" "$(DESTDIR)$(INCLUDEDIR)"
	install -m 644 $(LIBRARY) "$(DESTDIR)$(LIBDIR)/librdmarpc.so.$(VERSION)"
	ln -sf librdmarpc.so.$(VERSION) "$(DESTDIR)$(LIBDIR)/$(SONAME)"
	ln -sf $(SONAME) "$(DESTDIR)$(LIBDIR)/librdmarpc.so"
	ln -sf ../$(SONAME) "$(DESTDIR)$(LIBDIR)/rdmarpc/libtirpc.so.3"
	install -m 644 include/rdmarpc.h "$(DESTDIR)$(INCLUDEDIR)"
	sed -e 's|@PREFIX@|$(call for_pc,$(PREFIX))|' -e 's|@LIBDIR@|$(call for_pc,$(LIBDIR))|' \
	    -e 's|@INCLUDEDIR@|$(call for_pc,$(INCLUDEDIR))|' -e 's|@VERSION@|$(VERSION)|' \
	    -e 's|@TIRPC_CFLAGS@|$(strip $(TIRPC_CFLAGS))|' pkgconfig/rdmarpc.pc.in | \
	    install -m 644 /dev/stdin "$(DESTDIR)$(LIBDIR)/pkgconfig/rdmarpc.pc"
	$(REFRESH_LOADER)

uninstall:
	rm -f $(foreach file,librdmarpc.so.$(VERSION) $(SONAME) librdmarpc.so rdmarpc/libtirpc.so.3 \
	    pkgconfig/rdmarpc.pc,"$(DESTDIR)$(LIBDIR)/$(file)") "$(DESTDIR)$(INCLUDEDIR)/rdmarpc.h"
	[ ! -d "$(DESTDIR)$(LIBDIR)/rdmarpc" ] || rmdir "$(DESTDIR)$(LIBDIR)/rdmarpc"
	$(REFRESH_LOADER)

# A path as sed must write it for pkg-config, which splits at spaces.
for_pc = $(subst $() ,\\ ,$(subst &,\&,$(1)))
LDCONFIG ?= /sbin/ldconfig
REFRESH_LOADER = $(if $(DESTDIR),,[ ! -w /etc/ld.so.cache ] || $(LDCONFIG))

# build.rs leaves the header in a directory that only cargo can name.
GENERATED_HEADER = "$$($(CARGO_BUILD) -q --message-format json-render-diagnostics | \
	sed -n 's|.*"out_dir":"\(.*/rdmarpc-[0-9a-f]*/out\)".*|\1|p')/rdmarpc.h"

header:
	install -m 644 $(GENERATED_HEADER) include/rdmarpc.h

check-header:
	@diff -u include/rdmarpc.h $(GENERATED_HEADER) || { echo "Stale: run make header" >&2; exit 1; }
	$(CC) -std=c99 -pedantic $(HEADER_CHECK) -x c include/rdmarpc.h
	$(CXX) -std=c++11 -pedantic $(HEADER_CHECK) -x c++ include/rdmarpc.h

HEADER_CHECK = $(WARNINGS) $(TIRPC_CFLAGS:-I%=-isystem %) -fsyntax-only

lint:
	@scripts/install-packages build example test lint
	scripts/lint
	@$(MAKE) --no-print-directory library check-header
	@$(MAKE) -s -j"$$(nproc)" all-programs

clean:
	rm -rf target
