"""A project's own secrets, the rules that send them, and updates of a sandbox's network."""

import asyncio
import os

from common import Case
from e2b import (
    AsyncSandbox,
    AsyncSecret,
    Sandbox,
    SandboxException,
    Secret,
    SecretException,
    SecretNotFoundException,
)

# The server greets a friend when it is shown "Bearer the-" and this.
VALUE = "operators-secret"
CALL = "curl -sS https://api.example.com/"
FRIEND, STRANGER = "hello, friend", "hello, stranger"


def bearing(secret, host="api.example.com"):
    headers = {"Authorization": f"Bearer the-{Secret.fill(secret)}"}
    return {host: [{"transform": {"headers": headers}}]}


class Secrets(Case):
    def test_a_secret_is_created_updated_and_destroyed(self):
        made = Secret.create("Life", VALUE, {"team": "a"})
        self.assertEqual((made.name, made.version, made.metadata), ("life", 1, {"team": "a"}))
        self.assertEqual(Secret.fill(made), "${e2b.secrets.life}")
        self.assertEqual(Secret.get_info(made.secret_id), made)
        self.assertIsNone(Secret.get_info("life", include_placeholder=False).placeholder)
        self.assertRaisesRegex(SecretException, "already", Secret.create, "life", VALUE)
        self.assertFalse(Secret.exists("life", api_key=os.environ["NEIGHBOURS_KEY"]))

        second = Secret.update("life", "second")
        self.assertEqual((second.version, second.metadata), (2, made.metadata))
        self.assertEqual(second.created_at, made.created_at)
        self.assertEqual(Secret.update(made.secret_id, "third", {}).metadata, {})

        self.assertEqual([Secret.destroy("life"), Secret.destroy("life")], [True, False])
        self.assertFalse(Secret.exists("life"))
        self.assertRaises(SecretNotFoundException, Secret.update, "life", VALUE)

    def test_they_are_listed_in_pages(self):
        key = os.environ["NEIGHBOURS_KEY"]
        for name in "dbca":
            Secret.create(name, VALUE, api_key=key)
        paginator, pages = Secret.list(limit=2, api_key=key), []
        while paginator.has_next:
            pages.append([secret.name for secret in paginator.next_items()])
        self.assertEqual(pages, [["a", "b"], ["c", "d"]])


class Rules(Case):
    @classmethod
    def setUpClass(cls):
        cls.random = Secret.create("random", VALUE, randomized_placeholder=True)
        Secret.create("first", VALUE)
        cls.sandbox = Sandbox.create(timeout=600, network={"rules": bearing("first")})
        cls.addClassCleanup(cls.sandbox.kill)
        cls.greeting = cls.sandbox.commands.run(CALL).stdout

    def call(self, options="", **more):
        return self.sh(f"{CALL} {options}", self.sandbox, **more)

    def test_a_rule_holds_from_the_start(self):
        self.assertEqual(self.greeting, FRIEND)

    def test_a_rule_follows_its_secret_and_is_only_for_https(self):
        rules = bearing(Secret.create("changing", VALUE), "*.example.com")
        self.sandbox.update_network({"rules": rules})
        self.assertEqual(self.sandbox.get_info().network["rules"], rules)
        self.assertEqual(
            self.call("-H 'Authorization: mine' http://api.example.com/"), FRIEND + STRANGER
        )
        self.assertEqual(self.sh(f"echo {VALUE}", self.sandbox), "[REDACTED]\n")
        Secret.update("changing", "another")
        self.assertEqual(self.call(), STRANGER)
        Secret.destroy("changing")
        self.assertRegex(self.call(), "denied: the project's secret changing has been deleted")

    def test_a_random_placeholder_in_a_variable_is_filled_where_it_is_sent(self):
        with self.assertRaisesRegex(SandboxException, "no secret random"):
            self.sandbox.update_network({"rules": bearing("random")})
        self.sandbox.update_network({"rules": bearing(self.random)})
        self.assertNotIn(self.random.placeholder, str(self.sandbox.get_info()))
        options = '-H "Authorization: Bearer the-$KEY"'
        self.assertEqual(self.call(options, envs={"KEY": Secret.fill(self.random)}), FRIEND)
        self.assertEqual(self.call(), STRANGER)

    def test_a_rule_allows_nothing_and_cannot_name_the_operators_secret(self):
        self.sandbox.update_network({"allow_out": ["other.example.com"], "rules": bearing("first")})
        self.assertRegex(self.failure(self.call).stderr, "denied: no rule allows api.example.com")
        with self.assertRaisesRegex(SandboxException, "TOKEN is a secret of the operator's"):
            self.sandbox.update_network({"rules": bearing("TOKEN", "other.example.com")})
        self.sandbox.update_network({})
        self.assertEqual(self.call(), STRANGER)

    def test_the_async_sdk_does_the_same(self):
        async def send():
            secret = await AsyncSecret.create("async", VALUE)
            sandbox = await AsyncSandbox.connect(self.sandbox.sandbox_id)
            await sandbox.update_network({"rules": bearing(secret)})
            return (await sandbox.commands.run(CALL)).stdout

        self.assertEqual(asyncio.run(send()), FRIEND)
