"""Opens the placement that a config names. Ray is imported only if the config asks for it."""

from typing import Literal

from outrider.actors.placement import DEFAULT_TIMEOUTS, LocalPlacement, Placement, Timeouts
from outrider.platform.core.errors import InputError, unknown_name_error


def open_placement(kind: Literal["local", "ray"], timeouts: Timeouts = DEFAULT_TIMEOUTS) -> Placement:
    if kind == "local":
        return LocalPlacement()
    if kind == "ray":
        try:
            from outrider.actors.ray.placement import RayPlacement
        except ModuleNotFoundError as error:
            if error.name != "ray":
                raise
            raise InputError("Placement 'ray' needs Ray: pip install 'ray[default]', or use 'local'.") from None
        return RayPlacement(timeouts)
    raise unknown_name_error("placement", kind, ["local", "ray"])
