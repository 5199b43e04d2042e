"""`llamabind pull`, `list` and `rm`."""

import click

from llamabind.cli.shared import MODEL_HELP, until_stopped, write


def _size(size: int) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


@click.command("pull", epilog=MODEL_HELP)
@click.argument("model")
@click.option(
    "--revision",
    metavar="REVISION",
    help="The branch, tag or commit of the Hugging Face repository. The default is main.",
)
def pull(model: str, revision: str | None) -> None:
    """Download or update a model, so that it loads offline.

    It fetches the latest revision, converts it to GGUF if necessary, and prints the file's path.
    """
    from llamabind.files.source import locate

    def fetch() -> None:
        found = locate(model, revision, latest=True)
        path = found.headers(None)[0].path
        for file in filter(None, [path, found.projector(None)]):
            click.echo(click.format_filename(file))

    until_stopped(fetch)


@click.command("list")
def list_() -> None:
    """List the downloaded and converted models and their sizes."""
    from llamabind.files import inventory

    models = inventory.everything()
    width = max((len(each.name) for each in models), default=0)
    for each in models:
        kind = "download" if each.is_download else "conversion"
        write(f"{each.name:<{width}}  {kind:<10}  {_size(each.size):>9}\n")
    click.echo(f"{_size(sum(each.size for each in models))} in all", err=True)


@click.command("rm")
@click.argument("model")
@click.option(
    "-y",
    "--yes",
    is_flag=True,
    help="Delete downloads without asking, although other programs may use them.",
)
def remove(model: str, yes: bool) -> None:
    """Delete a downloaded or converted model.

    MODEL is a name that `llamabind list` shows, or owner/repo for all files of that repository.
    """
    from llamabind.files import inventory

    found = inventory.named(model)
    if not found:
        raise click.ClickException(
            f"{model} has not been downloaded or converted. See `llamabind list`."
        )
    if downloads := [each for each in found if each.is_download and not yes]:
        size = _size(sum(each.size for each in downloads))
        question = (
            f"Other programs may use the {size} of {model} that were downloaded. Remove them?"
        )
        if not click.confirm(question, err=True):
            found = [each for each in found if not each.is_download]
    for each in found:
        size = _size(each.size)
        inventory.delete(each)
        write(f"Removed {each.name} ({size})\n")
