"""`llamabind doctor`."""

import platform

import click

import llamabind as lb
from llamabind.cli.shared import write

_KERNELS = {
    "amx": "amx: llama.cpp's AMX matmuls for the weight types that they support, and avx512 for the rest",
    "avx512": "avx512: llamabind's, with AVX-512 VNNI",
    "vnni": "vnni: llamabind's, with AVX-VNNI",
    "avx2": "avx2: llamabind's",
    "upstream": "upstream: only llama.cpp's",
}


@click.command("doctor")
def command() -> None:
    """Describe this installation and its devices.

    It shows the versions, the CPU kernels, and why each backend did or did not load.
    """
    write(f"llamabind  {lb.__version__}\n")
    write(f"Python     {platform.python_version()} on {platform.platform()}\n")

    from llamabind.backend import system
    from llamabind.runtime import devices, host

    build = system.build()
    write(
        f"llama.cpp  {build.source}, NOT the pin {build.pin}\n"
        if build.source
        else f"llama.cpp  {build.pin}\n"
    )
    for part in build.left_out:
        write(f"left out   {part}\n")
    for guard in build.unguarded:
        write(f"unguarded  {guard}\n")
    write(f"libraries  {build.folder}\n")
    for folder in system.plugins().values():
        write(f"plug-in    {folder}\n")
    write(f"CPU        {system.describe_cpu()}\n")
    write(f"kernels    {_KERNELS[system.kernels()]}\n")
    if others := [name for name in system.available_kernels() if name != system.kernels()]:
        write(f"           LLAMABIND_KERNELS can also be {', '.join(others)}\n")
    write(f"threads    {host.default_threads()}\n\n")
    listed = {"cpu", *devices.all_gpus()}
    for backend in ("cpu", *devices.GPU_BACKENDS):
        handles = devices.handles(backend)
        state = "loaded" if handles else f"not available: {devices.why_missing(backend)}"
        write(f"{backend:<10} {state}\n")
        for reason in system.unsupported_cards(backend) if handles else []:
            write(f"{'':<10} not used: {reason}\n")
        for name, handle in handles.items():
            if name not in listed:
                write(f"{'':<10} {name} is a card that cuda also drives, and cuda is preferred\n")
                continue
            try:
                device = devices.describe(name, handle)
                memory = f"{device.memory_free >> 20:,} of {device.memory_total >> 20:,} MiB free"
                write(f"{'':<10} {name}: {device.description}, {memory}\n")
            except lb.BackendError as error:
                write(f"{'':<10} {error}\n")
    for name, command in system.unused_gpus().items():
        write(f"unused     No backend uses the {name}. With llamabind's index, run: {command}\n")
