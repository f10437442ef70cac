//! Tests on a device that has the address `$TEST_HOST`. ctest/lab/verbs.sh runs them, one at a
//! time, because they watch the whole process.

mod upgraded;

use super::{Client, ConnectRequest, Connector, Group, Listener, Poll, Secrets};
use crate::fabric::Access;
use crate::fabric::tests::*;
use crate::stats;
use crate::sys::{interest, poll};
use crate::wire::control::Token;
use crate::wire::private_data::PrivateData;
use crate::wire::rpcrdma::Segment;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

const SECRETS: Secrets = Secrets { token: Token([3; 16]), proof: Token([4; 16]) };
const UPGRADING: Client = Client::Upgrading { credits: 4, proof: SECRETS.proof };

fn host() -> IpAddr {
    std::env::var("TEST_HOST").expect("TEST_HOST is the device's address").parse().unwrap()
}

fn listen() -> Listener {
    Listener::bind("[::]:0".parse().unwrap()).unwrap()
}

/// Connects to `peer`, giving what reaches `listener` to `answer`.
fn dial(
    listener: &mut Listener,
    peer: SocketAddr,
    answer: impl FnMut(ConnectRequest),
) -> io::Result<(End, PrivateData)> {
    drive(&mut Connector::start(peer)?, listener, answer)
}

fn drive(
    connector: &mut Connector,
    listener: &mut Listener,
    mut answer: impl FnMut(ConnectRequest),
) -> io::Result<(End, PrivateData)> {
    loop {
        let fds = connector.descriptors().chain([listener.descriptor()]);
        let mut fds: Vec<_> = fds.map(|fd| interest(fd, libc::POLLIN)).collect();
        let timer = connector.timer().map(|timer| timer.instant());
        assert!(poll(&mut fds, timer.or(deadline())).unwrap() > 0 || timer.is_some());
        listener.next().unwrap().map(&mut answer);
        if let Some(connected) = connector.advance()? {
            return Ok((connected.link, connected.private_data));
        }
    }
}

/// In `group`, which is made if there is none.
fn accept(
    request: ConnectRequest,
    client: Client,
    group: &mut Option<Arc<Group>>,
) -> io::Result<End> {
    request.accept(client, |needs| {
        let group = match group {
            Some(group) => group,
            // With room for a dozen links, as the device may be unable to make more.
            None => {
                let larger = |group: Group| needs.new_group(1, Some(&group));
                group.insert(needs.new_group(1, None).and_then(larger).and_then(larger)?.into())
            }
        };
        Ok((group.clone(), Waker::noop().clone()))
    })
}

fn connect_as(kind: Client, listener: &mut Listener, group: &mut Option<Arc<Group>>) -> (End, End) {
    let (mut server, peer) = (None, (host(), listener.port()).into());
    let secrets = matches!(kind, Client::Upgrading { .. }).then_some(SECRETS);
    let connector = &mut Connector::to_any(&[peer], None, secrets, None).unwrap();
    let (client, said) = drive(connector, listener, |request| {
        let shown = PrivateData::read(request.private_data()).upgrade.map(|it| it.secret);
        assert_eq!(shown, secrets.map(|it| it.token));
        assert_eq!((request.peer().ip(), request.local()), (host(), peer));
        server = Some(accept(request, kind, group).unwrap());
    })
    .unwrap();
    assert_eq!(said.upgrade.is_some(), secrets.is_some());
    (client, server.unwrap())
}

fn connect_to(listener: &mut Listener) -> (End, End) {
    connect_as(Client::Standard, listener, &mut None)
}

/// The two ends of an upgrade.
fn upgrade_in(group: &mut Option<Arc<Group>>) -> (End, End) {
    connect_as(UPGRADING, &mut listen(), group)
}

pub fn connect() -> (End, End) {
    connect_to(&mut listen())
}

