# The C programs: tests, examples and benchmarks. All are built into $(BIN).

CFLAGS ?= -O2 -g
# Every use of TI-RPC casts functions to xdrproc_t.
WARNINGS := -Wall -Wextra -Werror -Wno-cast-function-type
TIRPC_CFLAGS = $(shell pkg-config --cflags libtirpc)
COMPILE = $(CC) $(CFLAGS) -D_GNU_SOURCE= -pthread -MMD -MP -Iinclude $(TIRPC_CFLAGS)
LINK = $(CC) $(CFLAGS) $(LDFLAGS) -pthread -o $@ $(filter %.o %.a,$^)
WITH_TIRPC := -Wl,--no-as-needed -ltirpc -Wl,--as-needed
WITH_RDMARPC := -L$(OUT) -Wl,--no-as-needed -lrdmarpc -Wl,--as-needed,-rpath,'$(abspath $(OUT))'

programs = $(patsubst ctest/%.c,$(BIN)/%,$(wildcard $(1:%=ctest/%/*.c)))
# A test may stand before functions of libibverbs, which the library looks up by name.
TEST_LIBS := -ldl -lm -lgssapi_krb5 '-Wl,--export-dynamic-symbol=ibv_*'

$(BIN)/obj/ctest/%.o: ctest/%.c
	@mkdir -p $(@D)
	$(COMPILE) $(WARNINGS) -I. -Ictest -Ictest/support -c -o $@ $<

# ThreadSanitizer's program uses the extensions, so it is linked as the tests of librdmarpc are.
SANITIZED := $(BIN)/tools/sanitized
$(BIN)/obj/ctest/tools/sanitized.o: COMPILE += -fsanitize=thread
$(SANITIZED): TEST_LIBS += -fsanitize=thread

$(BIN)/obj/ctest/%.o: ctest/%.cc
	@mkdir -p $(@D)
	$(CXX) $(CFLAGS) -Wall -Wextra -Werror -c -o $@ $<
$(BIN)/rpc/unwinding: $(BIN)/obj/ctest/support/exceptions.o
$(BIN)/rpc/unwinding: TEST_LIBS += -lstdc++

EXTENDED := $(SANITIZED) $(BIN)/tools/adapter-quirks

$(call programs,unit rpc) $(EXTENDED): $(BIN)/%: $(BIN)/obj/ctest/%.o | $(LIBRARY)
	@mkdir -p $(@D)
	$(LINK) $(WITH_RDMARPC) $(TEST_LIBS)

$(filter-out $(EXTENDED),$(call programs,diff tools)): $(BIN)/%: $(BIN)/obj/ctest/%.o
	@mkdir -p $(@D)
	$(LINK) $(WITH_TIRPC) $(TEST_LIBS)

# The layer that tests preload to make the lab's device behave as an adapter.
ADAPTERS := $(BIN)/adapters.so
$(BIN)/obj/ctest/adapters/%.o: COMPILE += -fPIC -fvisibility=hidden
$(ADAPTERS): $(patsubst %.c,$(BIN)/obj/%.o,$(wildcard ctest/adapters/*.c))
	$(LINK) -shared -ldl
all-programs: $(ADAPTERS)
# The simulated device, which tests and benchmarks preload.
SIMULATED := $(BIN)/simulated.so
$(BIN)/obj/ctest/simulated/%.o: COMPILE += -fPIC -fvisibility=hidden -ftls-model=initial-exec
$(SIMULATED): $(patsubst %.c,$(BIN)/obj/%.o,$(wildcard ctest/simulated/*.c) ctest/adapters/profiles.c)
	$(LINK) -shared -ldl
# What tests preload into a server.
$(BIN)/obj/ctest/preloaded/%.o: COMPILE += -fPIC
$(BIN)/switch-user.so: $(BIN)/obj/ctest/preloaded/switch-user.o
	$(LINK) -shared -ldl
all-programs: $(BIN)/switch-user.so
# It runs many times in the lab, where each library that it loads takes time.
$(BIN)/tools/adapter-rules: WITH_TIRPC :=
$(BIN)/tools/adapter-rules: TEST_LIBS := -lrdmacm -libverbs

# The file example is built by its own Makefile, three ways, each in $(BIN)/examples/WAY.
EXAMPLES := example-stock example-relinked example-zerocopy
example-stock: RPC_LIBS = -ltirpc
example-relinked example-zerocopy: RPC_LIBS = -L../../.. -lrdmarpc -Wl,-rpath,'$(abspath $(OUT))'
example-relinked example-zerocopy: | $(LIBRARY)
example-zerocopy: EXAMPLE_FLAGS = ZEROCOPY=1
$(EXAMPLES): example-%:
	@mkdir -p $(BIN)/examples/$*
	$(MAKE) -C $(BIN)/examples/$* -f ../../../../../examples/file/Makefile $(EXAMPLE_FLAGS) \
	    WARNINGS='$(WARNINGS)' RPC_CFLAGS='-I../../../../../include $(TIRPC_CFLAGS)' RPC_LIBS="$(RPC_LIBS)"

$(BIN)/obj/bench/%.o: bench/%.c
	@mkdir -p $(@D)
	$(COMPILE) $(WARNINGS) -c -o $@ $<

COUNTERS := $(BIN)/bench/rpcbench $(BIN)/bench/turns.so $(SIMULATED)
BENCHMARKS := $(COUNTERS) $(BIN)/bench/verbsbench $(BIN)/bench/ucxbench $(BIN)/bench/sends $(ADAPTERS)
$(BIN)/bench/rpcbench: $(patsubst %,$(BIN)/obj/bench/%.o,rpcbench server client handles cost count tally xdr limit common)
	@mkdir -p $(@D)
	$(LINK) -ltirpc -ldl

$(BIN)/obj/bench/turns.o: COMPILE += -fPIC -ftls-model=initial-exec
$(BIN)/bench/turns.so: $(BIN)/obj/bench/turns.o
	@mkdir -p $(@D)
	$(LINK) -shared -ldl

$(BIN)/bench/verbsbench: $(patsubst %,$(BIN)/obj/bench/%.o,verbsbench common)
	@mkdir -p $(@D)
	$(LINK) -lrdmacm -libverbs

$(BIN)/bench/ucxbench: $(patsubst %,$(BIN)/obj/bench/%.o,ucxbench common)
	@mkdir -p $(@D)
	$(LINK) -lucp -lucs

$(BIN)/bench/sends: $(patsubst %,$(BIN)/obj/bench/%.o,sends common)
	@mkdir -p $(@D)
	$(LINK) -libverbs -ldl

.PHONY: example-nfs
all-programs: example-nfs
example-nfs:
	@mkdir -p $(BIN)/examples/nfs
	$(MAKE) -C $(BIN)/examples/nfs -f ../../../../../examples/nfs/Makefile WARNINGS='$(WARNINGS)'

.PHONY: example-block
all-programs: example-block
example-block: | $(LIBRARY)
	@mkdir -p $(BIN)/examples/block
	$(MAKE) -C $(BIN)/examples/block -f ../../../../../examples/block/Makefile WARNINGS='$(WARNINGS)' \
	    RPC_CFLAGS='-I../../../../../include $(TIRPC_CFLAGS)' \
	    RPC_LIBS="-L../../.. -lrdmarpc -Wl,-rpath,'$(abspath $(OUT))'"

# This tool speaks the example's protocol.
$(BIN)/examples/nfs/nfs_xdr.o: example-nfs ;
$(BIN)/tools/nfs-client: $(BIN)/examples/nfs/nfs_xdr.o
$(BIN)/obj/ctest/tools/nfs-client.o: COMPILE += -I$(BIN)/examples/nfs
$(BIN)/obj/ctest/tools/nfs-client.o: | example-nfs

# The Rust tests as one program, for those of them that need the lab's device.
.PHONY: $(BIN)/rust-tests
$(BIN)/rust-tests:
	@mkdir -p $(@D)
	cp "$$($(CARGO) test -q --lib --no-run --target-dir target --message-format json-render-diagnostics | \
	    sed -n 's|.*"executable":"\([^"]*\)".*|\1|p')" $@

.PHONY: $(EXAMPLES) all-programs
all-programs: $(call programs,tools unit rpc diff) $(EXAMPLES) $(BENCHMARKS)

-include $(shell find $(BIN)/obj -name '*.d' 2>/dev/null)
