//! What becomes of sandboxes when their daemon is killed.

use std::time::Duration;
use std::{fs, thread};

use bellglass_audit::Verdict;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use super::kit::{Sandbox, cause_of, operate, start_message, stdout_of};
use crate::kit::policy_file;
use crate::support::cli::{assert_ends, home, install_for_nobody};
use crate::support::daemon::{Daemon, KEY, vmms};
use crate::support::log::Log;
use crate::support::server::{Server, reply};
use crate::support::{eventually, installation};

tests![long:
    the_living_are_adopted_with_their_commands_and_the_rest_are_cleared_away => 300,
    a_kill_at_any_moment_leaves_each_sandbox_working_or_gone => 600,
    an_ordinary_users_daemon_adopts_its_own,
    one_whose_policy_has_broken_is_adopted_without_a_network,
];

/// Calls the address that it looked up once, until told to stop. Then it says how the calls went.
const CALLER: &str = r#"
    address=$(nslookup -type=a api.example.com | awk '/Address: 198.19/ {print $2}')
    until [ -e /stop ]; do
        wget -qO/dev/null --header 'Host: api.example.com' "http://$address/" 2>&- & call=$!
        sleep 1; kill $call 2>&-; wait $call && { echo up; touch /up; } || { echo down; cp /up /down 2>&-; }
    done | uniq | xargs >/calls"#;

fn vmm_of(sandbox: &Sandbox) -> Pid {
    vmms().into_iter().find(|(log, _)| *log == sandbox.id).unwrap().1
}

fn the_living_are_adopted_with_their_commands_and_the_rest_are_cleared_away() {
    let server = Server::start(&["api.example.com"], |_| reply(200, &[], "hello"));
    let policy = policy_file(&format!(
        "allow = ['api.example.com']
        pins.'api.example.com' = '{}'
        secrets.REAL = {{ command = 'echo a-real-value', deliver = 'env' }}",
        server.address
    ));
    operate(&format!("project set default --policy={}", policy.display()));
    let daemon = Daemon::start(&[]);
    let [living, dead, stuck] = [(); 3].map(|()| Sandbox::create(&daemon, KEY, json!({})));
    let trusted =
        Sandbox::create(&daemon, KEY, json!({ "envVars": { "REAL": "${e2b.secrets.REAL}" } }));
    trusted.shell(&daemon, "echo $REAL >/copy");

    let reader = living.launch(&daemon, "read line; echo got $line; exit 3");
    // The first call that fails has it end, with no daemon to hear it.
    let ender = living.launch(&daemon, "until [ -e /down ]; do sleep 1; done; echo unheard");
    let caller = living.launch(&daemon, CALLER);
    eventually("two calls", || (living.log().all("net.connection").len() > 2).then_some(()));
    let [dead_vmm, stuck_vmm, trusted_vmm] = [&dead, &stuck, &trusted].map(vmm_of);
    daemon.end_with(Signal::KILL);

    kill_process(dead_vmm, Signal::KILL).unwrap();
    kill_process(stuck_vmm, Signal::STOP).unwrap();
    thread::sleep(Duration::from_secs(2));
    server.take_seen();
    thread::sleep(Duration::from_secs(6));
    assert_eq!(server.take_seen(), [""; 0]);
    // No other command may take a living sandbox's log for abandoned.
    assert_eq!(living.log().verdict(), Verdict::Unfinished { paused: false });

    let daemon = Daemon::start(&[]);
    let heard = living.attach(&daemon, &ender);
    assert_eq!(stdout_of(&heard), "unheard\n", "{heard:?}");
    living.process(&daemon, "List", json!({})).expect(200, "read line");
    let calls = living.log().all("net.connection").len();
    eventually("calls", || (living.log().all("net.connection").len() > calls + 2).then_some(()));
    living.shell(&daemon, "touch /stop");
    living.attach(&daemon, &caller).expect(200, "exit status 0");
    let calls = living.shell(&daemon, "cat /calls");
    assert!(calls.contains("up down up"), "{calls}");

    dead.read(&daemon).expect(502, "was not found");
    assert_eq!((dead.state(&daemon), dead.log().end()), (json!("gone"), "abandoned"));
    assert!(home().join("serve/quarantine").join(&dead.id).is_file());
    assert!(trusted.shell(&daemon, "cat /copy").starts_with("[REDACTED"));
    trusted.kill(&daemon);
    assert_ends(trusted_vmm.as_raw_pid().cast_unsigned());
    stuck.shell(&daemon, "true");
    stuck.run(&daemon, "poweroff -f").expect(200, "was not found");
    eventually("its end", || (stuck.state(&daemon) == "gone").then_some(()));

    // An adopted guest can be saved, and its commands are then found in each copy.
    let child = Sandbox::of(&living.act(&daemon, "fork").expect(201, "")[0]["sandbox"]);
    living.act(&daemon, "pause").expect(204, "");
    living.act(&daemon, "connect").expect(201, "");
    for sandbox in [&living, &child] {
        let input = json!({ "process": { "pid": reader }, "input": { "stdin": "aXQK" } });
        sandbox.process(&daemon, "SendInput", input).expect(200, "");
        let rest = sandbox.attach(&daemon, &reader);
        rest.expect(200, "exit status 3");
        assert_eq!(stdout_of(&rest), "got it\n");
        sandbox.kill(&daemon);
    }

    let log = living.log();
    assert_eq!((log.end(), log.all("log.recovered").len()), ("stopped", 1));
    assert_eq!(
        log.all("command.requested").len(),
        log.all("command.ended").len() + 1,
        "{}",
        log.text
    );
    assert_eq!(
        log.table("command.requested", "kind by")
            .iter()
            .filter(|it| *it == "inherited guest")
            .count(),
        4
    );
    // What ran while no daemon did is on record too, and nothing is twice. Programs have even numbers.
    let programs =
        Vec::from_iter(log.all("program.started").iter().map(|it| it["program"].as_u64().unwrap()));
    assert!(programs.windows(2).all(|pair| pair[0] + 2 == pair[1]), "{programs:?}");
    assert_eq!(vmms(), []);
}

