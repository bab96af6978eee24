"""`quorumlog group`."""

import typer

app = typer.Typer()
