"""Command classes whose --help shows a switch with no value after it, where typer would show `<bool>`."""

from typing import Any

from typer.core import TyperCommand, TyperGroup


class SwitchAwareCommand(TyperCommand):
    def get_params(self, ctx: Any) -> list[Any]:
        return _without_switch_values(super().get_params(ctx))


class SwitchAwareGroup(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return _without_switch_values(super().get_params(ctx))


def _without_switch_values(params: list[Any]) -> list[Any]:
    for param in params:
        if getattr(param, "is_flag", False):
            param.metavar = ""
    return params
