//! A TCP proxy between loopback ports that cuts, stalls and delays.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex, Weak, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use crate::net::{LOOPBACK, listen, listening};

pub struct Proxy(Arc<Shared>);

struct Shared {
    routes: Vec<Route>,
    kafka: bool,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Clone, Copy)]
struct Route {
    port: u16,
    target: u16,
}

#[derive(Default)]
struct State {
    /// Every connection so far; the index is its number.
    connections: Vec<Weak<Connection>>,
    /// Connections numbered below this forward nothing.
    stalled_below: usize,
    /// So do those with these numbers.
    stalled: Vec<usize>,
    replies_stalled: bool,
    /// A request that holds this text closes its connection.
    cut_at: Option<String>,
    /// A request that holds this text stalls its connection.
    stall_at: Option<String>,
    /// The first piece of each request that a stall holds back.
    held_back: Vec<Vec<u8>>,
    refusing: bool,
    closed: bool,
    delay: Duration,
}

struct Connection {
    client: TcpStream,
    server: TcpStream,
}

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    Request,
    Reply,
}

impl Proxy {
    pub(crate) fn to(port: u16) -> Self {
        Self::start(&[port], false)
    }

    /// One port for each broker. Replies name these ports, so that clients do not go round the proxy.
    pub(crate) fn to_brokers(ports: &[u16]) -> Self {
        Self::start(ports, true)
    }

    fn start(targets: &[u16], kafka: bool) -> Self {
        let listeners: Vec<_> = targets.iter().map(|_| listen()).collect();
        let routes =
            listeners.iter().zip(targets).map(|(&(_, port), &target)| Route { port, target }).collect();
        let shared = Arc::new(Shared { routes, kafka, state: Mutex::default(), changed: Condvar::new() });
        for ((listener, _), &target) in listeners.into_iter().zip(targets) {
            let shared = shared.clone();
            thread::spawn(move || shared.accept(&listener, target));
        }
        Self(shared)
    }

    pub fn port(&self) -> u16 {
        self.0.routes[0].port
    }

    /// `host:port`, or several with commas between them.
    pub fn address(&self) -> String {
        self.0.routes.iter().map(|route| format!("{LOOPBACK}:{}", route.port)).collect::<Vec<_>>().join(",")
    }

    /// Closes the open connections. New ones work.
    pub fn cut(&self) {
        self.change(|state| state.connections.iter().filter_map(Weak::upgrade).for_each(|open| open.close()));
    }

    /// Closes the open connections, and new ones too until `resume`.
    pub fn refuse(&self) {
        self.change(|state| state.refusing = true);
        self.cut();
    }

    /// Forwards nothing, not even a close, until `resume`.
    pub fn stall(&self) {
        self.change(|state| state.stalled_below = usize::MAX);
    }

    /// Stalls the open connections, as a firewall that has forgotten them does. New ones work.
    pub fn stall_open(&self) {
        self.change(|state| state.stalled_below = state.connections.len());
    }

    /// Stalls the one open connection that the server sees as coming from this port.
    pub fn stall_one(&self, client_port: u16) {
        self.change(|state| {
            let is_it = |connection: &Weak<Connection>| {
                connection.upgrade().is_some_and(|open| {
                    open.server.local_addr().is_ok_and(|address| address.port() == client_port)
                })
            };
            state.stalled.extend(state.connections.iter().position(is_it));
        });
    }

    /// Until `resume`, closes each connection at its first request that holds this text.
    pub fn cut_at(&self, text: &str) {
        self.change(|state| state.cut_at = Some(text.to_owned()));
    }

    /// Until `resume`, stalls each connection at its first request that holds this text.
    pub fn stall_at(&self, text: &str) {
        self.change(|state| state.stall_at = Some(text.to_owned()));
    }

    /// Whether a stall has held back a request that holds this text.
    pub fn is_holding_back(&self, text: &str) -> bool {
        self.0.state.lock().unwrap().held_back.iter().any(|bytes| holds(bytes, text))
    }

    /// Requests arrive, but their answers do not, until `resume`.
    pub fn stall_replies(&self) {
        self.change(|state| state.replies_stalled = true);
    }

    /// Ends refusing and stalling. What was held back is delivered.
    pub fn resume(&self) {
        self.change(State::resume);
    }

    /// As `resume` and then `stall_at`, with no request between them.
    pub fn resume_until(&self, text: &str) {
        self.change(|state| {
            state.resume();
            state.stall_at = Some(text.to_owned());
        });
    }

