//! The package, and as much of the container set-ups as runs without containers.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use outboxd_tests::*;

fn read(path: &str) -> String {
    fs::read_to_string(repository().join(path)).unwrap()
}

/// A shipped configuration, on the fixture's servers and a loopback port.
fn shipped(f: &Fixture, path: &str, port: u16) -> Config {
    Config::parse(&read(path).replace("0.0.0.0:9464", &format!("127.0.0.1:{port}")), &f.dir)
        .env("DATABASE_URL", &f.db.url())
        .env("KAFKA_BROKERS", &f.kafka.brokers())
}

#[test]
fn the_debian_package_holds_a_working_binary_its_unit_and_its_manual() {
    let dir = Scratch::default();
    let run = |command: &mut Command| Process::spawn("package", command, &dir).wait().success();
    let mut script = Command::new(repository().join("scripts/package"));
    let package = run(script.arg("out").env("OUTBOXD_BIN", outboxd_binary())).stdout;
    run(Command::new("dpkg-deb").args(["--field", package.trim_end(), "Depends"])).says("libssl");
    run(Command::new("dpkg-deb").args(["--extract", package.trim_end(), "root"]));

    let root = dir.path().join("root");
    run(Command::new(root.join("usr/bin/outboxd")).arg("--version")).says(env!("CARGO_PKG_VERSION"));
    run(Command::new("zcat").arg(root.join("usr/share/man/man1/outboxd.1.gz"))).says(r"outboxd\-run(1)");
    let complete = "source root/usr/share/bash-completion/completions/outboxd.bash
                    COMP_WORDS=(outboxd ru) COMP_CWORD=1; _outboxd outboxd ru outboxd; echo ${COMPREPLY[*]}";
    assert_eq!(run(Command::new("bash").args(["-c", complete])).stdout, "run\n");
    let unit = fs::read_to_string(root.join("lib/systemd/system/outboxd.service")).unwrap();
    assert!(unit.contains("\nRestartPreventExitStatus=2 3\n"));
    assert!(root.join("usr/share/doc/outboxd/deploy/prometheus/alerts.yml").exists());
}

#[test]
fn purging_the_package_removes_the_services_home_and_names_what_it_keeps() {
    let root = Scratch::default();
    for folder in ["etc/outboxd", "var/lib/outboxd/.cache"] {
        fs::create_dir_all(root.path().join(folder)).unwrap();
    }
    let password = root.write("etc/outboxd/outboxd.toml.password", "secret");
    let purge = || {
        let mut postrm = Command::new(repository().join("deploy/debian/postrm"));
        Process::spawn("postrm", postrm.arg("purge").env("DPKG_ROOT", root.path()), &root).wait().success()
    };
    purge().says("/etc/outboxd is kept, and may hold passwords");
    assert!(!root.path().join("var/lib/outboxd").exists());
    fs::remove_file(password).unwrap();
    purge();
    assert!(!root.path().join("etc/outboxd").exists());
}

#[test]
fn the_compose_writer_and_relay_deliver_and_mark_events() {
    let f = Fixture::new();
    f.db.execute(&read("sql/enqueue.sql"));
    let script = read("deploy/compose/writer.sql").replace("order.placed", &f.events());
    let mut psql = f.postgres.program("psql");
    psql.args(["-X", "--file"]).arg(f.dir.write("writer.sql", script)).arg(f.db.url());
    let mut writer = Process::spawn("writer", &psql, &f.dir);
    let _relay = shipped(&f, "deploy/compose/outboxd.toml", free_port()).start();
    f.records(2);
    writer.kill();
    f.db.wait_until("NOT EXISTS (SELECT FROM outbox WHERE published_at IS NULL)");
    f.delivered();
}

#[test]
fn both_kubernetes_replicas_pass_their_probes() {
    let f = Fixture::new();
    let ports = [free_port(), free_port()];
    let [first, second] = ports.map(|port| shipped(&f, "deploy/kubernetes/outboxd.toml", port));
    let _replicas = (first.start(), second.start_standby());
    let deployment = read("deploy/kubernetes/deployment.yaml");
    let probes: Vec<_> = deployment.lines().filter_map(|line| line.trim().strip_prefix("path: ")).collect();
    assert_eq!(probes.len(), 2);
    for port in ports {
        for probe in &probes {
            eventually(probe, || matches!(http_get(port, probe), Some((200, _))));
        }
    }
    f.write(10);
    f.delivered();
}

/// The command of docs/install.md that contains `text`.
#[track_caller]
fn documented(text: &str) -> String {
    let page = read("docs/install.md");
    let mut commands = page.lines().filter_map(|line| line.strip_prefix("    "));
    commands.find(|command| command.contains(text)).expect("no such command is documented").to_owned()
}

/// A release build takes longer than the whole suite, and a test must not install anything. So these stand in for
/// Cargo, which hands over the binary under test, and for the system's tools, which work below `$ROOT`.
const STAND_INS: [(&str, &str); 3] = [
    (
        "cargo",
        r#"[[ $* == "build --release "*" outboxd" ]] && install -D "$BUILT" "$CARGO_TARGET_DIR/release/outboxd""#,
    ),
    ("sudo", r#"if [[ $1 == -u ]]; then shift 2; fi; exec "${@/#\/etc/$ROOT/etc}""#),
    (
        "apt-get",
        r#"[[ $1 == install && $2 == /* ]] && dpkg-deb --extract "$2" "$ROOT" && mkdir -p "$ROOT/etc/outboxd""#,
    ),
];

#[test]
fn the_documented_commands_build_install_set_up_and_tear_down_the_package() {
    let f = Fixture::empty();
    let (root, tools) = (f.dir.path().join("root"), f.dir.path().join("tools"));
    fs::create_dir(&tools).unwrap();
    for (name, script) in STAND_INS {
        fs::write(tools.join(name), format!("#!/usr/bin/env bash\n{script}\n")).unwrap();
        fs::set_permissions(tools.join(name), fs::Permissions::from_mode(0o755)).unwrap();
    }
    let path = format!("{}:{}/usr/bin:{}", tools.display(), root.display(), std::env::var("PATH").unwrap());
    let spawn = |line: &str| {
        let mut shell = Command::new("bash");
        shell.args(["-ec", &format!("unset OUTBOXD_BIN; cd \"$CLONE\"; exec {line}")]);
        shell.env("CLONE", repository()).env("ROOT", &root).env("PATH", &path).env("BUILT", outboxd_binary());
        shell.env("CARGO_TARGET_DIR", f.dir.path().join("target"));
        shell.env("DATABASE_URL", f.db.url()).env("KAFKA_BROKERS", f.kafka.brokers());
        Process::spawn("shell", &shell, &f.dir)
    };
    for text in ["$(scripts/package)", "outboxd init", "outboxd check"] {
        spawn(&documented(text)).wait().success();
    }

    let unit = fs::read_to_string(root.join("lib/systemd/system/outboxd.service")).unwrap();
    let service = unit.lines().find_map(|line| line.strip_prefix("ExecStart=/usr/bin/")).unwrap();
    let mut relay = spawn(&format!("sudo {service}"));
    relay.wait_for_log("streaming");
    f.write(10);
    f.delivered();
    relay.stop();
    spawn(&format!("{} --yes", documented("outboxd teardown")))
        .wait()
        .success()
        .says("removed schema outboxd");
}
