use std::time::Duration;

use outboxd_connect::{Backend, Socket, Wire};
use outboxd_decoder::pgoutput::Message;
use outboxd_decoder::wire::ServerMessage;
use outboxd_decoder::{Change, Malformed, Sequencer, Transcoder};
use postgres_protocol::message::backend::{COMMAND_COMPLETE_TAG, COPY_DATA_TAG, COPY_DONE_TAG};
use tokio::io::ReadHalf;
use tokio::time::{Instant, sleep, sleep_until, timeout, timeout_at};
use tokio_util::task::AbortOnDropHandle;

use crate::frames::Frames;
use crate::pacing::Pacer;
use crate::window::Window;
use crate::{Error, Feedback};

/// A walsender answers the status timer well within this, unless it is busy with one transaction.
const SILENCE: Duration = Duration::from_secs(4);
/// Only after this long is the walsender looked at, since a link that is merely slow should not be dropped.
const SUSPICIOUS: Duration = Duration::from_secs(16);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);
const UNDEFINED_OBJECT: &str = "42704";

/// A slot's changes. Call [`Stream::poll_change`] until it gives `None`, then [`Stream::fill`].
/// Dropping the stream frees the slot.
pub struct Stream {
    socket: ReadHalf<Socket>,
    frames: Frames,
    transcoder: Option<Transcoder>,
    sequencer: Sequencer,
    pacer: Pacer,
    window: Window,
    last_heard: Instant,
    walsender: Backend,
    /// Ends when the walsender turns out not to be working on anything that it would send.
    watchdog: Option<AbortOnDropHandle<()>>,
    feedback: Feedback,
    reporter: AbortOnDropHandle<Result<(), Error>>,
}

impl Stream {
    pub(crate) fn new(
        Wire { socket, walsender }: Wire,
        frames: Frames,
        round_trip: Duration,
        transcoder: Option<Transcoder>,
    ) -> Self {
        let (pacer, window) = (Pacer::new(round_trip, Window::widest(), Instant::now()), Window::of(&socket));
        let (socket, writer) = tokio::io::split(socket);
        let feedback = Feedback::new();
        let reporter = AbortOnDropHandle::new(tokio::spawn(feedback.clone().report(writer)));
        Self {
            socket,
            frames,
            transcoder,
            sequencer: Sequencer::default(),
            pacer,
            window,
            last_heard: Instant::now(),
            walsender,
            watchdog: None,
            feedback,
            reporter,
        }
    }

    pub fn feedback(&self) -> Feedback {
        self.feedback.clone()
    }

    /// Whether the last event came from a backlog, where throughput matters more than latency.
    pub fn is_behind(&self) -> bool {
        self.pacer.is_behind()
    }

    /// For a stream that is not being read, and so would not notice that its walsender has gone.
    pub fn ensure_open(&self) -> Result<(), Error> {
        self.feedback.ensure_held()?;
        if self.reporter.is_finished() { Err(Error::Closed) } else { Ok(()) }
    }

    /// The next change that is already in the buffer.
    #[inline]
    pub fn poll_change(&mut self) -> Result<Option<Change<'_>>, Error> {
        let frame = loop {
            let Some(frame) = self.frames.next()? else { return Ok(None) };
            match frame.tag {
                COPY_DATA_TAG => break frame,
                COPY_DONE_TAG | COMMAND_COMPLETE_TAG => return Err(Error::Closed),
                _ => self.frames.message(&frame).map_err(name_missing_publication)?,
            };
        };
        let change = match ServerMessage::parse(self.frames.body(&frame))? {
            ServerMessage::XLogData { sent_at, data } => {
                let message = parse(&mut self.transcoder, data)?;
                if let Some(committed_at) = self.sequencer.committed_at() {
                    self.pacer.handle_message(committed_at, sent_at, data.len());
                }
                self.sequencer.handle_message(message)?
            }
            ServerMessage::Keepalive { wal_end, reply_requested } => {
                self.feedback.handle_keepalive(wal_end, reply_requested);
                self.pacer.handle_keepalive();
                self.sequencer.handle_keepalive(wal_end)
            }
        };
        Ok(Some(change))
    }

    /// Waits until there may be more to poll. Cancel safe.
    pub async fn fill(&mut self) -> Result<(), Error> {
        if self.frames.has_next()? {
            return Ok(());
        }
        if let Some(bytes) = self.pacer.window() {
            self.window.fix(bytes);
        }
        if let Some(due) = self.pacer.next_read(self.last_heard) {
            sleep_until(due).await;
        }
        match timeout_at(self.last_heard + SILENCE, self.frames.fill(&mut self.socket)).await {
            Ok(read) => read?,
            Err(_) => self.outlast_silence().await?,
        }
        self.last_heard = Instant::now();
        if self.watchdog.take().is_some() {
            self.feedback.set_silent_since(None);
        }
        self.feedback.ensure_held()
    }

    /// Postgres 14 and 15 say nothing while they skip the rows of a large transaction, such as the refresh
    /// of a materialized view. Reconnecting would only start that transaction again, so we wait.
    async fn outlast_silence(&mut self) -> Result<(), Error> {
        let (walsender, since) = (&self.walsender, self.last_heard);
        let watchdog = self.watchdog.get_or_insert_with(|| {
            self.feedback.set_silent_since(Some(since));
            let walsender = walsender.clone();
            AbortOnDropHandle::new(tokio::spawn(async move {
                sleep_until(since + SUSPICIOUS).await;
                while !walsender.has_fallen_silent().await {
                    sleep(SILENCE).await;
                }
            }))
        });
        tokio::select! {
            biased;
            read = self.frames.fill(&mut self.socket) => read,
            _ = watchdog => {
                self.watchdog = None;
                Err(Error::Silent(Duration::from_secs(since.elapsed().as_secs())))
            }
        }
    }

    /// Sends the last confirmation and waits briefly for the server to free the slot.
    pub async fn close(mut self) {
        self.feedback.close();
        let goodbye = async {
            let _ = (&mut self.reporter).await;
            tokio::io::copy(&mut self.socket, &mut tokio::io::sink()).await
        };
        // The slot's position is only a lower bound, so an unheard goodbye costs nothing.
        let _ = timeout(CLOSE_TIMEOUT, goodbye).await;
    }
}

#[inline]
pub(crate) fn parse<'a>(
    transcoder: &'a mut Option<Transcoder>,
    data: &'a [u8],
) -> Result<Message<'a>, Malformed> {
    Message::parse(transcoder.as_mut().map_or(Ok(data), |it| it.convert(data))?)
}

fn name_missing_publication(error: Error) -> Error {
    match error {
        Error::Server(error) if error.code == UNDEFINED_OBJECT => Error::PublicationMissing(error.message),
        other => other,
    }
}
