"""The `celery batch` commands. Every `celery` command imports this module, so it imports nothing but click."""

import json
from importlib import import_module
from typing import Any

import click

# Each command is the attribute `NAME_command` of its module.
_MODULES = {
    "run": "launching",
    "restart": "launching",
    "stop": "control",
    "abandon": "control",
    "suspend": "members",
    "resume": "members",
    "cancel": "members",
    "rerun": "members",
    "ignore": "members",
    "set-state": "members",
    "show": "reporting",
    "history": "history",
    "skips": "skips",
    "schedules": "schedules",
    "backfill": "backfill",
    "jobs": "reporting",
    "list": "reporting",
    "graph": "reporting",
    "nodes": "reporting",
    "purge": "control",
    "migrate": "control",
}
ARGUMENTS = "batch_celery.arguments"
"""The key in `ctx.meta` of the words that follow `batch`."""


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            return None
        module = import_module(f"{__name__}.{_MODULES[cmd_name]}")
        command: click.Command = getattr(module, f"{cmd_name.replace('-', '_')}_command")
        return command

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta[ARGUMENTS] = list(args)
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.UsageError as error:
            if "--json" in ctx.meta[ARGUMENTS]:
                click.echo(json.dumps({"error": {"type": "UsageError", "message": error.format_message()}}, indent=2))
            raise


@click.group(cls=_Commands)
def batch() -> None:
    """Run and inspect batch jobs."""
