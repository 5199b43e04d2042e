"""`llamabind doctor`."""

import platform

import click

import llamabind as lb
from llamabind.cli.shared import write


@click.command("doctor")
def command() -> None:
    """Show this installation, and why each backend did or did not load."""
    write(f"llamabind  {lb.__version__}\n")
    write(f"Python     {platform.python_version()} on {platform.platform()}\n")

    from llamabind.capi import _loader, lib
    from llamabind.runtime import devices, host, native

    write(f"llama.cpp  {_loader.build_info().get('pin')}\n")
    write(f"libraries  {_loader.folder()}\n")
    found = lb.devices()
    variant = next(a.path.stem for a in _loader.attempts if a.backend == "cpu" and not a.problem)
    features = native.text(lib.llama_print_system_info()).partition("CPU : ")[2]
    write(f"CPU        variant {variant.partition('ggml-cpu-')[2] or 'native'}: ")
    write(features.replace(" = 1 |", "").strip() + "\n")
    write(f"threads    {host.default_threads()}\n\n")
    for backend in ("cpu", *devices.GPU_BACKENDS):
        mine = [device for device in found if device.backend == backend]
        write(
            f"{backend:<10} {'loaded' if mine else 'not available: ' + devices.why_missing(backend)}\n"
        )
        for device in mine:
            memory = f"{device.memory_free >> 20:,} of {device.memory_total >> 20:,} MiB free"
            write(f"{'':<10} {device.name}: {device.description}, {memory}\n")
