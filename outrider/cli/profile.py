"""`outrider profile`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Option

from outrider.cli.console import progress_bar
from outrider.cli.flags import DecoderFlags


def profile(
    out: Annotated[Path, Option(metavar="FILE", help="The JSON file to write.")], decoding: DecoderFlags
) -> None:
    """Time the models on one device, so that a sweep on another machine can predict this machine's speeds."""
    config = replace(decoding.resolve().on_one_device(), method="plain", options={}, pipeline_parallel=1)
    from outrider.tuning.output import OutputFile, input_files

    file = OutputFile(out, "--out", "profile", input_files(config, decoding.config))
    from outrider.dashboards import terminal
    from outrider.pipelines.decoder import Decoder
    from outrider.tuning.replay.profile import measure_profile

    with Decoder(config) as decoder, progress_bar() as progress:
        progress("timing passes", 0, 1)
        measured = measure_profile(decoder)
    with file.replacing() as path:
        measured.write(path)
    terminal.show_profile(measured)
    print(f"Predict with it:  outrider tune SWEEP.yaml --profile {out} --out DIR")
