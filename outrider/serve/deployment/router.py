"""A decoder's replicas as one backend. It is told which there are, and knows nothing of Ray."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, field

from outrider.actors.rpc.async_connection import RpcEndpoint, connect
from outrider.pipelines.engine.client import Job
from outrider.pipelines.engine.outputs import SchedulerStats
from outrider.platform.core.errors import OutriderError
from outrider.platform.text.tokenizer import Tokenizer
from outrider.serve.backend import OverloadedError, StreamUpdate, UnavailableError
from outrider.serve.deployment.prefix_index import PrefixIndex, prompt_block_hashes
from outrider.serve.deployment.replica_client import ReplicaClient

log = logging.getLogger(__name__)

_RECONNECT_S = 1
_INLINE_TOKENS = 8192  # more are hashed on a thread, or the streams would wait
_SLACK = 2  # sequences. A replica with more than this over twice the least busy one's is much busier


@dataclass
class _ConnectedReplica:
    remote: ReplicaClient
    prefixes: PrefixIndex = field(default_factory=PrefixIndex)


class ReplicaRouter:
    def __init__(self, silence_s: float, tokenizer: Tokenizer) -> None:
        self.ready = asyncio.Event()  # once a replica has answered
        self._silence_s, self._tokenizer = silence_s, tokenizer
        self._doors: Mapping[str, RpcEndpoint] = {}
        self._members: dict[str, _ConnectedReplica] = {}
        self._keepers: dict[str, asyncio.Task[None]] = {}

    def update(self, doors: Mapping[str, RpcEndpoint]) -> None:
        """The replicas that take requests, by name. One that is left out finishes those that it has."""
        self._doors = doors
        for name in doors.keys() - self._keepers.keys():
            self._keepers[name] = asyncio.create_task(self._keep(name))

    async def stream(self, jobs: Sequence[Job]) -> AsyncGenerator[StreamUpdate, None]:
        prompts = await self._hash_prompts(jobs)
        refusal: OutriderError = UnavailableError("No replica of this model is running. Try again soon.")
        for member in self._by_preference(prompts):
            async with aclosing(member.remote.stream(jobs)) as updates:
                try:
                    queued = await anext(updates)
                except (OverloadedError, UnavailableError) as error:
                    refusal = refusal if isinstance(refusal, OverloadedError) else error
                    continue
                for hashes in prompts:
                    member.prefixes.add(hashes, load.num_kv_slots if (load := member.remote.load) else 0)
                yield queued
                async for update in updates:
                    yield update
                return
        raise refusal

    async def scheduler_stats(self) -> dict[str, SchedulerStats]:
        remotes = {name: member.remote for name, member in self._taking().items()}
        await asyncio.gather(*(remote.refresh() for remote in remotes.values()))
        return {name: remote.load for name, remote in remotes.items() if remote.load}

    async def close(self) -> None:
        self._doors = {}
        for keeper in self._keepers.values():
            keeper.cancel()
        await asyncio.gather(*self._keepers.values(), return_exceptions=True)

    async def _hash_prompts(self, jobs: Sequence[Job]) -> list[list[int]]:
        def hash_all() -> list[list[int]]:
            return [prompt_block_hashes(job, self._tokenizer) for job in jobs]

        return await asyncio.to_thread(hash_all) if sum(len(ids) for ids, _ in jobs) > _INLINE_TOKENS else hash_all()

    def _taking(self) -> dict[str, _ConnectedReplica]:
        return {name: member for name, member in self._members.items() if name in self._doors}

    def _by_preference(self, prompts: list[list[int]]) -> list[_ConnectedReplica]:
        members = [member for member in self._taking().values() if member.remote.load]
        bearable = 2 * min((member.remote.sequences for member in members), default=0) + _SLACK

        def rank(member: _ConnectedReplica) -> tuple[int, int]:
            busy = member.remote.sequences
            return -sum(map(member.prefixes.num_matching_blocks, prompts)) if busy <= bearable else 0, busy

        return sorted(members, key=rank)

    async def _keep(self, name: str) -> None:
        try:
            while name in self._doors:
                with suppress(OSError):
                    await self._attend(name)
                await asyncio.sleep(_RECONNECT_S)
        finally:
            del self._keepers[name]

    async def _attend(self, name: str) -> None:
        await connect(self._doors[name], remote := ReplicaClient(self._silence_s))
        try:
            await remote.heard.wait()
            self._members[name] = _ConnectedReplica(remote)
            self.ready.set()
            await remote.lost.wait()
        finally:
            self._members.pop(name, None)
            remote.close()
        if name in self._doors:
            log.warning("Replica %s is lost. Ray Serve will start another.", name)
