"""`headrace copies`, which lists and removes the packed copies in the default place."""

from typing import Annotated

import typer

from headrace.core.sizes import format_size

commands = typer.Typer()


@commands.callback(invoke_without_command=True)
def copies(context: typer.Context) -> None:
    """List the packed copies in the default place, or remove one."""
    if context.invoked_subcommand:
        return
    from headrace.weights.default_place import list_copies

    listed = list_copies()
    if not listed:
        print("There are no packed copies in the default place.")
    for copy in listed:
        state = "" if copy.is_finished else ", unfinished"
        print(f"{copy.path.name}: {format_size(copy.disk_bytes)}{state}")
        print(f"  model  {copy.model}" + (f" --revision {copy.commit}" if copy.commit else ""))
        print(f"  flags  {copy.flags or 'unknown'}")
        print(f"  path   {copy.path}")


@commands.command()
def remove(names: Annotated[list[str], typer.Argument(help="Names or paths that `headrace copies` lists.")]) -> None:
    """Remove packed copies, finished or not. A server that is already running on one is not disturbed."""
    from headrace.weights.default_place import remove_copy

    for name in names:
        copy = remove_copy(name)
        print(f"Removed {copy.path.name} ({format_size(copy.disk_bytes)})")
