use super::*;
use crate::pool::Heap;
use crate::wire::Writer;
use crate::wire::rpc::{CallHeader, Xid, accepted};

fn message(bytes: &[u8]) -> Message {
    Heap::copy_of(bytes).unwrap().into()
}

fn binding(procedure: Procedure, credential: [u32; 6]) -> Option<Binding> {
    let mut call = Writer::default();
    call.words(CallHeader { xid: Xid(1), procedure }.words()).words(credential);
    Binding::of(&message(call.bytes()))
}

/// The items of a reply with `results`. No shorter part of it may yield an item that it lacks.
fn items(procedure: Procedure, results: impl Fn(&mut Writer) -> &mut Writer) -> Vec<String> {
    let (binding, mut reply) = (binding(procedure, [0; 6]).unwrap(), accepted(Xid(1), 0));
    let bytes = results(&mut reply).bytes();
    for len in 0..bytes.len() {
        assert!(binding.items(&message(&bytes[..len])).iter().all(|item| item.end <= len));
    }
    let found = binding.items(&message(bytes)).into_iter();
    found.map(|item| String::from_utf8_lossy(&bytes[item]).into_owned()).collect()
}

fn nfs(version: u32, number: u32) -> Procedure {
    Procedure { program: nfs::PROGRAM, version, number }
}

#[test]
fn version_3_reads_and_links_are_found_with_or_without_attributes() {
    assert_eq!(items(nfs(3, 6), |r| r.words([0, 0, 5, 1]).opaque(b"hello")), ["hello"]);
    assert_eq!(items(nfs(3, 6), |r| r.words([0, 1]).words([9; 23]).opaque(b"abc")), ["abc"]);
    assert_eq!(items(nfs(3, 5), |r| r.words([0, 1]).words([9; 21]).opaque(b"to")), ["to"]);
    assert!(items(nfs(3, 6), |r| r.words([70, 1]).words([0; 21])).is_empty());
    assert!(items(nfs(3, 16), |r| r.words([0; 30])).is_empty());
}

#[test]
fn a_compound_gives_its_reads_in_order_until_one_fails() {
    let found = items(nfs(4, 1), |r| {
        r.words([5]).opaque(b"tag").words([7]);
        r.words([53, 0]).words([9; 9]).words([22, 0]);
        r.words([18, 0]).words([9; 10]).words([1, 9, 2]).words([9; 11]).opaque(b"OWNER@");
        r.words([25, 0, 1]).opaque(b"first");
        r.words([9, 0, 2, 9, 9]).opaque(b"attributes");
        r.words([27, 0]).opaque(b"second").words([25, 5])
    });
    assert_eq!(found, ["first", "second"]);
}

#[test]
fn wrapped_results_are_not_reduced() {
    assert!(binding(nfs(3, 6), [RPCSEC_GSS, 20, 1, 0, 7, GSS_SERVICE_NONE]).is_some());
    assert!(binding(nfs(3, 6), [RPCSEC_GSS, 20, 1, 0, 7, 2]).is_none());
}

#[test]
fn other_programs_declare_their_items() {
    let procedure = Procedure { program: 0x2000_0123, version: 1, number: 2 };
    assert!(binding(procedure, [0; 6]).is_none());
    declare(procedure, &[4, 8]);
    let found = items(procedure, |r| r.words([0]).opaque(b"one").words([7, 7]).opaque(b"other"));
    assert_eq!(found, ["one", "other"]);
    assert!(items(procedure, |r| r.words([2])).is_empty());
}