link_tests!(connect, #[ignore = "needs an RDMA device"]);

#[test]
#[ignore = "needs an RDMA device"]
fn a_group_names_a_link_for_as_long_as_it_has_messages() {
    for kind in [Client::Standard, UPGRADING] {
        let mut group = None;
        let (mut client, mut server) = connect_as(kind, &mut listen(), &mut group);
        let group = group.unwrap();
        server.set_owner(Arc::new(()));
        assert!(server.ensure_receives(4) >= 4);
        let mut take_when_named = || loop {
            if let Poll::Ready { .. } = group.poll() {
                match server.receive().unwrap() {
                    Some(message) => break message.xid().unwrap().0,
                    None => continue,
                }
            }
            let mut fds = group.descriptors().map(|fd| interest(fd, libc::POLLIN));
            if group.arm() {
                assert!(poll(&mut fds, deadline()).unwrap() > 0, "a message is left unread");
                fds.iter().filter(|it| it.revents != 0).for_each(|it| group.acknowledge(it.fd));
            }
        };
        let mut deliver = |xid: u32| {
            let serial = client.send(&[&xid.to_be_bytes()], true).unwrap();
            finish(&mut client, serial).unwrap();
            // On iWARP a Send may finish before it has arrived.
            std::thread::sleep(Duration::from_millis(100));
        };
        // The group finds the third while the link still holds the second.
        [1, 2].into_iter().for_each(&mut deliver);
        assert_eq!(take_when_named(), 1);
        deliver(3);
        assert!(!group.arm());
        assert_eq!([take_when_named(), take_when_named()], [2, 3]);
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn failures_to_connect_name_their_cause() {
    let mut listener = listen();
    let (open, closed) = (listener.port(), listen().port());
    let mut cause = |peer: SocketAddr| dial(&mut listener, peer, drop).err().unwrap().to_string();
    assert!(cause((host(), open).into()).contains("refused the RDMA connection"));
    assert!(cause((host(), closed).into()).contains("nothing listens for RDMA"));
}

fn write_is_refused(server: &mut End, to: Segment) -> bool {
    server.write(staged(server, &vec![1; to.length as usize]), to).unwrap();
    // On iWARP the work completes all the same, and then the peer ends the link.
    server.send(&[b"reply"], true).is_err() || next(server).is_err()
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_peer_reaches_only_what_is_leased_to_it_now() {
    for case in ["revoked", "foreign", "beyond", "read-only"] {
        let (mut client, mut server) = connect();
        let (mut other_client, mut other_server) = connect();
        let memory = staged(&client, &[0; 20_000]);
        let access = if case == "read-only" { Access::Read } else { Access::Write };
        let lease = client.expose(memory.slice(0..10_000), access).unwrap();
        let segment = lease.segment;
        pass(&mut client, &mut server, b"call");
        pass(&mut other_client, &mut other_server, b"call");
        let refused = match case {
            "revoked" => {
                client.revoke(vec![lease]);
                write_is_refused(&mut server, segment)
            }
            "foreign" => write_is_refused(&mut other_server, segment),
            "beyond" => write_is_refused(&mut server, segment.slice(10_000, 1)),
            _ => write_is_refused(&mut server, segment),
        };
        assert!(refused && memory.view().to_vec() == [0; 20_000], "{case}");
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn memory_offered_for_a_reply_holds_nothing_of_another_peer() {
    let mut clients = [connect(), connect()];
    let mut starts = Vec::new();
    for (client, server) in &mut clients {
        let block = client.memory().stage(50_000).unwrap();
        let lease = client.expose(block.clone(), Access::Write).unwrap();
        assert!(block.view().to_vec() == [0; 50_000]);
        pass(client, server, b"call");
        server.write(staged(server, &[9; 50_000]), lease.segment).unwrap();
        let serial = server.send(&[b"reply"], true).unwrap();
        finish(server, serial).unwrap();
        next(client).unwrap();
        client.revoke(vec![lease]);
        starts.push(block.start());
    }
    assert_eq!(starts[0], starts[1], "the block was not reused");
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_reply_is_one_post_and_buffers_are_reused() {
    let (mut client, mut server) = connect();
    let lease = client.expose(staged(&client, &[0; 16_000]), Access::Write).unwrap();
    pass(&mut client, &mut server, b"call");
    let from = staged(&server, &[1; 8000]);
    let counts =
        || [&stats::POSTS, &stats::WRITES, &stats::SENDS, &stats::REGISTRATIONS].map(|c| c.get());
    let before = counts();
    server.write(from.clone(), lease.segment.slice(0, 8000)).unwrap();
    server.write(from, lease.segment.slice(8000, 8000)).unwrap();
    pass(&mut server, &mut client, b"reply");
    assert_eq!(counts()[..3], [before[0] + 1, before[1] + 2, before[2] + 1]);
    // The first Sends register their buffers, unless an earlier test has left some in this domain.
    let mut registrations_after = |sends| {
        (0..sends).for_each(|_| pass(&mut client, &mut server, &[2; 4096]));
        counts()[3]
    };
    let (first, later) = (registrations_after(100), registrations_after(100));
    assert!(first <= before[3] + 8 && later <= first + 1, "{first} and {later}, from {before:?}");
}

#[test]
#[ignore = "needs an RDMA device"]
fn descriptors_close_on_exec_and_on_drop() {
    let count = || std::fs::read_dir("/proc/self/fd").unwrap().count();
    drop(connect());
    let before = count();
    let ends = connect();
    for fd in ends.0.descriptors().into_iter().chain(ends.1.descriptors()).filter(|&fd| fd >= 0) {
        // SAFETY: the call only asks.
        assert_eq!(unsafe { libc::fcntl(fd, libc::F_GETFD) }, libc::FD_CLOEXEC);
    }
    drop(ends);
    // A window that is still bound would keep the queue pair, and so its channel.
    for aborted in [false, true] {
        let (mut client, mut server) = connect();
        let _lease = client.expose(staged(&client, &[0; 20_000]), Access::Write).unwrap();
        pass(&mut client, &mut server, b"call");
        if aborted {
            client.abort();
        }
    }
    assert_eq!(count(), before);
}

#[test]
#[ignore = "needs an RDMA device"]
fn transfers_that_cannot_be_locked_go_in_pieces() {
    const LEN: usize = 700_001;
    // Room for no piece but a page, and for some.
    for room in [8 << 10, 500 << 10] {
        in_child(|| {
            let (mut client, mut server) = connect();
            let (source, sink) = (staged(&client, &pattern(LEN, 1)), staged(&client, &[0; LEN]));
            let from = client.expose(source, Access::Read).unwrap().segment;
            let to = client.expose(sink.clone(), Access::Write).unwrap().segment;
            pass(&mut client, &mut server, b"call");
            let limit = Some((crate::sys::pinned_memory() + room) as u64);
            let limit = rustix::process::Rlimit { current: limit, maximum: limit };
            rustix::process::setrlimit(rustix::process::Resource::Memlock, limit).unwrap();
            // SAFETY: the call has no preconditions.
            assert_eq!(unsafe { libc::setuid(65534) }, 0);
            let block = server.memory().stage_unexposed(LEN).unwrap();
            let before = stats::READS.get();
            let serial = server.read(&[(block.clone(), from)]).unwrap();
            finish(&mut server, serial).unwrap();
            assert!(block.view().to_vec() == pattern(LEN, 1) && stats::READS.get() > before + 2);
            server.write(block, to).unwrap();
            let serial = server.send(&[&[7; 1000]], false).unwrap();
            finish(&mut server, serial).unwrap();
            assert_eq!(next(&mut client).unwrap(), [7; 1000]);
            assert!(sink.view().to_vec() == pattern(LEN, 1));
        });
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_host_that_lacks_the_proof_is_not_taken_for_the_server() {
    let mut listener = listen();
    let peers = [(host(), listener.port()).into()];
    let mut connector = Connector::to_any(&peers, None, Some(SECRETS), None).unwrap();
    let mut accepted = None;
    let outcome = drive(&mut connector, &mut listener, |request| {
        let client = Client::Upgrading { credits: 4, proof: Token([2; 16]) };
        accepted = accept(request, client, &mut None).ok();
    });
    assert!(outcome.err().unwrap().to_string().contains("is not the server"));
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_listener_survives_giving_up_root() {
    in_child(|| {
        let mut listener = listen();
        // SAFETY: the call has no preconditions.
        assert_eq!(unsafe { libc::setuid(65534) }, 0);
        let (mut client, mut server) = connect_to(&mut listener);
        pass(&mut client, &mut server, b"call");
    });
}

#[test]
#[ignore = "needs an RDMA device"]
fn removing_the_device_ends_its_links() {
    let device = std::env::var("SPARE_DEVICE").expect("SPARE_DEVICE may be deleted");
    let (mut client, mut server) = connect();
    pass(&mut client, &mut server, b"call");
    #[expect(clippy::zombie_processes, reason = "the removal may wait for this process to end")]
    std::process::Command::new("rdma").args(["link", "delete", &device]).spawn().unwrap();
    for end in [&mut client, &mut server] {
        let cause = next(end).unwrap_err().to_string();
        assert!(cause.contains("removed") || cause.contains("closed"), "{cause}");
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_reply_that_invalidates_its_chunk_saves_the_client_that_work() {
    let (mut client, mut server) = connect();
    let counts =
        || [&stats::BINDS, &stats::REMOTE_INVALIDATIONS, &stats::INVALIDATIONS].map(|c| c.get());
    let before = counts();
    for round in 0..3 {
        let lease = client.expose(staged(&client, &[0; 20_000]), Access::Write).unwrap();
        let segment = lease.segment;
        pass(&mut client, &mut server, b"call");
        server.invalidate_remotely(segment.handle);
        pass(&mut server, &mut client, b"reply");
        client.revoke(vec![lease]);
        assert!(round < 2 || write_is_refused(&mut server, segment));
    }
    // A client without windows does not allow it.
    let [binds, remote, local] = std::array::from_fn(|index| counts()[index] - before[index]);
    assert_eq!([remote, local], [binds, 0]);
}
