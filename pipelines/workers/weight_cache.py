"""The weight cache, through which decoders in one process hold a model's weights once, each with its own KV cache."""

from collections.abc import Callable
from dataclasses import replace
from typing import Self
from weakref import WeakKeyDictionary

from outrider.pipelines.workers.spec import WorkerSpec
from outrider.platform.backends.cpu.model import CModel
from outrider.platform.backends.loader import ModelPlan
from outrider.platform.core.model import Model

WeightsKey = tuple[object, ...]


def weights_key(spec: WorkerSpec, plan: ModelPlan) -> WeightsKey | None:
    """A value that is equal for workers that can share their weights, or None if this worker cannot share its own."""
    if plan.backend != "c" or spec.num_ranks > 1:
        return None
    return spec.worker_class, spec.device, spec.model, spec.layers, replace(plan, num_kv_slots=0, hybrid_cache=None)


class WeightCache:
    """Knows which models are loaded on the C back end. It keeps none alive: weights are freed with their last user."""

    def __init__(self) -> None:
        self._keys = WeakKeyDictionary[CModel, WeightsKey]()

    def __reduce__(self) -> tuple[type[Self], tuple[()]]:
        """Another process gets an empty cache."""
        return type(self), ()

    def get_or_load(self, spec: WorkerSpec, plan: ModelPlan, load: Callable[[], Model]) -> Model:
        """A model with an empty KV cache of the planned size. `load` is called unless its weights are loaded."""
        key = weights_key(spec, plan)
        loaded = next((model for model, own in list(self._keys.items()) if own == key), None)
        model = loaded.with_new_kv_cache(plan.cache_size) if loaded else load()
        if key and isinstance(model, CModel):
            model.hybrid_cache, self._keys[model] = plan.hybrid_cache, key
        return model
