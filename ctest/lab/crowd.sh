# shellcheck shell=bash
# A server in a control group of 64 MiB serves a good client, over RDMA, among a thousand bad ones.
. ctest/support/lib.sh

mount -t cgroup2 none /sys/fs/cgroup
echo +memory >/sys/fs/cgroup/cgroup.subtree_control
group=/sys/fs/cgroup/crowd
mkdir $group
echo 64M >$group/memory.max
# The kernel charges the group for its sockets' buffers too, which no library can bound.
usual=("$(sysctl -n net.ipv4.tcp_rmem)" "$(sysctl -n net.ipv4.tcp_wmem)")
trap 'sysctl -q "net.ipv4.tcp_rmem=${usual[0]}" "net.ipv4.tcp_wmem=${usual[1]}"; rmdir $group' EXIT
sysctl -q net.ipv4.tcp_{r,w}mem='4096 8192 8192'

before=$(rdma_counter sent_pkts)
LD_PRELOAD=$LIBRDMARPC "$BIN/tools/crowd" $group/cgroup.procs
(($(rdma_counter sent_pkts) > before)) || fail "the RDMA device sent nothing"
contains $group/memory.events '^oom_kill 0$'
