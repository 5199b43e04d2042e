"""The state of one configured model. It changes only under the registry's lock."""

import contextlib
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import llamabind as lb
from llamabind import checks
from llamabind.embed.encoder import Encoder
from llamabind.engine.isolation.engine import EngineOptions
from llamabind.engine.requests.defaults import Defaults
from llamabind.runtime.lifetime import Handle
from llamabind.server.models.child_probe import ChildProbe

# Seconds between attempts to load a model that keeps failing. The delay doubles each time.
FIRST_DELAY = 0.25
LONGEST_DELAY = 30.0
LONGEST_DELAY_FOR_A_REQUEST = 2.0
ENCODER_OPTIONS = ("pooling", "max_tokens", "truncate")


@dataclass(eq=False)
class ModelEntry:
    """A model's name and configuration, and the object that serves it while it is loaded."""

    name: str
    spec: dict[str, Any] | None  # None for an object that the caller owns
    aliases: list[str] | None = None  # None keeps those of the model that it replaces
    truncate: bool | None = None  # for an encoder's requests; None leaves it to the model
    retired: bool = False  # it was replaced or removed, and is closed after its last request
    successor: "ModelEntry | None" = None  # what replaced it
    model: Any = None
    probe: ChildProbe | None = None  # for an `IsolatedEngine`
    size: int | None = None  # in bytes; None until it is measured
    chosen_options: dict[str, Any] = field(default_factory=dict)  # the options that `size` assumes
    max_length: int | None = None  # in tokens; None until it is configured or has been loaded
    users: list[object] = field(default_factory=list)  # the caller of each request that uses it
    last_used: float = 0
    loading: bool = False
    draining: bool = False  # it takes no new users, because another model needs its memory
    missing: bool = False  # it must be preloaded, or it died, and no load has succeeded since
    unverified: bool = False  # its weights have yet to match its sha256
    delay: float = 0  # seconds of backoff after a failed load
    failed_at: float = -math.inf

    @property
    def open(self) -> bool:
        model = self.model  # read once, since the metrics ask without the lock
        return model is not None and not model.closed

    @property
    def dead(self) -> bool:
        """Whether the server loaded it, and it has closed itself."""
        return self.spec is not None and self.model is not None and self.model.closed

    @property
    def working(self) -> bool:
        probe = self.probe
        return self.open and (probe is None or probe.healthy)

    @property
    def ready(self) -> bool:
        """A model that is merely unloaded is ready, since a request loads it."""
        if self.model is not None:
            return self.working
        return not (self.missing or self.unverified)

    def retry_at(self, for_request: bool) -> float:
        longest = LONGEST_DELAY_FOR_A_REQUEST if for_request else LONGEST_DELAY
        return self.failed_at + min(self.delay, longest)

    def loaded(self, model: Any) -> None:
        self.model, self.last_used = model, time.monotonic()
        self.probe = ChildProbe(model) if isinstance(model, lb.IsolatedEngine) else None
        with contextlib.suppress(lb.ClosedError):
            self.max_length = model.max_tokens if isinstance(model, Encoder) else model.max_length
        self.loading = self.missing = self.unverified = False
        self.delay = 0

    def failed(self) -> None:
        assert self.spec
        self.loading, self.size = False, None  # the next attempt may find another file
        self.missing = self.missing or bool(self.spec.get("preload"))
        self.unverified = bool(self.spec.get("sha256"))
        self.failed_at = time.monotonic()
        self.delay = min(max(FIRST_DELAY, 2 * self.delay), LONGEST_DELAY)

    def unload(self) -> Any:
        """Forget the model, and return it for the caller to close outside the lock."""
        self.missing = not self.working
        model, self.model, self.probe = self.model, None, None
        return model


def configure(name: str, model: Any) -> ModelEntry:
    checks.c_string("A model's name", name)
    spec = dict(model) if isinstance(model, Mapping) else {"source": model}
    source, aliases = spec.get("source"), spec.pop("aliases", None)
    entry = ModelEntry(name, None)
    if spec.get("truncate") is not None:
        entry.truncate = checks.flag("truncate", spec["truncate"])
    if aliases is not None:
        aliases = [aliases] if isinstance(aliases, str) else aliases
        entry.aliases = checks.items(f"The aliases of {name}", aliases, "strings")
        for alias in entry.aliases:
            checks.c_string(f"An alias of {name}", alias)
    if isinstance(source, Encoder | lb.Engine | lb.IsolatedEngine):
        options = ["truncate"] if isinstance(source, Encoder) else []
        entry.loaded(source)
    elif isinstance(source, Handle):
        wanted = "an engine, an Embedder, a Reranker, a Classifier or a source"
        raise checks.wrong_type(name, source, wanted)
    else:
        checks.path(f"The source of {name}", source)
        options = ["preload", "isolated", *EngineOptions.__annotations__, *ENCODER_OPTIONS]
        Defaults(spec.get("defaults"))  # reports a typo now, instead of at the first request
        entry.spec, entry.max_length = spec, spec.get("n_ctx")
    for key in spec:
        checks.choice(f"An option of {name}", key, ["source", "aliases", *options])
    return entry
