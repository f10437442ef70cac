# shellcheck shell=bash
# What real adapters and their hosts do differently, on the simulated device.
. ctest/support/lib.sh

export TEST_ADAPTER=mlx5 TEST_ADAPTER_LOG=$TMPDIR/violations TEST_SETUP=plain
install -m 666 /dev/null "$TEST_ADAPTER_LOG"

ctest/simulated/run env LD_PRELOAD="$BIN/adapters.so $BIN/simulated.so" "$BIN/tools/adapter-quirks"
refuses grep . "$TEST_ADAPTER_LOG"

# An older libibverbs: a copy of the library asks for the newer functions by names that none has.
newer='get_device_index|is_fork_initialized|reg_mr_iova2|query_ece|set_ece'
LC_ALL=C sed -E "s/ibv_($newer)/old_\1/g" "$LIBRDMARPC" >"$TMPDIR/old.so"
refuses cmp -s "$LIBRDMARPC" "$TMPDIR/old.so"
TEST_CASE=sent_in_place LD_PRELOAD=$TMPDIR/old.so ctest/simulated/run "$BIN/rpc/own_memory"

# The command finds the address of a bond of IPoIB interfaces, in a sysfs of this sandbox's own.
mount -t tmpfs tmpfs /sys/class
adapter=/sys/class/infiniband/mlx5_0
mkdir -p $adapter/{ports/1,device/net/ib0} /sys/class/net/bond0
echo 0 >$adapter/device/net/ib0/dev_port
echo '4: ACTIVE' >$adapter/ports/1/state
ln -s /sys/class/net/bond0 $adapter/device/net/ib0/upper_bond0
ip link add bond0 up type veth peer name bond0-peer
ip link set bond0-peer up
ip address add 198.51.100.1/24 dev bond0
"${LIBRDMARPC%/*}/rdmarpc" info >"$TMPDIR/info"
contains "$TMPDIR/info" '^mlx5_0 .*bond0.* 198\.51\.100\.1'
ip link delete bond0
