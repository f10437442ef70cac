PROFILE ?= release
CARGO ?= cargo

OUT := target/$(PROFILE)
BIN := $(OUT)/c
LIBRARY := $(OUT)/librdmarpc.so
SONAME := librdmarpc.so.0
CARGO_PROFILE := --profile $(PROFILE:debug=dev)

.PHONY: all library
.DELETE_ON_ERROR:
.SECONDARY:

all: library

# Cargo knows what is stale, so it is always asked.
library:
	$(CARGO) build $(CARGO_PROFILE) --target-dir target
	@ln -sf librdmarpc.so $(OUT)/$(SONAME)

include build/programs.mk
