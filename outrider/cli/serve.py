import os
import socket
import sys
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated

from typer import Option

from outrider.cli.flags import DecoderFlags, only_given, parse_pairs
from outrider.platform.core.errors import InputError
from outrider.serve.imports import gc_paused


def serve(
    decoding: DecoderFlags,
    host: Annotated[str, Option(help="The address to listen on. 0.0.0.0 is every interface.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    name: Annotated[str | None, Option(help="The `model` of requests. By default, the decoder's model.")] = None,
    replicas: Annotated[int | None, Option(help="Engines. By default, one.")] = None,
    max_queue: Annotated[int | None, Option(help="Sequences that may wait at each. By default, 256.")] = None,
    stream_interval: Annotated[float | None, Option(help="Seconds between chunks. By default, 0.05.")] = None,
    api_key: Annotated[list[str] | None, Option(help="A key to ask for. OUTRIDER_API_KEY keeps it out of ps.")] = None,
    api_key_file: Annotated[Path | None, Option(help="A file of keys, one on each line.")] = None,
    limit: Annotated[list[str] | None, Option(metavar="KEY=VALUE", help="A limit on requests.")] = None,
    single_tenant: Annotated[
        bool,
        Option(
            "--single-tenant",
            help="Share all cached prefixes and learned drafts between callers, who can then infer each other's text.",
        ),
    ] = False,
) -> None:
    """Serve a decoder behind the OpenAI API, on Ray Serve."""
    with _bound(host, port) as listener:
        with gc_paused():
            config = decoding.resolve()
            from outrider.serve.api_keys import API_KEY_VARIABLE, read_api_keys

        keys = read_api_keys(api_key_file, api_key or ())
        os.environ.pop(API_KEY_VARIABLE, None)  # or Ray's processes would inherit it
        from outrider.serve.settings import ModelDeployment, ServerSettings

        size = only_given({"replicas": replicas, "max_queue": max_queue, "stream_interval_s": stream_interval})
        offer = ModelDeployment(config.model if name is None else name, config, **size)
        settings = ServerSettings([offer], parse_pairs("--limit", limit), single_tenant=single_tenant)  # type: ignore[arg-type]
        address, port = listener.getsockname()[:2]
        if not keys and not ip_address(address).is_loopback:
            print(
                f"Anyone who can reach {address} can use this server. Set {API_KEY_VARIABLE} to stop that.",
                file=sys.stderr,
            )
        url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
        with gc_paused():
            from outrider.serve.deployment.standalone import run_standalone

        run_standalone(settings, listener, keys, lambda: print(f"Serving {offer.name} at {url}", flush=True))


def _bound(host: str, port: int) -> socket.socket:
    """Held from the start, so that nothing takes it while the models load. Until then it refuses connections."""
    try:
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # IPv4, if it has both
        listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # despite a last run's closed connections
        listener.bind(address)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)  # or a second server could bind it too
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or "it is not an address"
        raise InputError(f"Cannot listen on {host} port {port}: {cause}. Choose another --port or --host.") from None
    return listener
