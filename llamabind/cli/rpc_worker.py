"""`llamabind rpc-worker`."""

import signal

import click

from llamabind.cli.shared import is_loopback


@click.command("rpc-worker")
@click.option("--host", default="127.0.0.1", help="The IPv4 address to listen on.")
@click.option("--port", default=50052, type=click.IntRange(1, 65535), help="The port to listen on.")
@click.option("--device", default="auto", help="What to offer: auto, cpu, cuda, vulkan or metal.")
@click.option("--threads", type=click.IntRange(1, 512), help="CPU threads.")
def command(host: str, port: int, device: str, threads: int | None) -> None:
    """Lend this machine's memory and compute to Model(rpc=["host:port"]).

    The protocol has no authentication or encryption: whoever can connect can control this process.
    """
    from llamabind.capi import ffi
    from llamabind.runtime import devices
    from llamabind.runtime import host as machine

    offered = list(devices.select(device).values()) or [devices.handles()["cpu"]]
    serve = devices.rpc_function(
        "start_server", "void (*)(const char *, const char *, size_t, size_t, ggml_backend_dev_t *)"
    )
    if not is_loopback(host):
        click.echo(
            f"Warning: anyone who can reach {host}:{port} can control this process.", err=True
        )
    address = "127.0.0.1" if host == "localhost" else host
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # the call below never returns to Python
    serve(
        f"{address}:{port}".encode(),
        ffi.NULL,
        threads or machine.default_threads(),
        len(offered),
        offered,
    )
    raise click.ClickException(
        f"Could not listen on {host}:{port}. Check the address, and that the port is free."
    )
