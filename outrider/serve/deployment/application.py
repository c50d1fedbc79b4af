"""Settings as Serve deployments: the replicas of each decoder, and a gateway before them all."""

import os
import re
from dataclasses import replace
from typing import Any

import ray
from ray import serve

from outrider.actors.placement import DeviceSpec
from outrider.actors.ray import capacity
from outrider.actors.ray.placement import thread_variables
from outrider.actors.ray.placement_groups import bundle_of
from outrider.actors.ray.priority import INHERITED_PRIORITY
from outrider.pipelines.decoder import Decoder
from outrider.pipelines.workers.launcher import pin_used_models
from outrider.pipelines.workers.placement import needed_devices
from outrider.platform.backends.loader import resolve_device
from outrider.platform.config import DecoderConfig
from outrider.platform.core.errors import InputError
from outrider.serve.api_keys import API_KEY_VARIABLE
from outrider.serve.deployment.autoscaling import autoscale_by_sequences
from outrider.serve.deployment.environment import DeploymentEnvironment
from outrider.serve.deployment.gateway import Gateway, frontend_decoder
from outrider.serve.deployment.replica import EngineReplica
from outrider.serve.settings import AutoscalingSettings, ModelDeployment, ServerSettings

_SPARE_REQUESTS = 1024  # at the gateway, so that it is the engines that refuse, and /health still answers
# Serve's own periods would take a share of the cores that decode, ten times a second.
LOW_OVERHEAD_SERVE = {
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "10000",
    "RAY_SERVE_EVENT_LOOP_MONITORING_INTERVAL_S": "60",
}


def build_application(settings: ServerSettings) -> Any:
    offers, devices = [with_resolved_device(offer) for offer in settings.offers], dict[str, DeviceSpec]()
    for at, offer in enumerate(offers):
        try:
            offers[at] = offer = with_pinned_revisions(offer)
            devices |= initial_devices(offer, frontend_decoder(offer.decoder))
        except InputError as error:
            raise InputError(f"Decoder {offer.name!r}: {error}") from None
    bundles = {name: bundle for name, device in devices.items() if (bundle := bundle_of(device))}
    if ray.is_initialized() and not capacity.could_hold(bundles) and not capacity.can_autoscale():
        raise capacity.insufficient_resources_error(bundles)
    room = sum(offer.max_replicas * (offer.decoder.max_batch + offer.max_queue) for offer in offers)
    gateway = serve.deployment(
        serve.ingress()(Gateway),
        name="gateway",
        ray_actor_options={"num_cpus": 0, "runtime_env": {"env_vars": INHERITED_PRIORITY | LOW_OVERHEAD_SERVE}},
        max_ongoing_requests=room + _SPARE_REQUESTS,
        max_queued_requests=_SPARE_REQUESTS,
        backpressure_config={"status_code": 429, "retry_after_s": 1},
        **_common(settings),
    )
    settings, environment = replace(settings, offers=offers), DeploymentEnvironment.without_secrets()
    return gateway.bind(
        settings, engine_deployments(settings, environment), API_KEY_VARIABLE in os.environ, environment
    )


def engine_deployments(settings: ServerSettings, environment: DeploymentEnvironment, **options: Any) -> list[Any]:
    """A deployment for each decoder. `options` are Serve's."""
    sharers = sum(offer.max_replicas * _unsized_devices(offer.decoder) for offer in settings.offers)
    names = [re.sub(r"[^\w.-]+", "-", offer.name).strip("-") for offer in settings.offers]
    bound = []
    for name, offer in zip(names, settings.offers, strict=True):
        config = offer.decoder
        device = _local_device(config) if config.placement == "local" else DeviceSpec()
        deployment = serve.deployment(
            EngineReplica,
            name=f"engine-{name}",  # Serve numbers any that come out alike
            ray_actor_options={
                "num_cpus": device.cpus,
                "num_gpus": device.gpus,
                "runtime_env": {"env_vars": thread_variables(config.threads) | LOW_OVERHEAD_SERVE},
            },
            **{"autoscaling_config": _scaling(offer.autoscaling)}
            if offer.autoscaling
            else {"num_replicas": offer.max_replicas},
            health_check_period_s=2,
            **_common(settings) | options,
        )
        own = sharers if _unsized_devices(config) else 0
        bound.append(deployment.bind(config, offer.max_queue, offer.stream_interval_s, own, environment))
    return bound


def with_pinned_revisions(offer: ModelDeployment) -> ModelDeployment:
    """Fixes the hub commits, so that a replica that starts later loads what the first did."""
    return replace(offer, decoder=pin_used_models(offer.decoder))


def with_resolved_device(offer: ModelDeployment) -> ModelDeployment:
    """Settles `device: auto`, by the cluster if there is one: the node that builds is often a head with no GPU."""
    config = offer.decoder
    if config.device == "auto" and config.backend != "c" and ray.is_initialized() and "GPU" in ray.cluster_resources():
        return replace(offer, decoder=replace(config, device="cuda"))
    return replace(offer, decoder=replace(config, device=resolve_device(config)))


def initial_devices(offer: ModelDeployment, decoder: Decoder) -> dict[str, DeviceSpec]:
    """The least that its first replicas reserve."""
    config = offer.decoder
    if config.placement == "local":
        each = {"engine": _local_device(config)}
    else:
        each = needed_devices(config, decoder.check(config), lambda: [0.25] * 1024)
    replicas = range(1, offer.min_replicas + 1)
    return {f"{name} of replica {n} of {offer.name}": device for n in replicas for name, device in each.items()}


def _local_device(config: DecoderConfig) -> DeviceSpec:
    return DeviceSpec(gpus=1) if config.device == "cuda" else DeviceSpec(cpus=config.threads or 0)


def _unsized_devices(config: DecoderConfig) -> int:
    """How many of a replica's devices would each take all the cores that they found."""
    return config.devices if config.device == "cpu" and not config.threads and isinstance(config.devices, int) else 0


def _common(settings: ServerSettings) -> dict[str, Any]:
    return {
        "graceful_shutdown_timeout_s": settings.drain_s,
        "graceful_shutdown_wait_loop_s": 0.25,
        "max_constructor_retry_count": 3,
        "logging_config": {"enable_access_log": False},
    }


def _scaling(wanted: AutoscalingSettings) -> dict[str, Any]:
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
        "policy": {"policy_function": autoscale_by_sequences},
    }
