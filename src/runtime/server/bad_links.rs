//! Clients that misbehave on a link, against the server that ctest/support/bad-links.sh starts.
//! It runs one handler at a time, and must go on serving others.

use crate::config::{Transport, Waiver, config};
use crate::direct::peer_socket;
use crate::fabric::tests::{End, deadline, next};
use crate::fabric::{Access, shm, verbs};
use crate::sys::{interest, poll};
use crate::wire::control::{ControlCall, Notice, Token};
use crate::wire::rpc::{self, CallHeader, Procedure, Xid};
use crate::wire::rpcrdma::{Header, Kind, ReadSegment, Segment};
use crate::wire::upgrade::{Answer, Listener, Offer, Question};
use crate::wire::{Reader, Writer};
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::fd::{AsFd, AsRawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net;
use std::time::Duration;

// Procedures of ctest/tools/ledger.c.
const NULL: u32 = 0;
const GET: u32 = 3;
const GET_LENT: u32 = 8;

fn setting<T: std::str::FromStr>(name: &str) -> T {
    std::env::var(name).ok().and_then(|text| text.parse().ok()).expect(name)
}

fn on_shm() -> bool {
    config().transport == Some(Transport::Shm)
}

fn server_kibibytes() -> usize {
    let status = std::fs::read_to_string(format!("/proc/{}/status", setting::<u32>("SERVER_PID")));
    status
        .unwrap()
        .split_whitespace()
        .skip_while(|word| *word != "VmRSS:")
        .nth(1)
        .unwrap()
        .parse()
        .unwrap()
}

fn call(xid: u32, number: u32, argument: u32) -> Writer {
    let (mut call, procedure) =
        (Writer::default(), Procedure { program: 0x2000_0099, version: 1, number });
    call.words(CallHeader { xid: Xid(xid), procedure }.words()).words([0, 0, 0, 0, argument]);
    call
}

struct Stream(TcpStream);

impl Stream {
    fn new() -> Self {
        let stream = TcpStream::connect(setting::<SocketAddr>("SERVER")).unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
        Self(stream)
    }

    fn record(&mut self) -> Vec<u8> {
        let mut mark = [0; 4];
        self.0.read_exact(&mut mark).unwrap();
        let mut record = vec![0; u32::from_be_bytes(mark) as usize & !(1 << 31)];
        self.0.read_exact(&mut record).unwrap();
        record
    }

    fn ask(&mut self, call: &Writer) -> Vec<u8> {
        let mark = (call.bytes().len() as u32 | 1 << 31).to_be_bytes();
        self.0.write_all(&[&mark, call.bytes()].concat()).unwrap();
        std::iter::repeat_with(|| self.record())
            .find(|reply| Notice::read(reply).is_none())
            .unwrap()
    }

    fn is_served(&mut self) -> bool {
        rpc::accept_status(&mut Reader::new(&self.ask(&call(1, NULL, 0)))) == Ok(Some(rpc::SUCCESS))
    }

    /// Asks for a link, as a client that sees itself at `client`.
    fn ask_as(&mut self, client: SocketAddr) -> Result<Offer, String> {
        let (fabric, waiver) = (config().transport.unwrap(), Waiver::Any);
        let addresses = Some([client, self.0.peer_addr().unwrap()]);
        let request = ControlCall::Upgrade(Question::plain(fabric, addresses, waiver).into());
        Answer::read(&self.ask(&request.write(Xid(1)))).unwrap().offer
    }

    fn offer(&mut self) -> Offer {
        self.ask_as(self.0.local_addr().unwrap()).unwrap()
    }

    fn await_ended(&mut self) {
        while !matches!(Notice::read(&self.record()), Some(Notice::LinkEnded(_))) {}
    }
}

fn take_up(stream: &Stream, offer: &Offer) -> io::Result<End> {
    let wait = |fd| assert!(poll(&mut [interest(fd, libc::POLLIN)], deadline()).unwrap() > 0);
    let (proof, port) = match &offer.listener {
        Listener::Rdma { proof, port, .. } => (*proof, port.unwrap()),
        Listener::Shm(name, proof) => {
            let socket = peer_socket::name(stream.0.as_raw_fd())?;
            let mut connector =
                shm::Connector::start(name, [offer.token, *proof], Some(socket.as_fd()))?;
            wait(connector.descriptor());
            return connector.advance().map(Option::unwrap);
        }
        Listener::Rsocket(_) => unreachable!(),
    };
    let peer = (setting::<SocketAddr>("SERVER").ip(), port).into();
    let secrets = verbs::Secrets { token: offer.token, proof };
    let mut connector = verbs::Connector::to_any(&[peer], None, Some(secrets), None)?;
    loop {
        if connector.timer().is_none() {
            wait(connector.descriptors().next().unwrap());
        }
        if let Some(connected) = connector.advance()? {
            return Ok(connected.link);
        }
    }
}

fn upgraded() -> (Stream, End) {
    let mut stream = Stream::new();
    let offer = stream.offer();
    let link = take_up(&stream, &offer).unwrap();
    (stream, link)
}

fn framed(header: Header, call: &Writer) -> Vec<u8> {
    let mut send = Writer::default();
    header.write(&mut send);
    send.raw(call.bytes()).bytes().to_vec()
}

fn header(xid: u32, kind: Kind) -> Header {
    Header::new(Xid(xid), 32, kind)
}

fn exchange(link: &mut End, send: &[u8]) -> io::Result<Kind> {
    link.send(&[send], false)?;
    Ok(Header::read(&mut Reader::new(&next(link)?)).unwrap().kind)
}

fn reply_chunk(link: &mut End, len: usize) -> Option<Vec<Segment>> {
    let span = link.memory().stage(len).unwrap();
    Some(vec![link.expose(span, Access::Write).unwrap().segment])
}

#[test]
#[ignore = "needs a server"]
fn a_malformed_send_costs_the_link_alone() {
    let reading = |kind, position, length, offset| {
        let target = Segment { handle: 1, length, offset };
        let reads = vec![ReadSegment { position, target }];
        framed(Header { reads, ..header(1, kind) }, &call(1, NULL, 0))
    };
    let words = |words: &[u32]| words.iter().flat_map(|word| word.to_be_bytes()).collect();
    let sends: [Vec<u8>; _] = [
        vec![1, 2, 3],
        crate::fabric::tests::pattern(8192, 0),
        words(&[1, 1, 1, 99]),
        words(&[1, 1, 1, 0, 0, 1, u32::MAX]),
        words(&[1, 1, 1, 1, 0, 0, 0]),
        framed(header(1, Kind::Fetch), &Writer::default()),
        reading(Kind::Msg, 0, 4, 1 << 20),
        reading(Kind::Msg, 41, 4, 1 << 20),
        reading(Kind::Msg, 4000, 4, 1 << 20),
        reading(Kind::Piece, 0, u32::MAX, 1 << 20),
        reading(Kind::NoMsg, 0, 100, u64::MAX - 50),
        reading(Kind::NoMsg, 0, 100, 0),
    ];
    for (index, send) in sends.iter().enumerate() {
        let (mut stream, mut link) = upgraded();
        assert!(exchange(&mut link, send).is_err(), "send {index}");
        assert!(stream.is_served());
    }
}

#[test]
#[ignore = "needs a server"]
fn a_token_works_once_and_only_while_its_offer_stands() {
    let mut stream = Stream::new();
    let offer = stream.offer();
    assert!(take_up(&stream, &Offer { token: Token([0; 16]), ..offer.clone() }).is_err());
    let mut link = take_up(&stream, &offer).unwrap();
    assert!(take_up(&stream, &offer).is_err());
    let ping = framed(header(1, Kind::Msg), &call(1, NULL, 0));
    assert_eq!(exchange(&mut link, &ping).unwrap(), Kind::Msg);

    let (superseded, orphaned) = (stream.offer(), stream.offer());
    assert!(take_up(&stream, &superseded).is_err());
    stream.0.shutdown(std::net::Shutdown::Both).unwrap();
    assert!(next(&mut link).is_err());
    assert!(Stream::new().is_served());
    assert!(take_up(&stream, &orphaned).is_err());
}

#[test]
#[ignore = "needs a server"]
fn strangers_that_show_no_token_keep_nobody_out() {
    let mut stream = Stream::new();
    let offer = stream.offer();
    let Listener::Shm(name, _) = &offer.listener else { panic!("this is for shared memory") };
    let address = net::SocketAddr::from_abstract_name(name).unwrap();
    let _strangers = [(); 300].map(|()| net::UnixStream::connect_addr(&address).unwrap());
    let _link = take_up(&stream, &offer).unwrap();
    let descriptors = std::fs::read_dir(format!("/proc/{}/fd", setting::<u32>("SERVER_PID")));
    assert!(descriptors.unwrap().count() < 100);
}

/// As a client behind a gateway, which has learnt the gateway's port.
#[test]
#[ignore = "needs a server"]
fn strangers_that_have_the_token_but_not_the_socket_get_no_shared_memory() {
    let (mut gateway, own) = (Stream::new(), Stream::new());
    let refusal = take_up(&own, &gateway.offer()).err().unwrap().to_string();
    assert!(refusal.contains("does not hold the socket's other end"), "{refusal}");
    let Offer { token, listener: Listener::Shm(name, proof), .. } = gateway.offer() else {
        panic!()
    };
    let mut connector = shm::Connector::start(&name, [token, proof], None).unwrap();
    assert!(poll(&mut [interest(connector.descriptor(), libc::POLLIN)], deadline()).unwrap() > 0);
    assert!(connector.advance().is_err() && gateway.is_served());
}

/// Its name sorts last, since it costs this host its RDMA links to the server.
#[test]
#[ignore = "needs a server"]
fn wrong_ports_are_refused_for_good_and_then_penalised() {
    let (mut earlier, _link) = upgraded();
    for _ in 0..3 {
        let mut stream = Stream::new();
        let right = stream.0.local_addr().unwrap();
        let refusal = stream.ask_as((right.ip(), right.port() ^ 1).into()).unwrap_err();
        assert!(refusal.contains("other addresses") && !refusal.contains(char::is_numeric));
        assert!(stream.ask_as(right) == Err(refusal) && stream.is_served());
    }
    let mut later = Stream::new();
    assert_eq!(later.ask_as(later.0.local_addr().unwrap()).is_ok(), on_shm());
    earlier.offer();
}

#[test]
#[ignore = "needs a server"]
fn calls_beyond_the_credits_end_the_link() {
    let (mut stream, mut link) = upgraded();
    // Each reply is held for a fetch that never comes, and so keeps its credit.
    let get = |xid| framed(header(xid, Kind::Msg), &call(xid, GET, 10_000));
    assert_eq!((0..100).take_while(|&xid| exchange(&mut link, &get(xid)).is_ok()).count(), 32);
    stream.await_ended();
    assert!(stream.is_served());
}

#[test]
#[ignore = "needs a server"]
fn replies_that_are_not_fetched_take_bounded_memory() {
    let ((_stream, mut link), before) = (upgraded(), server_kibibytes());
    let get = |xid| framed(header(xid, Kind::Msg), &call(xid, GET, 12 << 20));
    let mut xids = 0..32;
    while let Kind::Outgrown(_) = exchange(&mut link, &get(xids.next().unwrap())).unwrap() {}
    xids.take(20).for_each(|xid| _ = link.send(&[&get(xid)], false).unwrap());
    assert!((0..40).all(|_| Stream::new().is_served()));
    assert!(server_kibibytes() < before + (128 << 10));
}

/// A stranger need write no byte of it, since the file is sparse.
#[test]
#[ignore = "needs a server"]
fn strangers_that_only_claim_long_items_take_bounded_memory() {
    let before = server_kibibytes();
    let mut links = [(); 12].map(|()| upgraded());
    for (index, (_, link)) in links.iter_mut().enumerate() {
        shm::tests::claim_item(&*link.memory(), [255 << 20, 12 << 20][index % 2]);
    }
    for _ in 0..20 {
        assert!(Stream::new().is_served());
        std::thread::sleep(Duration::from_millis(10));
    }
    // The budget, and nothing else to speak of.
    assert!(server_kibibytes() < before + (52 << 10));
}

#[test]
#[ignore = "needs a server"]
fn pieces_without_an_end_take_bounded_memory() {
    let ((_stream, mut link), before) = (upgraded(), server_kibibytes());
    let (span, start) = (link.memory().stage(1 << 19).unwrap(), call(1, NULL, 0));
    span.write(0, start.bytes());
    let reads =
        vec![ReadSegment { position: 0, target: link.expose(span, Access::Read).unwrap().segment }];
    let piece = framed(Header { reads, ..header(1, Kind::Piece) }, &Writer::default());
    for _ in 0..160 {
        assert_eq!(exchange(&mut link, &piece).unwrap(), Kind::Taken);
    }
    assert!(server_kibibytes() < before + (24 << 10) && Stream::new().is_served());
}

#[test]
#[ignore = "needs a server"]
fn a_reply_that_is_fetched_word_by_word_does_not_hold_the_handler() {
    let (_stream, mut link) = upgraded();
    let reply = reply_chunk(&mut link, 4);
    let fetch = framed(Header { reply, ..header(1, Kind::Fetch) }, &Writer::default());
    exchange(&mut link, &framed(header(1, Kind::Msg), &call(1, GET, 1 << 20))).unwrap();
    let other = std::thread::spawn(|| Stream::new().is_served());
    while !other.is_finished() {
        assert_eq!(exchange(&mut link, &fetch).unwrap(), Kind::NoMsg);
        std::thread::sleep(Duration::from_millis(5));
    }
    assert!(other.join().unwrap());
}

#[test]
#[ignore = "needs a server"]
fn a_client_that_posts_no_receives_loses_its_link() {
    for procedure in [NULL, GET_LENT] {
        let (mut stream, mut link) = upgraded();
        let reply = reply_chunk(&mut link, 20_000);
        for xid in 0..if procedure == NULL { 200 } else { 6 } {
            let header = Header { reply: reply.clone(), ..header(xid, Kind::Msg) };
            let _ = link.send(&[&framed(header, &call(xid, procedure, 10_000))], false);
            assert!(xid % 4 > 0 || Stream::new().is_served());
        }
        stream.await_ended();
        assert!(stream.is_served());
    }
}
