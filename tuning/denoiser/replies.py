"""A model's own replies, as the text on which it is converted."""

from dataclasses import replace
from pathlib import Path

from outrider.pipelines.decoder import Decoder
from outrider.platform.errors import InputError
from outrider.platform.models.checkpoint import Checkpoint
from outrider.platform.models.decoder import is_native
from outrider.platform.prompts import sample
from outrider.tuning.measure import Progress
from outrider.tuning.training.example import Text, prompt_key
from outrider.tuning.training.experiment import Experiment
from outrider.tuning.training.teacher import Teacher
from outrider.tuning.training.texts import append_text, read_texts


class Replies:
    def __init__(self, experiment: Experiment) -> None:
        """Makes every refusal that needs no model loaded."""
        self._config = replace(experiment.decoder, method="plain", options={})
        self.checkpoint = _convertible(Checkpoint(self._config.model_source))
        if experiment.params.stops:
            raise InputError("Training text ends only at an end token or --max-tokens. Leave --stop out.")
        if self._config.draft or self._config.placement != "local":
            raise InputError("A conversion runs one model in this process. Leave draft and placement out.")
        source = Decoder(self._config)
        prompts = sample(experiment.prompts, experiment.limit)
        jobs = (source.job(prompt, experiment.params, experiment.raw) for prompt in prompts)
        self._jobs = {prompt_key(ids, params.max_tokens): (ids, params) for ids, params in jobs}
        if len(self._jobs) < 2:
            raise InputError("Training needs at least two different prompts, since one is held out. Give more.")
        self._end_ids = source.tokenizer.end_ids
        source.check_weights(with_draft=False)

    def write(self, path: Path, progress: Progress) -> list[Text]:
        """Those that the file lacks. All are returned, in order of key, which is as good as shuffled."""
        texts = {key: text for key, text in read_texts(path).items() if key in self._jobs}
        missing = {key: job for key, job in self._jobs.items() if key not in texts}
        for example in Teacher(self._config, taps=()).write(missing, self._end_ids):
            append_text(path, example.text)
            texts[example.text.key] = example.text
            progress("writing the training text", len(texts), len(self._jobs))
        return [texts[key] for key in sorted(texts)]


def _convertible(checkpoint: Checkpoint) -> Checkpoint:
    if checkpoint.denoising:
        raise InputError(f"{checkpoint.name} is already a diffusion model. Give a causal one.")
    if not is_native(checkpoint.config):
        raise InputError(
            f"{checkpoint.name} ({checkpoint.config.model_type}) cannot run under block attention. "
            "Give a Llama, Mistral, Qwen2 or Qwen3 model."
        )
    if not any((checkpoint.folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
        raise InputError(f"{checkpoint.name} has no tokenizer files, so it cannot be given a mask token. Add them.")
    return checkpoint
