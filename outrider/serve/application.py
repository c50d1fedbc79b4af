"""Settings as Serve deployments: the replicas of each decoder, and a gateway before them all."""

import os
import re
from dataclasses import replace
from typing import Any

import ray
from ray import serve

from outrider.actors import capacity
from outrider.actors.placement import Device
from outrider.actors.priority import INHERITED_PRIORITY
from outrider.actors.ray_placement import thread_variables
from outrider.actors.reservations import bundle_of
from outrider.pipelines.decoder import Decoder
from outrider.pipelines.layout import needed_devices
from outrider.pipelines.method import install, resolve
from outrider.platform.config import DecoderConfig
from outrider.platform.errors import InputError
from outrider.platform.loading import chosen_device
from outrider.platform.models.revisions import pin_revisions
from outrider.serve.environment import DeploymentEnvironment
from outrider.serve.gateway import Gateway, unplaced
from outrider.serve.keys import VARIABLE
from outrider.serve.replica import Replica
from outrider.serve.scaling import by_sequences
from outrider.serve.settings import Autoscaling, Offer, Settings

_SPARE_REQUESTS = 1024  # at the gateway, so that it is the engines that refuse, and /health still answers
# Serve's own periods would take a share of the cores that decode, ten times a second.
QUIET_SERVE = {"RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "10000", "RAY_SERVE_EVENT_LOOP_MONITORING_INTERVAL_S": "60"}


def application(settings: Settings) -> Any:
    offers, devices = [on_its_device(offer) for offer in settings.offers], dict[str, Device]()
    for at, offer in enumerate(offers):
        try:
            offers[at] = offer = pinned(offer)
            devices |= devices_of(offer, unplaced(offer.decoder))
        except InputError as error:
            raise InputError(f"Decoder {offer.name!r}: {error}") from None
    bundles = {name: bundle for name, device in devices.items() if (bundle := bundle_of(device))}
    if ray.is_initialized() and not capacity.could_hold(bundles) and not capacity.can_grow():
        raise capacity.refusal(bundles)
    room = sum(offer.most * (offer.decoder.max_batch + offer.max_queue) for offer in offers)
    gateway = serve.deployment(
        serve.ingress()(Gateway),
        name="gateway",
        ray_actor_options={"num_cpus": 0, "runtime_env": {"env_vars": INHERITED_PRIORITY | QUIET_SERVE}},
        max_ongoing_requests=room + _SPARE_REQUESTS,
        max_queued_requests=_SPARE_REQUESTS,
        backpressure_config={"status_code": 429, "retry_after_s": 1},
        **_common(settings),
    )
    settings, environment = replace(settings, offers=offers), DeploymentEnvironment.without_secrets()
    return gateway.bind(settings, engines(settings, environment), VARIABLE in os.environ, environment)


def engines(settings: Settings, environment: DeploymentEnvironment, **options: Any) -> list[Any]:
    """A deployment for each decoder. `options` are Serve's."""
    sharers = sum(offer.most * _unsized_devices(offer.decoder) for offer in settings.offers)
    names = [re.sub(r"[^\w.-]+", "-", offer.name).strip("-") for offer in settings.offers]
    bound = []
    for name, offer in zip(names, settings.offers, strict=True):
        config = offer.decoder
        device = _local_device(config) if config.placement == "local" else Device()
        deployment = serve.deployment(
            Replica,
            name=f"engine-{name}",  # Serve numbers any that come out alike
            ray_actor_options={
                "num_cpus": device.cpus,
                "num_gpus": device.gpus,
                "runtime_env": {"env_vars": thread_variables(config.threads) | QUIET_SERVE},
            },
            **{"autoscaling_config": _scaling(offer.autoscaling)}
            if offer.autoscaling
            else {"num_replicas": offer.most},
            health_check_period_s=2,
            **_common(settings) | options,
        )
        own = sharers if _unsized_devices(config) else 0
        bound.append(deployment.bind(config, offer.max_queue, offer.stream_interval_s, own, environment))
    return bound


def pinned(offer: Offer) -> Offer:
    """Fixes the hub commits, so that a replica that starts later loads what the first did."""
    install(offer.decoder.plugins)
    method = resolve(offer.decoder)[0]
    with_draft = method.draft_model != "unused" and not method.own_draft
    return replace(offer, decoder=pin_revisions(offer.decoder, with_draft=with_draft))


def on_its_device(offer: Offer) -> Offer:
    """Settles `device: auto`, by the cluster if there is one: the node that builds is often a head with no GPU."""
    config = offer.decoder
    if config.device == "auto" and config.backend != "c" and ray.is_initialized() and "GPU" in ray.cluster_resources():
        return replace(offer, decoder=replace(config, device="cuda"))
    return replace(offer, decoder=replace(config, device=chosen_device(config)))


def devices_of(offer: Offer, decoder: Decoder) -> dict[str, Device]:
    """The least that its first replicas reserve."""
    config = offer.decoder
    if config.placement == "local":
        each = {"engine": _local_device(config)}
    else:
        each = needed_devices(config, decoder.check(config), lambda: [0.25] * 1024)
    replicas = range(1, offer.fewest + 1)
    return {f"{name} of replica {n} of {offer.name}": device for n in replicas for name, device in each.items()}


def _local_device(config: DecoderConfig) -> Device:
    return Device(gpus=1) if config.device == "cuda" else Device(cpus=config.threads or 0)


def _unsized_devices(config: DecoderConfig) -> int:
    """How many of a replica's devices would each take all the cores that they found."""
    return config.devices if config.device == "cpu" and not config.threads and isinstance(config.devices, int) else 0


def _common(settings: Settings) -> dict[str, Any]:
    return {
        "graceful_shutdown_timeout_s": settings.drain_s,
        "graceful_shutdown_wait_loop_s": 0.25,
        "max_constructor_retry_count": 3,
        "logging_config": {"enable_access_log": False},
    }


def _scaling(wanted: Autoscaling) -> dict[str, Any]:
    """The load is averaged over about as long as it must last."""
    look_back_s = min(max(wanted.upscale_delay_s, 2), 30)
    return {
        "min_replicas": wanted.min_replicas,
        "max_replicas": wanted.max_replicas,
        "target_ongoing_requests": wanted.target_sequences,
        "upscale_delay_s": wanted.upscale_delay_s,
        "downscale_delay_s": wanted.downscale_delay_s,
        "look_back_period_s": look_back_s,
        "metrics_interval_s": look_back_s / 3,
        "policy": {"policy_function": by_sequences},
    }
