"""The HTTP side: the OpenAI application, over whichever replicas Ray Serve is running."""

import asyncio
import gc
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from ray import serve
from ray.serve._private.long_poll import LongPollClient, LongPollNamespace

from outrider.pipelines.decoder import Decoder
from outrider.platform.config import DecoderConfig
from outrider.platform.core.errors import InputError
from outrider.serve.api_keys import API_KEY_VARIABLE, read_api_keys
from outrider.serve.async_engine import warm_up_grammars
from outrider.serve.backend import ServedModel
from outrider.serve.deployment.environment import DeploymentEnvironment
from outrider.serve.deployment.replica import confine_grpc
from outrider.serve.deployment.router import ReplicaRouter
from outrider.serve.openai import create_app
from outrider.serve.settings import ServerSettings


def frontend_decoder(config: DecoderConfig) -> Decoder:
    """A decoder that is checked, and can tokenise, on a machine that has neither its devices nor its weights."""
    return Decoder(replace(config, placement="ray"))


@asynccontextmanager
async def watch_replicas(decoders: Mapping[str, Decoder], handles: Sequence[Any]) -> AsyncIterator[list[ServedModel]]:
    """Follows the replicas of each decoder's deployment. The block starts once every one has a replica."""
    routers = [ReplicaRouter(decoder.config.actor_timeout_s, decoder.tokenizer) for decoder in decoders.values()]
    listeners = {
        (LongPollNamespace.DEPLOYMENT_TARGETS, handle.deployment_id): partial(_update, router, decoder)
        for handle, router, decoder in zip(handles, routers, decoders.values(), strict=True)
    }
    controller = serve.context._get_global_client()._controller
    poll = LongPollClient(controller, listeners, asyncio.get_running_loop(), "outrider-gateway")
    try:
        for decoder in decoders.values():
            await asyncio.to_thread(warm_up_grammars, decoder)
        for router in routers:
            await router.ready.wait()
        yield [ServedModel(*named, router) for named, router in zip(decoders.items(), routers, strict=True)]
    finally:
        poll.stop()
        for router in routers:
            await router.close()


def _update(router: ReplicaRouter, decoder: Decoder, targets: Any) -> None:
    """During an update some replicas may hold another model, to which this gateway's token ids mean nothing."""
    everyone = {replica.replica_id.unique_id: replica.replica_metadata for replica in targets.running_replicas}
    own = {name: facts for name, facts in everyone.items() if facts.get("model") == decoder.config.model_source}
    decoder.max_model_len = min((facts["window"] for facts in own.values()), default=decoder.max_model_len)
    router.update({name: facts["door"] for name, facts in own.items()})


class Gateway:
    """As a deployment, behind Serve's proxy."""

    async def __init__(  # type: ignore[misc]
        self, settings: ServerSettings, handles: list[Any], keyed: bool, environment: DeploymentEnvironment
    ) -> None:
        """It is `keyed` if the application was built where there were keys."""
        self._stack = AsyncExitStack()
        await environment.apply()
        confine_grpc()
        keys = read_api_keys(settings.api_key_file)
        if keyed and not keys:
            raise InputError(
                f"{API_KEY_VARIABLE} is not set on the gateway's node. Set it there, or name an api_key_file."
            )
        decoders = {offer.name: frontend_decoder(offer.decoder) for offer in settings.offers}
        served = await self._stack.enter_async_context(watch_replicas(decoders, handles))
        self._api = create_app(served, settings.limits, keys, settings.single_tenant)
        gc.freeze()  # a full collection of all that torch imported would stall every stream

    def __serve_build_asgi_app__(self) -> Any:
        return self._api

    async def __del__(self) -> None:
        await self._stack.aclose()
