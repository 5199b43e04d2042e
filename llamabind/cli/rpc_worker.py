"""`llamabind rpc-worker`."""

import signal

import click

from llamabind.cli.shared import is_loopback


@click.command("rpc-worker")
@click.option(
    "--host",
    default="127.0.0.1",
    metavar="ADDRESS",
    show_default=True,
    help="The IPv4 address to listen on.",
)
@click.option(
    "--port",
    default=50052,
    type=click.IntRange(1, 65535),
    metavar="PORT",
    show_default=True,
    help="The port to listen on.",
)
@click.option(
    "--device",
    default="auto",
    metavar="DEVICE",
    show_default=True,
    help="The device to offer: auto, cpu, cuda, vulkan or metal.",
)
@click.option(
    "--threads",
    type=click.IntRange(1, 512),
    metavar="N",
    help="The number of CPU threads. The default is the number of physical cores that the "
    "process may use.",
)
def command(host: str, port: int, device: str, threads: int | None) -> None:
    """Run layers for a model on another machine.

    This starts llama.cpp's RPC server, which a program uses with Model(rpc=["host:port"]).
    The protocol has no authentication or encryption: whoever can connect can control this process.
    """
    from llamabind.backend.system import serve_rpc
    from llamabind.runtime.host import default_threads

    if not is_loopback(host):
        click.echo(
            f"Warning: anyone who can reach {host}:{port} can control this process.", err=True
        )
    address = "127.0.0.1" if host == "localhost" else host
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # the call below never returns to Python
    serve_rpc(f"{address}:{port}", device, threads or default_threads())
    raise click.ClickException(
        f"Could not listen on {host}:{port}. Check the address, and that the port is free."
    )
