"""Tells the first node of a server that `serve` spreads over nodes the addresses of the others, which it admits."""

import asyncio
import contextlib
import hmac
from dataclasses import dataclass

from megatron_rl.runtime import network
from megatron_rl.runtime.errors import RunError
from megatron_rl.servers.client import ADMIN_KEY_VARIABLE

ANSWER_SECONDS = 1


@dataclass
class RollCall:
    """An answer is one line: a node's rank, its address, and a signature of both with the key."""

    host: str
    first_host: str
    port: int  # on the first node, and open only until every other node has answered
    key: str

    async def collect(self, nodes: int, seconds: float) -> tuple[str, ...]:
        addresses: dict[str, str] = {}  # by rank
        expected = {str(rank) for rank in range(1, nodes)}
        complete = asyncio.Event()

        async def hear(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            with contextlib.closing(writer), contextlib.suppress(OSError, ValueError):
                line = await asyncio.wait_for(reader.readline(), 10 * ANSWER_SECONDS)
                rank, address, _ = line.decode().split()
                if rank in expected and hmac.compare_digest(line, self._answer(rank, address)):
                    addresses[rank] = address
            if addresses.keys() == expected:
                complete.set()

        try:
            listener = network.listen(network.resolve(self.host), self.port)
        except OSError as error:
            raise RunError(f"cannot listen on port {self.port} of {self.host} ({error}); change --port") from None
        with contextlib.closing(await asyncio.start_server(hear, sock=listener)), contextlib.suppress(TimeoutError):
            await asyncio.wait_for(complete.wait(), seconds)
        if missing := sorted(expected - addresses.keys(), key=int):
            raise RunError(
                f"`serve --node-rank {missing[0]}` did not call within server.start_timeout_seconds; give it this "
                f"node's address as --first-host, and the same --port and {ADMIN_KEY_VARIABLE}"
            )
        return tuple(addresses.values())

    async def keep_answering(self, node_rank: int) -> None:
        """For as long as this node serves, since the first may start later, or start again."""
        answer = self._answer(str(node_rank), network.source_address(self.host, self.first_host))
        while True:
            with contextlib.suppress(OSError):
                connecting = asyncio.open_connection(self.first_host, self.port)
                _, writer = await asyncio.wait_for(connecting, 10 * ANSWER_SECONDS)
                with contextlib.closing(writer):
                    writer.write(answer)
                    await writer.drain()
            await asyncio.sleep(ANSWER_SECONDS)

    def _answer(self, rank: str, address: str) -> bytes:
        signature = hmac.new(self.key.encode(), f"{rank} {address}".encode(), "sha256").hexdigest()
        return f"{rank} {address} {signature}\n".encode()
