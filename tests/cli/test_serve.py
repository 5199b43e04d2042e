"""The flags of `llamabind serve`, on the app that it would run."""

import uvicorn

from llamabind.server import http_client
from tests.cli.test_commands import run


def test_settings_reach_one_model_or_all(quick, monkeypatch):
    apps = []
    monkeypatch.setattr(uvicorn, "run", lambda app, **options: apps.append(app))
    flags = ["--set", "small.n_ctx=256", "--set", "defaults.max_tokens=2", "--parse-special"]
    assert run("serve", f"small={quick.path}", f"roomy={quick.path}", *flags).exit_code == 0
    models = apps[0].state.service.models
    try:
        with http_client(apps[0]) as http:

            def ask(model, prompt):
                return http.post(
                    "/v1/completions", json={"model": model, "prompt": prompt, "ignore_eos": True}
                )

            usage = ask("roomy", "<|im_start|>").json()["usage"]
            assert (usage["prompt_tokens"], usage["completion_tokens"]) == (1, 2)
            assert "length is 256" in ask("small", " a" * 300).text
            assert "length is 8192" in ask("roomy", " a" * 9000).text  # all that it was trained for
    finally:
        models.close()


def test_settings_that_repeat_or_nest(monkeypatch):
    seen = []
    monkeypatch.setattr(uvicorn, "run", lambda app, **options: None)
    monkeypatch.setattr("llamabind.server.create_app", lambda specs, **_: seen.append(specs["m"]))
    settings = ["m.aliases=a", "m.aliases=b", 'defaults.logit_bias={"5": -9}']
    settings += ["defaults.template-args.a-b=false", "defaults.template_args.c=1"]
    run("serve", "m=m.gguf", *(f"--set={setting}" for setting in settings))
    defaults = {"logit_bias": {5: -9}, "template_args": {"a-b": False, "c": 1}}
    assert (seen[0]["aliases"], seen[0]["defaults"]) == (["a", "b"], defaults)


def test_an_adapter_keeps_the_name_that_it_is_given(monkeypatch):
    seen = []
    monkeypatch.setattr(uvicorn, "run", lambda app, **options: None)
    monkeypatch.setattr("llamabind.server.create_app", lambda specs, **_: seen.append(specs["m"]))
    run("serve", "m=m.gguf", "--set", "m.adapters.my-lora=a.gguf", "--set", "defaults.top-k=3")
    assert (seen[0]["adapters"], seen[0]["defaults"]) == ({"my-lora": "a.gguf"}, {"top_k": 3})
