"""Writes an oracle's folder, which has a denoiser's config and tokenizer, and no weights."""

from pathlib import Path

from outrider.platform.config import DecoderConfig
from outrider.platform.core.errors import InputError
from outrider.platform.models.diffusion.families import DENOISER_FORMAT_VERSION, ORACLE_KEY
from outrider.platform.tasks import TASKS
from outrider.tuning.output import OutputFolder, open_output
from outrider.tuning.output.names import DECODER, DENOISER_FILES, EXPERIMENT
from outrider.tuning.training.tasks.denoiser import model_files


def write_oracle(folder: Path, canvas: int = model_files.CANVAS) -> str:
    with open_output(folder, _check) as out, out.replacing(keep_previous=False) as staged:
        # An oracle has no layers. This shape only gives the cache a size.
        config = model_files.task_config(layers=1, width=8, block_size=4, canvas=canvas)
        config.update({ORACLE_KEY: {"version": DENOISER_FORMAT_VERSION}})
        config.save_pretrained(staged)
        model_files.write_tokenizer(staged)
        model_files.write_prompts(staged, model_files.held_out_prompts(list(TASKS)), canvas)
        DecoderConfig(model=out.address, method="plain").write(staged / DECODER)
    return out.address


def _check(out: OutputFolder) -> None:
    config = out.folder / "config.json"
    if (out.folder / EXPERIMENT).exists() or (config.exists() and ORACLE_KEY.encode() not in config.read_bytes()):
        raise InputError(f"{out.address} holds another model, which this would replace. Give another --out.")
    out.check(DENOISER_FILES)