fn an_ordinary_users_daemon_adopts_its_own() {
    let as_nobody = install_for_nobody();
    let daemon = Daemon::of(&mut as_nobody(), &[]);
    let sandbox = Sandbox::create(&daemon, KEY, json!({}));
    sandbox.write(&daemon, "kept");
    let vmm = vmm_of(&sandbox);
    daemon.end_with(Signal::KILL);

    let daemon = Daemon::of(&mut as_nobody(), &[]);
    assert_eq!((sandbox.shell(&daemon, "cat /note").as_str(), vmm_of(&sandbox)), ("kept", vmm));
    sandbox.act(&daemon, "pause").expect(204, "");
    assert_ends(vmm.as_raw_pid().cast_unsigned());
    sandbox.act(&daemon, "connect").expect(201, "");
    sandbox.read(&daemon).expect(200, "kept");
    sandbox.kill(&daemon);
    assert_eq!((sandbox.log().end(), sandbox.log().all("sandbox.adopted").len()), ("stopped", 1));
}

fn one_whose_policy_has_broken_is_adopted_without_a_network() {
    let server = Server::start(&["api.example.com"], |_| reply(200, &[], "hello"));
    let text = format!(
        "allow = 'api.example.com'\nredact.patterns = ['ticket-[0-9]+']\npins.'api.example.com' = '{}'",
        server.address
    );
    let policy = policy_file(&text);
    operate(&format!("project set default --policy={}", policy.display()));
    let daemon = Daemon::start(&[]);
    let sandbox = Sandbox::create(&daemon, KEY, json!({}));
    let call = "wget -qO- http://api.example.com/ || echo denied";
    assert_eq!(sandbox.shell(&daemon, call), "hello");
    daemon.end_with(Signal::KILL);

    fs::write(&policy, format!("{text}\nalow = 1")).unwrap();
    server.take_seen();
    let daemon = Daemon::start(&[]);
    assert_eq!(sandbox.shell(&daemon, call), "denied\n");
    assert_eq!(server.take_seen(), [""; 0]);
    assert!(daemon.events("error").iter().any(|it| it.to_string().contains("alow")));
    let assert_redacts = || {
        assert!(sandbox.shell(&daemon, "echo ticket-$((6 * 7))").starts_with("[REDACTED"));
    };
    assert_redacts();

    fs::write(&policy, text).unwrap();
    cause_of(&daemon, "policy_changed", &sandbox);
    assert_eq!(sandbox.shell(&daemon, call), "hello");
    assert_redacts();
}

const ROUNDS: u64 = 8;

/// One client's sandbox, and what it has been promised.
#[derive(Default)]
struct Ledger {
    sandbox: Option<Sandbox>,
    /// The files up to this number have been acknowledged.
    written: u32,
    steps: u32,
}