    /// Adds this much to every round trip, half in each direction.
    pub fn delay(&self, round_trip: Duration) {
        self.change(|state| state.delay = round_trip / 2);
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.0.state.lock().unwrap());
        self.0.changed.notify_all();
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.change(|state| state.closed = true);
        self.cut();
        self.resume();
        for route in &self.0.routes {
            // Wakes the thread that waits in `accept`.
            listening(route.port);
        }
    }
}

fn holds(bytes: &[u8], text: &str) -> bool {
    memchr::memmem::find(bytes, text.as_bytes()).is_some()
}

impl State {
    fn resume(&mut self) {
        (self.refusing, self.stalled_below, self.replies_stalled) = (false, 0, false);
        (self.stalled, self.held_back, self.cut_at, self.stall_at) = Default::default();
    }

    fn is_stalled(&self, number: usize) -> bool {
        number < self.stalled_below || self.stalled.contains(&number)
    }
}

impl Connection {
    fn close(&self) {
        let _ = self.client.shutdown(Shutdown::Both);
        let _ = self.server.shutdown(Shutdown::Both);
    }
}

impl Shared {
    fn accept(self: Arc<Self>, listener: &TcpListener, target: u16) {
        for client in listener.incoming().flatten() {
            let mut state = self.state.lock().unwrap();
            if state.closed {
                return;
            }
            if state.refusing {
                continue;
            }
            let Ok(server) = TcpStream::connect((LOOPBACK, target)) else { continue };
            let _ = (client.set_nodelay(true), server.set_nodelay(true));
            let (connection, number) = (Arc::new(Connection { client, server }), state.connections.len());
            state.connections.push(Arc::downgrade(&connection));
            for direction in [Direction::Request, Direction::Reply] {
                let (shared, connection) = (self.clone(), connection.clone());
                thread::spawn(move || shared.forward(&connection, number, direction));
            }
        }
    }

    /// Reads on one thread and writes on another, so that a delay does not limit throughput.
    fn forward(&self, connection: &Connection, number: usize, direction: Direction) {
        let (mut from, mut to) = match direction {
            Direction::Request => (&connection.client, &connection.server),
            Direction::Reply => (&connection.server, &connection.client),
        };
        let (in_transit, arrivals) = mpsc::sync_channel(64);
        thread::scope(|scope| {
            scope.spawn(move || {
                let mut buffer = vec![0; 64 * 1024];
                while let Ok(bytes) = self.receive(&mut from, &mut buffer, direction) {
                    if bytes.is_empty() || in_transit.send((Instant::now(), bytes)).is_err() {
                        break;
                    }
                }
            });
            for (received, bytes) in arrivals {
                if direction == Direction::Request && !self.admit(number, &bytes) {
                    break;
                }
                let due = received + self.wait_while_stalled(number, direction);
                thread::sleep(due.saturating_duration_since(Instant::now()));
                if to.write_all(&bytes).is_err() {
                    break;
                }
            }
            self.wait_while_stalled(number, direction);
            connection.close();
        });
    }

    /// `false` if the request closes its connection.
    fn admit(&self, number: usize, request: &[u8]) -> bool {
        let mut state = self.state.lock().unwrap();
        if state.stall_at.as_ref().is_some_and(|text| holds(request, text)) {
            state.stalled.push(number);
        }
        if state.is_stalled(number) {
            state.held_back.push(request.to_vec());
        }
        !state.cut_at.as_ref().is_some_and(|text| holds(request, text))
    }

    /// Returns the delay in force.
    fn wait_while_stalled(&self, number: usize, direction: Direction) -> Duration {
        let stalled = |state: &mut State| {
            state.is_stalled(number) || (state.replies_stalled && direction == Direction::Reply)
        };
        self.changed.wait_while(self.state.lock().unwrap(), stalled).unwrap().delay
    }

    fn receive(&self, from: &mut impl Read, buffer: &mut [u8], direction: Direction) -> io::Result<Vec<u8>> {
        if !(self.kafka && direction == Direction::Reply) {
            return from.read(buffer).map(|length| buffer[..length].to_vec());
        }
        let mut length = [0; 4];
        from.read_exact(&mut length)?;
        let mut frame = length.to_vec();
        from.take(u32::from_be_bytes(length).into()).read_to_end(&mut frame)?;
        // Every Kafka reply that names a broker has its host and then its port in 32 bits.
        let endpoint = |port: u16| [LOOPBACK.as_bytes(), &u32::from(port).to_be_bytes()].concat();
        for route in &self.routes {
            let (real, ours) = (endpoint(route.target), endpoint(route.port));
            while let Some(at) = memchr::memmem::find(&frame, &real) {
                frame[at..at + ours.len()].copy_from_slice(&ours);
            }
        }
        Ok(frame)
    }
}
