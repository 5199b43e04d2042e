"""Replicas of llamabind's app under Ray Serve. Run: serve run ray_serve:app"""

from fastapi import FastAPI
from ray import serve

from llamabind.server import create_app


def make_app() -> FastAPI:
    """Runs in each replica, which loads a model of its own."""
    model = {"source": "HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0", "threads": 1, "n_ctx": 2048}
    return create_app({"smol": model | {"preload": True}})


# Ray's default of 5 requests to a replica would leave the batch nearly empty.
@serve.deployment(num_replicas=2, max_ongoing_requests=64, ray_actor_options={"num_cpus": 1})
@serve.ingress(make_app)
class Replica:
    pass


app = Replica.bind()
