"""Prometheus metrics, in a separate registry for each app."""

import threading
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

import llamabind as lb
from llamabind.server.models.registry import Registry

_EMPTY_STATS = lb.Stats(0, 0, 0, 0, 0, 0, 0, 0.0)


class Metrics:
    """One app's counters and gauges."""

    def __init__(self) -> None:
        self._registry = ours = CollectorRegistry()
        self.requests = Counter(
            "llamabind_requests", "Requests by route and status", ["route", "status"], registry=ours
        )
        self._first_token = Histogram(
            "llamabind_time_to_first_token_seconds",
            "Seconds from a request's arrival to its first token",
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
        self._queue = Gauge(
            "llamabind_queue", "Queued and active generations", ["model", "state"], registry=ours
        )
        self._loaded = Gauge(
            "llamabind_model_loaded",
            "Whether a model is in memory and alive",
            ["model"],
            registry=ours,
        )
        self._cache_size = {
            unit: Gauge(
                f"llamabind_cache_{unit}",
                f"The {unit} in a tier of the prefix cache (pool is the KV cache)",
                ["model", "tier"],
                registry=ours,
            )
            for unit in ("tokens", "bytes")
        }
        self._tier_hits = Counter(
            "llamabind_cache_tier_hits",
            "Requests whose prefix came from each tier (pool is the KV cache)",
            ["model", "tier"],
            registry=ours,
        )
        self._counted: WeakKeyDictionary[Any, dict[str, lb.Stats]] = WeakKeyDictionary()
        self._lock = threading.Lock()

    def count(self, model: str, generation: lb.Generation, delay: float) -> None:
        """`delay` is the seconds from the request's arrival to the generation's start."""
        usage, timings = generation.usage, generation.timings
        if usage.completion_tokens:
            self._first_token.labels(model).observe(delay + timings.queued + timings.prompt)
        for kind in ("prompt", "cached", "completion"):
            self._tokens.labels(model, kind).inc(getattr(usage, f"{kind}_tokens"))
        self._hits.labels(model).inc(usage.cached_tokens > 0)

    def render(self, models: Registry) -> bytes:
        """Return the text of /metrics. This may wait for a child process."""
        with self._lock:
            for gauge in (self._loaded, self._queue, *self._cache_size.values()):
                gauge.clear()  # to drop the labels of removed models
            for entry in dict.fromkeys(models.entries.values()):
                name, model, working, stats = entry.name, entry.model, entry.working, _EMPTY_STATS
                if working and isinstance(model, lb.Engine | lb.IsolatedEngine):
                    with suppress(lb.Error):
                        stats = model.stats()
                        self._count_hits(name, model, stats)
                self._loaded.labels(name).set(working)
                self._queue.labels(name, "queued").set(stats.queued)
                self._queue.labels(name, "active").set(stats.active)
                self._cache_size["tokens"].labels(name, "pool").set(stats.pool_tokens)
                self._cache_size["bytes"].labels(name, "ram").set(stats.ram_bytes)
                self._cache_size["bytes"].labels(name, "disk").set(stats.disk_bytes)
            return generate_latest(self._registry)

    def count_last_hits(self, name: str, model: Any) -> None:
        """Count an engine's hits since the last scrape, before it is unloaded. This never waits for a child process."""
        if isinstance(model, lb.Engine) and self._lock.acquire(timeout=1):
            try:
                with suppress(lb.Error):
                    self._count_hits(name, model, model.stats())
            finally:
                self._lock.release()

    def _count_hits(self, name: str, engine: Any, stats: lb.Stats) -> None:
        """Add the hits since the last call. An engine's totals reset when its child process restarts."""
        last = self._counted.setdefault(engine, {}).get(name, _EMPTY_STATS)
        if stats.requests < last.requests:
            last = _EMPTY_STATS
        for tier in ("pool", "ram", "disk"):
            added = getattr(stats, f"{tier}_hits") - getattr(last, f"{tier}_hits")
            self._tier_hits.labels(name, tier).inc(max(0, added))
        self._counted[engine][name] = stats
