//! An endpoint's source. Most are connections, whose calls are compiled into the reactor's loop.

use super::connection::Connection;
use super::{Endpoint, Source};
use std::any::Any;
use std::ops::Deref;
use std::sync::Arc;

pub enum AnySource {
    Connection(Box<Connection>),
    Other(Box<dyn Source>),
}

impl AnySource {
    pub fn new(source: impl Source) -> Self {
        let source: Box<dyn Source> = Box::new(source);
        if !(&*source as &dyn Any).is::<Connection>() {
            return Self::Other(source);
        }
        Self::Connection((source as Box<dyn Any>).downcast().expect("it has just been checked"))
    }

    /// See [`Source::finish`].
    #[inline(always)]
    pub fn finish(&self, endpoint: &Arc<Endpoint>) {
        match self {
            Self::Connection(connection) => connection.finish_call(endpoint),
            Self::Other(source) => source.finish(endpoint),
        }
    }
}

impl Deref for AnySource {
    type Target = dyn Source;

    #[inline]
    fn deref(&self) -> &dyn Source {
        match self {
            Self::Connection(connection) => &**connection,
            Self::Other(source) => &**source,
        }
    }
}
