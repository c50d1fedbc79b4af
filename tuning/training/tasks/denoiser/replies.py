"""A model's own replies, as the text on which it is converted."""

from dataclasses import replace
from pathlib import Path

from outrider.pipelines.decoder import Decoder
from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.core.errors import InputError
from outrider.platform.models.registry import is_native
from outrider.platform.prompts import sample_prompts
from outrider.tuning.progress import ProgressCallback
from outrider.tuning.training.data import TrainingText, append_text, prompt_key, read_texts
from outrider.tuning.training.experiment import Experiment
from outrider.tuning.training.features import FeatureExtractor


class ConversionReplies:
    def __init__(self, experiment: Experiment) -> None:
        """Makes every refusal that needs no model loaded."""
        self._config = replace(experiment.decoder, method="plain", options={})
        self.checkpoint = _convertible(Checkpoint(self._config.model_source))
        if experiment.params.stop_strings:
            raise InputError("Training text ends only at an end token or --max-tokens. Leave --stop out.")
        if self._config.draft or self._config.placement != "local":
            raise InputError("A conversion runs one model in this process. Leave draft and placement out.")
        source = Decoder(self._config)
        prompts = sample_prompts(experiment.prompts, experiment.limit)
        jobs = (source.make_job(prompt, experiment.params, experiment.raw) for prompt in prompts)
        self._jobs = {prompt_key(ids, params.max_tokens): (ids, params) for ids, params in jobs}
        if len(self._jobs) < 2:
            raise InputError("Training needs at least two different prompts, since one is held out. Give more.")
        self._end_ids = source.tokenizer.eos_token_ids
        source.check_weights(with_draft=False)

    def write(self, path: Path, progress: ProgressCallback) -> list[TrainingText]:
        """Those that the file lacks. All are returned, in order of key, which is as good as shuffled."""
        texts = {key: text for key, text in read_texts(path).items() if key in self._jobs}
        missing = {key: job for key, job in self._jobs.items() if key not in texts}
        for example in FeatureExtractor(self._config, taps=()).generate(missing, self._end_ids):
            append_text(path, example.text)
            texts[example.text.key] = example.text
            progress("writing the training text", len(texts), len(self._jobs))
        return [texts[key] for key in sorted(texts)]


def _convertible(checkpoint: Checkpoint) -> Checkpoint:
    if checkpoint.denoiser_spec:
        raise InputError(f"{checkpoint.name} is already a diffusion model. Give a causal one.")
    if not is_native(checkpoint.config):
        raise InputError(
            f"{checkpoint.name} ({checkpoint.config.model_type}) cannot run under block attention. "
            "Give a Llama, Mistral, Qwen2 or Qwen3 model."
        )
    if not any((checkpoint.folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
        raise InputError(f"{checkpoint.name} has no tokenizer files, so it cannot be given a mask token. Add them.")
    return checkpoint
