//! A host of its own for Postgres, since no production database is reached over loopback.
//!
//! The host is a network namespace with two links to ours. One is a veth pair. The other is a pair of TUN devices
//! between which this process carries each packet after a delay. Unlike a proxy, that leaves TCP's windows to the
//! two ends, as a long link does.

use std::process::Command;
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use outboxd_tests::{Process, Scratch};
use tun_rs::{DeviceBuilder, SyncDevice};

/// With offloading, a device hands over up to 64 KiB at once, and a header.
const LARGEST_PACKET: usize = 1 << 17;

pub(crate) struct Network {
    /// The namespace and its devices last as long as this process.
    holder: Process,
    /// The first three bytes of each address, from the range that is set aside for benchmarks.
    subnet: String,
    one_way_delay: Arc<Mutex<Duration>>,
}

impl Network {
    /// It takes root, or the capabilities to administer the network.
    pub(crate) fn create() -> Result<Self> {
        let mut unshare = Command::new("unshare");
        run(Command::new("unshare").args(["--net", "true"]))?;
        unshare.args(["--net", "sh", "-c", "echo ready >&2; exec sleep infinity"]);
        let mut holder = Process::spawn("namespace", &unshare, &Scratch::default());
        holder.wait_for_log("ready");
        let (pid, subnet) = (holder.pid(), format!("198.18.{}", fastrand::u8(..)));
        let network = Self { holder, subnet, one_way_delay: Arc::default() };

        let [veth, far_veth, tun, far_tun] = ["v", "w", "t", "u"].map(|kind| format!("obx{kind}{pid}"));
        ip(None, &format!("link add {veth} type veth peer name {far_veth}"))?;
        let open = |name: &str| DeviceBuilder::new().name(name).offload(true).build_sync().map(Arc::new);
        let (near, far) = (open(&tun)?, open(&far_tun)?);
        for (device, host, namespace) in
            [(veth, 1, None), (far_veth, 2, Some(pid)), (tun, 5, None), (far_tun, 6, Some(pid))]
        {
            namespace.map(|pid| ip(None, &format!("link set {device} netns {pid}"))).transpose()?;
            ip(namespace, &format!("address add {}.{host}/30 dev {device}", network.subnet))?;
            ip(namespace, &format!("link set {device} mtu 1500 txqueuelen 10000 up"))?;
        }
        // Postgres 14 talks to its statistics collector over loopback.
        ip(Some(pid), "link set lo up")?;
        network.carry(near.clone(), far.clone());
        network.carry(far, near);
        Ok(network)
    }

    /// A process in the namespace.
    pub(crate) fn pid(&self) -> u32 {
        self.holder.pid()
    }

    /// The host's address on a link with this much more round trip. There is only one such link at a time.
    pub(crate) fn address(&self, round_trip: Duration) -> String {
        *self.one_way_delay.lock().unwrap() = round_trip / 2;
        format!("{}.{}", self.subnet, if round_trip.is_zero() { 2 } else { 6 })
    }

    /// Reads on one thread and writes on another, so that the delay does not limit the rate.
    fn carry(&self, from: Arc<SyncDevice>, to: Arc<SyncDevice>) {
        let ((in_transit, arrivals), delay) = (mpsc::channel(), self.one_way_delay.clone());
        thread::spawn(move || {
            let mut buffer = vec![0; LARGEST_PACKET];
            while let Ok(length) = from.recv(&mut buffer) {
                let due = Instant::now() + *delay.lock().unwrap();
                let _ = in_transit.send((due, buffer[..length].to_vec()));
            }
        });
        thread::spawn(move || {
            for (due, packet) in arrivals {
                thread::sleep(due.saturating_duration_since(Instant::now()));
                // A packet that the device refuses is lost, as on any link.
                let _ = to.send(&packet);
            }
        });
    }
}

/// Runs `ip` here, or in the namespace of a process.
fn ip(namespace: Option<u32>, arguments: &str) -> Result<()> {
    let target = namespace.unwrap_or_else(std::process::id).to_string();
    run(Command::new("nsenter").args(["--net", "--target", &target, "ip"]).args(arguments.split(' ')))
}

fn run(command: &mut Command) -> Result<()> {
    let output = command.output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(())
}
