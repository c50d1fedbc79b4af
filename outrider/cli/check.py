import json
from dataclasses import asdict, replace

from outrider.cli.flags import DecoderFlags, Json, SamplingFlags
from outrider.cli.progress import progress_bar
from outrider.cli.prompt_flags import PromptFlags
from outrider.platform.errors import OutriderError


def check(decoding: DecoderFlags, sampling: SamplingFlags, source: PromptFlags, as_json: Json = False) -> None:
    """Say whether a model, or a pair, fits this machine, and try it on two short replies."""
    config, params = decoding.resolve(), sampling.resolve(max_tokens=24)
    source = replace(source, limit=source.limit or 2)
    prompts = source.resolve(replace(sampling, max_tokens=params.max_tokens))
    from outrider.dashboards import terminal
    from outrider.pipelines.decoder import Decoder
    from outrider.pipelines.heads.finding import method_for, open_head
    from outrider.platform.models.checkpoint import Checkpoint
    from outrider.tuning.bench import bench, setups_for
    from outrider.tuning.fit import fit

    if config.draft and config.method == "auto" and not config.options:  # auto might not ask the drafter at all
        head = open_head(config.draft_source, target := Checkpoint(config.model_source))
        config = replace(config, method=method_for(head) if head else "apd" if target.denoising else "speculative")
    with Decoder(config) as decoder:
        fits, setups = fit(decoder), setups_for([config.method], config.options)
        if not as_json:
            terminal.show_fits(fits)
        work = source.workload(prompts, decoder, params)
        with progress_bar() as progress:  # a lossy method works, whatever it loses
            trial = bench(decoder, setups, work, max_score_loss=1, progress=progress)
        paths = {host: loaded.description for host, loaded in decoder.loaded.items()}
    if as_json:
        models, rows = [asdict(each) for each in fits], [asdict(row) for row in trial.rows]
        print(json.dumps({"models": models, "paths": paths, "rows": rows}))
    else:
        terminal.show_table(["", "path in use"], paths.items(), text_columns=2)
        terminal.show_rows([replace(row, speedup_by_category={}, score_by_category={}) for row in trial.rows])
    for method, why in trial.faults.items():
        raise OutriderError(f"{method} does not work here: {why}.")
