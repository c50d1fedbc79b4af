import json
from dataclasses import asdict, replace
from typing import Annotated

from typer import Option

from outrider.cli.flags import Concurrency, DecoderFlags, Json, PromptFlags, SamplingFlags
from outrider.cli.progress import progress_bar


def bench(
    decoding: DecoderFlags,
    sampling: SamplingFlags,
    source: PromptFlags,
    methods: Annotated[str | None, Option(metavar="A,B", help="By default, the decoder's own method.")] = None,
    peers: Annotated[str, Option(metavar="A,B", help="Other engines: transformers, llama.cpp.")] = "",
    concurrency: Concurrency = 1,
    repeats: Annotated[int, Option(min=1, max=1000, help="Runs over the prompts, each from scratch.")] = 2,
    as_json: Json = False,
) -> None:
    """Compare methods with plain decoding, and with other engines."""
    config = replace(decoding, set=None).resolve()
    prompts, params = source.resolve(sampling, built_in=8), sampling.resolve(max_tokens=128)
    from outrider.dashboards import terminal
    from outrider.pipelines.decoder import Decoder
    from outrider.pipelines.method import find_method
    from outrider.tuning import bench

    setups = bench.setups_for(_names(methods or config.method), decoding.options)
    if own := setups.get(find_method(config.method).name):
        setups[own.method] = replace(own, options=config.options | own.options)
    with Decoder(replace(config, method="plain", options={})) as decoder, progress_bar() as progress:
        comparison = bench.bench(
            decoder,
            setups,
            source.fitting(prompts, decoder),
            params,
            raw=source.raw,
            concurrency=concurrency,
            repeats=repeats,
            peers=_names(peers),
            progress=progress,
        )
    if as_json:
        rows = [asdict(row) for row in comparison.rows]
        print(json.dumps({"version": bench.FORMAT_VERSION, "rows": rows, "conditions": comparison.conditions}))
    else:
        terminal.show_comparison(comparison)


def _names(listed: str) -> list[str]:
    return [name.strip() for name in listed.split(",") if name.strip()]