impl Ledger {
    /// `None` once the daemon has gone.
    fn step(&mut self, daemon: &Daemon) -> Option<()> {
        let call = |route: String, body: &[u8]| {
            let reply = daemon.try_ask(&route, &[("X-API-Key", KEY)], body)?;
            assert!(reply.status < 300, "{route}: {reply:?} {}", daemon.log());
            Some(reply)
        };
        let Some(sandbox) = &self.sandbox else {
            let reply = call(
                "POST /sandboxes".into(),
                br#"{"templateID":"minimal","memoryMB":48,"timeout":900}"#,
            )?;
            (self.sandbox, self.written) =
                (Some(Sandbox::of(&serde_json::from_slice(&reply.body).ok()?)), 0);
            return Some(());
        };
        let path = format!("/sandboxes/{}", sandbox.id);
        self.steps += 1;
        match self.steps % 12 {
            2 | 8 => {
                call(format!("POST {path}/pause"), b"")?;
                call(format!("POST {path}/connect"), b"")?;
            }
            5 => {
                let children: Value =
                    serde_json::from_slice(&call(format!("POST {path}/fork"), b"")?.body).ok()?;
                call(
                    format!("DELETE /sandboxes/{}", Sandbox::of(&children[0]["sandbox"]).id),
                    b"",
                )?;
            }
            11 => {
                self.sandbox = None;
                call(format!("DELETE {path}"), b"")?;
            }
            _ => {
                let script = start_message(&format!("/bin/echo kept >/{}", self.written + 1));
                let reply =
                    daemon.try_ask("POST /process.Process/Start", &sandbox.headers(), &script)?;
                self.written += reply.text().contains("exit status 0").then_some(1)?;
            }
        }
        Some(())
    }
}

fn a_kill_at_any_moment_leaves_each_sandbox_working_or_gone() {
    let mut ledgers = [0, 4].map(|steps| Ledger { steps, ..Ledger::default() });
    let mut seed = 1u64;
    for round in 0..=ROUNDS {
        let daemon = Daemon::start(&["--pool-max=1"]);
        let listed = daemon.call(KEY, "GET /v2/sandboxes", json!({})).expect(200, "");
        let mut listed = Vec::from_iter(
            listed.as_array().unwrap().iter().map(|it| it["sandboxID"].as_str().unwrap()),
        );
        for Ledger { sandbox, written, .. } in &ledgers {
            let Some(sandbox) = sandbox else { continue };
            let reply = sandbox.act(&daemon, "connect");
            assert!(reply.status < 300, "round {round}: {reply:?} {}", daemon.log());
            let all =
                sandbox.shell(&daemon, &format!("for n in $(seq {written}); do cat /$n; done"));
            assert_eq!(all, "kept\n".repeat(*written as usize), "round {round}");
            listed.retain(|id| *id != sandbox.id || round == ROUNDS);
        }
        // Nobody heard of these, or of their end. If they are listed, they work.
        for id in listed {
            let reply = daemon.call(KEY, &format!("POST /sandboxes/{id}/connect"), json!({}));
            let stray = Sandbox::of(&serde_json::from_slice(&reply.body).unwrap());
            stray.shell(&daemon, "true");
            stray.kill(&daemon);
        }
        assert_eq!(daemon.events("error"), [Value::Null; 0], "round {round}");
        if round == ROUNDS {
            assert_eq!(daemon.end_with(Signal::TERM), Some(0));
            break;
        }

        // The first round also makes the snapshot.
        if round == 0 {
            ledgers[0].step(&daemon);
        }
        seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        thread::scope(|scope| {
            for ledger in &mut ledgers {
                scope.spawn(|| while ledger.step(&daemon).is_some() {});
            }
            thread::sleep(Duration::from_millis((seed >> 33) % 6000));
            kill_process(Pid::from_child(&daemon.child), Signal::KILL).unwrap();
        });
        daemon.end_with(Signal::KILL);
    }

    for folder in ["serve/jails", "serve/paused", "audit/kept", "run"] {
        assert_eq!(fs::read_dir(home().join(folder)).unwrap().count(), 0, "{folder}");
    }
    let logs = Vec::from_iter(
        installation().home.audit_logs().unwrap().list().unwrap().into_iter().map(Log::of),
    );
    logs.iter().for_each(|log| assert_eq!(log.verdict(), Verdict::Intact, "{}", log.text));
    assert!(logs.iter().any(|log| !log.all("sandbox.adopted").is_empty()));
}
