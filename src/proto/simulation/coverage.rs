//! Counts the schedules that reach each path, so that none is checked only in name.

macro_rules! paths {
    ($($path:ident)*) => {
        #[derive(Clone, Copy, Debug)]
        pub enum Path { $($path),* }

        impl Path {
            pub const ALL: &[Self] = &[$(Self::$path),*];
        }
    };
}

paths! {
    Upgraded UpgradedByName UpgradedAgain NamedTransportLacking QueuedForLink QueuedForLinkInVain
    OfferRefused ConnectNotBegun ConnectFailed ConnectTimedOut AttachFailed

    SteadyCall SteadyPoll

    FenceRaised StreamBesideLink HeldOnStream OneWayOnLink BatchedOnLink Streamed

    WaitedForTurn OverlapByWorkers OverlapByRequest StockRefusal VersionRefusal
    MarkedTakesTurns MarkedOverlaps NoticeOfWorkers NoticeOfNoWorkers
    AnnouncedOnStream AnnouncedOnLink AnnouncementResent
    RanSideBySide StartedBesideWanted StartedBesideTimedOut

    DeferredOnLink DeferredOnStream DeferredOutOfOrder RepliedBeforeDeclining
    ReplyBorrowed ReplyOutgrown ReplyDiverted StoppedWaiting

    TimedOutInQueue TimedOutOnLink TimedOutOnStream TimedOutTaken TimeoutRestarted
    RanAfterTimeout LateReply HandoverTimedOut DeadlineKept QueueFull

    FailedOver Resent ResendLeftOut LinkEndedNotice ReplyResent

    StandardReply StandardDeferred StandardRefused StandardFailed

    ClientBacklogFull ServerBacklogFull ShortOfMemory CreditsCameBack CreditsByNotice
    LeftAtOnce StrandedCallKept

    CallbackOnStream CallbackOnLink CallbackBesideLink StandardCallback CallbackDeferred
    CallbackTimedOut CallbackRefused CallbackResent CallbackResendLeftOut CallbackOutlivedLink
    CallbackOutlivedClient CallInsideCallback CallInsideAwaitedCallback CallbackOfSecondHandle
    CallbackDuplicateLeftOut CallbackFence

    Reconnected StandardReconnected ReconnectFailed NoConnectionInTime WaitedForConnection
    Interrupted RanAgain ResendsExhausted UpgradedAfterReconnection CallbackAfterReconnection
    WentFirst ToldOfFailedAttempt ConnectionRefused LostWhilePreparing NotificationRetried
    SilenceEndedConnection

    HadItsTurn StartedInDrain Drained

    Placed PlacedInSegments StandardPlaced DestinationOutgrown DestinationTakenBack CancelWaited
    ArgumentsRead ArgumentsPlaced ArgumentsLeftUnread ArgumentsResent ArgumentsWithdrawn
}

/// A path counts as reached if this many schedules take it.
const ENOUGH: usize = 3;

pub struct Reached([bool; Path::ALL.len()]);

impl Default for Reached {
    fn default() -> Self {
        Self([false; Path::ALL.len()])
    }
}

impl Reached {
    pub fn note(&mut self, path: Path) {
        self.note_if(true, path);
    }

    pub fn note_if(&mut self, taken: bool, path: Path) {
        self.0[path as usize] |= taken;
    }

    pub fn has(&self, path: Path) -> bool {
        self.0[path as usize]
    }
}

#[derive(Default)]
pub struct Coverage {
    schedules: usize,
    counts: Vec<usize>,
}

impl Coverage {
    pub fn add(&mut self, reached: &Reached) {
        self.schedules += 1;
        self.counts.resize(Path::ALL.len(), 0);
        self.counts.iter_mut().zip(reached.0).for_each(|(count, taken)| *count += taken as usize);
    }

    pub fn has(&self, path: Path) -> bool {
        self.counts[path as usize] > 0
    }

    /// Miri runs too few schedules to reach them.
    pub fn require(&self, paths: &[Path]) {
        let counts: Vec<_> = paths.iter().map(|&path| (path, self.counts[path as usize])).collect();
        println!("{} schedules: {counts:?}", self.schedules);
        let rare: Vec<_> = counts.iter().filter(|(_, count)| *count < ENOUGH).collect();
        assert!(cfg!(miri) || rare.is_empty(), "too few schedules reach {rare:?}");
    }
}
