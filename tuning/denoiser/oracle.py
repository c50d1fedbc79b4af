"""The folder of an oracle: a denoiser's files, with no weights."""

from pathlib import Path

from outrider.platform.config import DecoderConfig
from outrider.platform.errors import InputError
from outrider.platform.models.families import ORACLE_KEY, OWN_VERSION
from outrider.platform.tasks import TASKS
from outrider.tuning.denoiser import task_files
from outrider.tuning.output import Output, open_output
from outrider.tuning.output.names import DECODER, DENOISER_FILES, EXPERIMENT


def write_oracle(folder: Path, canvas: int = task_files.CANVAS) -> str:
    with open_output(folder, _check) as out, out.replacing(keep_previous=False) as staged:
        # An oracle has no layers. This shape only gives the cache a size.
        config = task_files.task_config(layers=1, width=8, block_size=4, canvas=canvas)
        config.update({ORACLE_KEY: {"version": OWN_VERSION}})
        config.save_pretrained(staged)
        task_files.write_tokenizer(staged)
        task_files.write_prompts(staged, task_files.held_out_prompts(list(TASKS)), canvas)
        DecoderConfig(model=out.address, method="plain").write(staged / DECODER)
    return out.address


def _check(out: Output) -> None:
    config = out.folder / "config.json"
    if (out.folder / EXPERIMENT).exists() or (config.exists() and ORACLE_KEY.encode() not in config.read_bytes()):
        raise InputError(f"{out.address} holds another model, which this would replace. Give another --out.")
    out.check(DENOISER_FILES)
