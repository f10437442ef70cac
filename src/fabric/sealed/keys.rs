//! The keys of one direction of a sealed link, and the nonces that are used with them.

use ring::aead::{self, Aad, LessSafeKey, NONCE_LEN, Nonce, Tag, UnboundKey};
use ring::hkdf::{HKDF_SHA256, KeyType, Prk};
use std::io;
use std::sync::Arc;

pub const TAG: usize = aead::MAX_TAG_LEN;
/// A key is renewed when it has had this much use. A Send counts once, and one with pieces as 1,024 more.
/// So a key seals less than 2^35 bytes, where RFC 8446, section 5.5, allows AES-GCM 2^38.
const MOST_USE: u32 = if cfg!(test) { 4 << 10 } else { 1 << 20 };
const USE_OF_PIECES: u32 = 1 << 10;

struct Length(usize);

impl KeyType for Length {
    fn len(&self) -> usize {
        self.0
    }
}

fn expand(secret: &[u8; 32], label: &[u8], to: &mut [u8]) {
    let (secret, info) = (Prk::new_less_safe(HKDF_SHA256, secret), [label]);
    secret
        .expand(&info, Length(to.len()))
        .and_then(|it| it.fill(to))
        .expect("one block is asked for");
}

pub struct Key {
    key: LessSafeKey,
    iv: [u8; NONCE_LEN],
}

/// Names what is sealed: a Send by its number, and a piece of bulk data by its Send and a count from 1.
#[derive(Clone, Copy)]
pub struct Position {
    pub send: u64,
    pub piece: u32,
}

impl Key {
    fn of(algorithm: &'static aead::Algorithm, secret: &[u8; 32]) -> Arc<Self> {
        let (mut key, mut iv) = ([0; 32], [0; NONCE_LEN]);
        let key = &mut key[..algorithm.key_len()];
        expand(secret, b"rdmarpc key", key);
        expand(secret, b"rdmarpc iv", &mut iv);
        Self {
            key: LessSafeKey::new(UnboundKey::new(algorithm, key).expect("it has the length")),
            iv,
        }
        .into()
    }

    #[inline(always)]
    fn nonce(&self, Position { send, piece }: Position) -> Nonce {
        let mut nonce = [0; NONCE_LEN];
        nonce[..4].copy_from_slice(&piece.to_be_bytes());
        nonce[4..].copy_from_slice(&send.to_be_bytes());
        Nonce::assume_unique_for_key(std::array::from_fn(|index| nonce[index] ^ self.iv[index]))
    }

    /// Seals all of `bytes` but the last [`TAG`], which become the tag. No `position` may be used twice.
    #[inline(always)]
    pub fn seal(&self, position: Position, bytes: &mut [u8]) {
        let (text, tag) = bytes.split_last_chunk_mut::<TAG>().expect("there is room for the tag");
        let made = self.key.seal_in_place_separate_tag(self.nonce(position), Aad::empty(), text);
        tag.copy_from_slice(made.expect("no message is too long for the AEAD").as_ref());
    }

    #[inline(always)]
    pub fn open(&self, position: Position, text: &mut [u8], tag: [u8; TAG]) -> io::Result<()> {
        let opened = self.key.open_in_place_separate_tag(
            self.nonce(position),
            Aad::empty(),
            Tag::from(tag),
            text,
            0..,
        );
        opened.map(drop).map_err(|_| forged())
    }
}

#[cold]
pub fn forged() -> io::Error {
    io::Error::new(
        io::ErrorKind::InvalidData,
        "a sealed message has been changed, replayed or lost",
    )
}

pub struct Keys {
    algorithm: &'static aead::Algorithm,
    secret: [u8; 32],
    pub key: Arc<Key>,
    used: u32,
    /// How many Sends there have been.
    pub sends: u64,
}

impl Keys {
    pub fn new(algorithm: &'static aead::Algorithm, secret: [u8; 32]) -> Self {
        Self { algorithm, secret, key: Key::of(algorithm, &secret), used: 0, sends: 0 }
    }

    /// The position of a `piece` of the next Send, or with 0, of that itself.
    #[inline(always)]
    pub fn position(&self, piece: u32) -> Position {
        Position { send: self.sends, piece }
    }

    /// Both ends count alike, and so renew the key at the same Send.
    #[inline(always)]
    pub fn note_send(&mut self, pieces: u32) {
        (self.sends, self.used) =
            (self.sends + 1, self.used + 1 + USE_OF_PIECES * u32::from(pieces > 0));
        if self.used >= MOST_USE {
            self.renew();
        }
    }

    #[cold]
    fn renew(&mut self) {
        expand(&{ self.secret }, b"rdmarpc next", &mut self.secret);
        (self.key, self.used) = (Key::of(self.algorithm, &self.secret), 0);
    }
}
