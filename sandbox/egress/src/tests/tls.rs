//! The name in a TLS hello, and the certificates on both sides of an inspected connection.

use std::fs;
use std::net::SocketAddr;
use std::os::unix::fs::PermissionsExt;

use serde_json::json;

use crate::testing::*;
use crate::tls::Inspector;

const ACCESS_DENIED: &[u8] = b"\x15\x03\x03\x00\x02\x02\x31";

async fn inspecting(server: &Server) -> Rig {
    let rule = "allow = { hosts = '*.test', inspect = true }";
    Rig::new(&format!("{rule}\npins = {{ 'a.test' = '{0}', 'b.test' = '{0}' }}", server.address))
        .await
}

/// Each record holds 40 bytes of the hello, and each segment 7 bytes of that.
async fn send_in_pieces(client: &mut Peer, hello: &[u8]) -> Vec<u8> {
    let as_record = |part: &[u8]| [&[0x16, 3, 1, 0, part.len().try_into().unwrap()], part].concat();
    let records = Vec::from_iter(hello[5..].chunks(40).flat_map(as_record));
    for piece in records.chunks(7) {
        client.send(piece).await;
    }
    records
}

#[tokio::test]
async fn no_byte_goes_out_unless_the_hello_names_the_host_that_was_looked_up() {
    let server = Server::manual().await;
    let pins = format!("pins = {{ 'a.test' = '{0}', 'b.test' = '{0}' }}", server.address);
    let rig = Rig::new(&format!("allow = ['a.test', 'b.test']\n{pins}")).await;
    let mut damaged = client_hello("a.test");
    // The length of its ciphers, after the session id. It is not read until the hello is whole.
    let ciphers = 44 + usize::from(damaged[43]);
    damaged[ciphers] = 255;
    for (hello, words) in [
        (client_hello("other.test"), "its TLS hello asks for other.test"),
        (client_hello("b.test"), "its TLS hello asks for b.test"),
        (client_hello("127.0.0.1"), "must name a.test as its server"),
        (damaged, "cannot be read"),
    ] {
        for is_split in [false, true] {
            let mut client = Peer::new(rig.connect("a.test", 443).await.unwrap());
            match is_split {
                true => drop(send_in_pieces(&mut client, &hello).await),
                false => client.send(&hello).await,
            }
            assert_eq!(client.rest().await.0, ACCESS_DENIED);
            assert_eq!(Peer::new(server.accept().await).rest().await.0, b"");
        }
        assert_eq!(rig.denial("net.connection", words).await["sent_bytes"], 0);
    }
    let mut client = Peer::new(rig.connect("a.test", 443).await.unwrap());
    let sent = send_in_pieces(&mut client, &client_hello("A.test")).await;
    assert_eq!(soon(Peer::new(server.accept().await).bytes(sent.len())).await.unwrap(), sent);
}

#[tokio::test]
async fn the_webs_ports_take_nothing_but_http_and_tls() {
    let server = Server::manual().await;
    let rules = "allow = ['a.test', 'a.test:22', { hosts = 'a.test:8080', web_only = true }]";
    let rig = Rig::new(&format!("{rules}\npins.'a.test' = '{}'", server.address)).await;
    for (port, passes) in [(80, ""), (443, ""), (8080, ""), (22, "SSH-2.0\r\n")] {
        Peer::new(rig.connect("a.test", port).await.unwrap()).send("SSH-2.0\r\n").await;
        assert_eq!(Peer::new(server.accept().await).rest().await.0, passes.as_bytes());
        let record = rig.record("net.connection", json!({"port": port})).await;
        assert_eq!(record["denied"].is_string(), passes.is_empty());
    }
}

#[tokio::test]
async fn an_allowed_address_may_go_by_no_name_or_an_allowed_one() {
    let server = Server::web(Some("a.test"), |_| ok("", "")).await;
    let SocketAddr::V4(to) = server.address else { panic!() };
    let inspected = "{ hosts = 'b.test:*', methods = 'GET' }";
    let rig = Rig::new(&format!("allow = ['{to}', 'a.test:*', {inspected}]")).await;
    for (name, passes) in
        [("a.test", true), ("127.0.0.1", true), ("b.test", false), ("c.test", false)]
    {
        let mut client = Peer::new(rig.guest.connect(to).await.unwrap());
        client.send(client_hello(name)).await;
        assert_eq!(soon(client.bytes(7)).await.unwrap() != ACCESS_DENIED, passes, "{name}");
    }
}

