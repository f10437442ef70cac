//! A handle's channel. Most are connections, whose calls are compiled as one function.

use super::{Channel, SharedConnection};
use std::any::Any;
use std::ops::Deref;

pub enum AnyChannel {
    Connection(SharedConnection),
    Other(Box<dyn Channel>),
}

impl From<Box<dyn Channel>> for AnyChannel {
    fn from(channel: Box<dyn Channel>) -> Self {
        if !(&*channel as &dyn Any).is::<SharedConnection>() {
            return Self::Other(channel);
        }
        Self::Connection(*(channel as Box<dyn Any>).downcast().expect("it has just been checked"))
    }
}

impl Deref for AnyChannel {
    type Target = dyn Channel;

    #[inline]
    fn deref(&self) -> &dyn Channel {
        match self {
            Self::Connection(connection) => connection,
            Self::Other(channel) => &**channel,
        }
    }
}
