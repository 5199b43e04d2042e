"""Prometheus metrics, in a registry of the app's own."""

from contextlib import suppress

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

import llamabind as lb
from llamabind.server.registry import Registry


class Metrics:
    """One app's counters and gauges."""

    def __init__(self) -> None:
        self._registry = ours = CollectorRegistry()
        self.requests = Counter(
            "llamabind_requests", "Requests", ["route", "status"], registry=ours
        )
        self.first_token = Histogram(
            "llamabind_time_to_first_token_seconds",
            "From a request to its first output",
            ["model"],
            registry=ours,
        )
        self._tokens = Counter(
            "llamabind_tokens",
            "Prompt, cached and completion tokens",
            ["model", "kind"],
            registry=ours,
        )
        self._hits = Counter(
            "llamabind_cache_hits", "Requests that reused a prefix", ["model"], registry=ours
        )
        self._load = Gauge(
            "llamabind_queue", "Queued and active generations", ["model", "state"], registry=ours
        )
        self._loaded = Gauge(
            "llamabind_model_loaded",
            "Whether a model is in memory and alive",
            ["model"],
            registry=ours,
        )

    def count(self, model: str, usage: lb.Usage) -> None:
        for kind in ("prompt", "cached", "completion"):
            self._tokens.labels(model, kind).inc(getattr(usage, f"{kind}_tokens"))
        self._hits.labels(model).inc(usage.cached_tokens > 0)

    def render(self, models: Registry) -> bytes:
        """May wait for a child process."""
        for name, entry in models.entries.items():
            model, working, queued, active = entry.model, entry.working, 0, 0
            if working and entry.users and isinstance(model, lb.Engine | lb.IsolatedEngine):
                with suppress(lb.Error):
                    stats = model.stats()
                    queued, active = stats.queued, stats.active
            self._loaded.labels(name).set(working)
            self._load.labels(name, "queued").set(queued)
            self._load.labels(name, "active").set(active)
        return generate_latest(self._registry)
