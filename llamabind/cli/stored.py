"""`llamabind pull`, `list` and `rm`."""

import click

from llamabind.cli.shared import until_stopped, write


def _size(size: int) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


@click.command("pull")
@click.argument("model")
@click.option("--revision", help="A branch, tag or commit on the hub, in place of main.")
def pull(model: str, revision: str | None) -> None:
    """Fetch the latest of MODEL and convert it, so that it loads offline."""
    from llamabind.files.source import locate

    def fetch() -> None:
        found = locate(model, revision, latest=True)
        path = found.headers(None)[0].path
        for file in filter(None, [path, found.projector(None)]):
            click.echo(click.format_filename(file))

    until_stopped(fetch)


@click.command("list")
def list_() -> None:
    """Show the models that are downloaded or converted, with their sizes."""
    from llamabind.files import inventory

    kept = inventory.everything()
    width = max((len(each.name) for each in kept), default=0)
    for each in kept:
        kind = "download" if each.is_download else "conversion"
        write(f"{each.name:<{width}}  {kind:<10}  {_size(each.size):>9}\n")
    click.echo(f"{_size(sum(each.size for each in kept))} in all", err=True)


@click.command("rm")
@click.argument("model")
@click.option("-y", "--yes", is_flag=True, help="Remove downloads without asking.")
def remove(model: str, yes: bool) -> None:
    """Remove a line of `llamabind list`, or all of a repository."""
    from llamabind.files import inventory

    found = inventory.named(model)
    if not found:
        raise click.ClickException(f"Nothing of {model} is kept here. See `llamabind list`.")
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