#[tokio::test]
async fn host_must_agree_with_the_hello_on_every_request() {
    let server = Server::web(Some("a.test"), |_| ok("", "")).await;
    let rig = inspecting(&server).await;
    let mut client = rig.inspected("a.test").await;
    assert_eq!(client.get("a.test", "/first", "").await.status(), 200);
    client.get("b.test", "/second", "").await.assert_refusal(403, "the request is for b.test");
    assert_eq!(client.rest().await, (Vec::new(), true));
    assert_eq!(rig.denial("net.request", "is for b.test").await["path"], "/second");
    assert_eq!(server.requests().len(), 1);
}

#[tokio::test]
async fn a_server_that_cannot_prove_its_name_gets_no_request() {
    let server = Server::web(Some("a.test"), |_| ok("", "")).await;
    let rig = inspecting(&server).await;
    let reply = rig.inspected("b.test").await.get("b.test", "/", "").await;
    reply.assert_refusal(502, "cannot make a verified TLS connection to b.test");
    assert_eq!(server.requests().len(), 0);
    assert_eq!(rig.inspected("a.test").await.get("a.test", "/", "").await.status(), 200);

    let impostor = Server::manual().await;
    let rig = inspecting(&impostor).await;
    let unknown = Inspector::new(&rig.folder.path().join("unknown.key"), &[]).unwrap();
    let (reply, accepted) =
        tokio::join!(async { rig.inspected("a.test").await.get("a.test", "/", "").await }, async {
            unknown.accept(&"a.test".parse().unwrap(), impostor.accept().await).await
        },);
    reply.assert_refusal(502, "invalid peer certificate");
    assert!(accepted.is_err());
    let record = rig.record("net.connection", json!({"denied": null})).await;
    assert!(record["error"].as_str().unwrap().contains("certificate"), "{record}");
}

#[tokio::test]
async fn a_guest_that_does_not_trust_the_proxy_is_on_record_as_such() {
    let server = Server::web(Some("a.test"), |_| ok("", "")).await;
    let rig = inspecting(&server).await;
    let socket = rig.connect("a.test", 443).await.unwrap();
    assert!(handshake(socket, "a.test", AUTHORITY.certificate()).await.is_err());
    let record = rig.record("net.connection", json!({})).await;
    assert!(record["error"].as_str().unwrap().contains("may not trust the proxy"), "{record}");
}

#[tokio::test]
async fn a_server_may_leave_without_ending_its_tls_but_not_in_mid_reply() {
    let server = Server::manual().await;
    let rig = inspecting(&server).await;
    for (length, is_whole) in [("", true), ("Content-Length: 9\r\n", false)] {
        let (mut client, mut far_end) =
            tokio::join!(rig.inspected("a.test"), server.accept_tls("a.test"));
        client.send("GET / HTTP/1.1\r\nHost: a.test\r\n\r\n").await;
        soon(far_end.message()).await.unwrap();
        far_end.send(format!("HTTP/1.1 200 OK\r\n{length}\r\nbody")).await;
        drop(far_end);
        let body = soon(client.message()).await.ok().map(|reply| reply.body);
        assert_eq!(body, is_whole.then(|| b"body".to_vec()));
    }
}

#[tokio::test]
async fn the_authoritys_key_is_private_and_outlasts_a_sandbox() {
    let folder = tempfile::tempdir().unwrap();
    let key = folder.path().join("key");
    let (first, second) = (Inspector::new(&key, &[]).unwrap(), Inspector::new(&key, &[]).unwrap());
    assert_eq!(fs::metadata(&key).unwrap().permissions().mode() & 0o777, 0o600);
    let ((near, far), host) = (tokio::io::duplex(4096), "a.test".parse().unwrap());
    tokio::try_join!(second.accept(&host, far), handshake(near, "a.test", first.certificate()))
        .unwrap();

    fs::write(&key, "rubbish").unwrap();
    assert!(format!("{:#}", Inspector::new(&key, &[]).err().unwrap()).contains("remove it"));
}
