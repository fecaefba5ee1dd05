"""AsyncSandbox, where it takes other routes or other code than Sandbox."""

import asyncio
import unittest

from common import BINARY
from e2b import (
    AsyncSandbox,
    CommandExitException,
    FileNotFoundException,
    FilesystemEventType,
    PtySize,
    SandboxNotRunningException,
    SandboxState,
)


class Asynchronous(unittest.IsolatedAsyncioTestCase):
    async def test_one_sandbox_serves_all_at_once_and_is_paused(self):
        # The test case turns this on, and it makes every await slow.
        asyncio.get_running_loop().set_debug(False)
        async with await AsyncSandbox.create("minimal", metadata={"a": "b"}) as sandbox:
            [info] = await AsyncSandbox.list().next_items()
            self.assertEqual((info.sandbox_id, info.metadata), (sandbox.sandbox_id, {"a": "b"}))
            for check in [self.commands, self.input, self.terminal, self.files, self.watch]:
                with self.subTest(check.__name__):
                    await asyncio.wait_for(check(sandbox), 90)
            self.assertEqual((await sandbox.get_metrics())[0].cpu_count, 1)
            await self.pause(sandbox)
        self.assertEqual(await AsyncSandbox.list().next_items(), [])

    async def commands(self, sandbox):
        results = await asyncio.gather(*(sandbox.commands.run(f"echo {n}") for n in range(8)))
        self.assertEqual([it.stdout for it in results], [f"{n}\n" for n in range(8)])
        with self.assertRaises(CommandExitException) as caught:
            await sandbox.commands.run("exit 3")
        self.assertEqual(caught.exception.exit_code, 3)

    async def input(self, sandbox):
        heard = asyncio.Queue()
        cat = await sandbox.commands.run("cat", True, stdin=True, on_stdout=heard.put)
        other = await sandbox.commands.connect(cat.pid)
        stream = sandbox.commands.stream_input(cat.pid)
        # Each piece arrives while the request is still open.
        for piece in "ab":
            await stream.send(piece)
            self.assertEqual(await heard.get(), piece)
        await stream.close()
        await cat.close_stdin()
        self.assertEqual([(await it.wait()).stdout for it in [cat, other]], ["ab", "ab"])

    async def terminal(self, sandbox):
        screen = bytearray()
        terminal = await sandbox.pty.create(PtySize(rows=30, cols=90), screen.extend)
        await sandbox.pty.send_stdin(terminal.pid, b"stty size; exit\n")
        await terminal.wait()
        self.assertIn(b"30 90\r\n", screen)

    async def files(self, sandbox):
        async def pieces():
            yield BINARY[:7]
            yield BINARY[7:]

        for path, data, gzip in [("a", BINARY, False), ("b", pieces(), True)]:
            await sandbox.files.write(path, data, gzip=gzip)
            stream = await sandbox.files.read(path, format="stream")
            self.assertTrue(b"".join([piece async for piece in stream]) == BINARY)

    async def watch(self, sandbox):
        events = asyncio.Queue()
        await sandbox.files.make_dir("/tmp/watched/inner")
        watch = await sandbox.files.watch_dir("/tmp/watched", events.put, recursive=True)
        await sandbox.files.make_dir("/tmp/watched/inner/new")
        event = await events.get()
        self.assertEqual((event.type, event.name), (FilesystemEventType.CREATE, "inner/new"))
        await watch.stop()
        with self.assertRaises(FileNotFoundException):
            await sandbox.files.watch_dir("/tmp/missing", events.put)

    async def pause(self, sandbox):
        """Streams that are open end with an error. The sandbox is then killed while paused."""
        ended = asyncio.Queue()
        await sandbox.files.watch_dir("/mnt", self.fail, on_exit=ended.put)
        sleeper = await sandbox.commands.run("sleep 600", background=True)
        self.assertTrue(await sandbox.pause())
        self.assertEqual((await sandbox.get_info()).state, SandboxState.PAUSED)
        with self.assertRaises(SandboxNotRunningException):
            await sleeper.wait()
        self.assertIsInstance(await ended.get(), SandboxNotRunningException)
