import json
from dataclasses import asdict, replace

from outrider.cli.flags import DecoderFlags, Json, PromptFlags
from outrider.cli.progress import progress_bar
from outrider.platform.errors import OutriderError


def check(decoding: DecoderFlags, source: PromptFlags, as_json: Json = False) -> None:
    """Say whether a model, or a pair, fits this machine, and try it on two short replies."""
    config, prompts = decoding.resolve(), source.resolve(built_in=2)
    from outrider.dashboards import terminal
    from outrider.pipelines.decoder import Decoder
    from outrider.platform.sampling import SamplingParams
    from outrider.tuning.bench import bench, setups_for
    from outrider.tuning.fit import fit

    if config.draft and config.method == "auto" and not config.options:  # auto might not ask the drafter at all
        config = replace(config, method="speculative")
    with Decoder(config) as decoder, progress_bar() as progress:
        fits, setups = fit(decoder), setups_for([config.method], config.options)
        prompts = source.fitting(prompts, decoder)
        rows = bench(decoder, setups, prompts, SamplingParams(max_tokens=24), raw=source.raw, progress=progress).rows
    if as_json:
        print(json.dumps({"models": [asdict(each) for each in fits], "rows": [asdict(row) for row in rows]}))
    else:
        terminal.show_fits(fits)
        terminal.show_rows([replace(row, speedup_by_category={}) for row in rows])
    if any(row.failed for row in rows):
        raise OutriderError("Some requests failed. Run `outrider generate` on the same prompts to see why.")
