"""The corpus index that `outrider index` writes: a suffix automaton in safetensors, tied to one tokenizer."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from outrider.pipelines.speculative.retrieval.corpus import SEPARATOR
from outrider.pipelines.speculative.retrieval.suffix_automaton import CorpusIndex, SuffixAutomaton
from outrider.platform.core.errors import InputError, first_line
from outrider.platform.core.files import refuse_newer_version, write_atomically

if TYPE_CHECKING:
    from outrider.platform.checkpoints.checkpoint import Checkpoint

MAX_TOKENS = 10_000_000
_FORMAT, _VERSION = "outrider-corpus-index", 1
_REMEDY = "Make one: outrider index FILES --model MODEL --out INDEX."


def write_index(path: Path, documents: Iterable[Sequence[int]], model: "Checkpoint") -> dict[str, int]:
    """Writes the index, and returns its counts of documents and tokens. A repeated document is indexed once."""
    distinct, tokens = dict[tuple[int, ...], None](), 0
    for document in map(tuple, documents):
        if document and document not in distinct:
            distinct[document], tokens = None, tokens + len(document)
        if tokens > MAX_TOKENS:
            raise InputError(
                f"The corpus has over {MAX_TOKENS:,} tokens. Index the part that is most like the replies."
            )
    if not tokens:
        raise InputError("The corpus has no text. Name files that have some.")
    automaton = SuffixAutomaton()
    for document in distinct:
        automaton.extend((*document, SEPARATOR))
    frozen, sizes = automaton.freeze(), {"documents": len(distinct), "tokens": tokens}
    metadata = {"version": _VERSION, "model": model.name, "tokenizer": _tokenizer_hash(model), "hash": _hash(frozen)}
    # The metadata goes under one key, as several keys would be written in no fixed order.
    write_atomically(path, save(vars(frozen), {_FORMAT: json.dumps(metadata)}))
    return sizes


def check_index(name: str | None, target: "Checkpoint") -> None:
    """Refuses an index that was made with another tokenizer than the target's. Only the file's header is read."""
    if name is None:
        return
    with _opened(name) as (metadata, _):
        if metadata.get("tokenizer") != _tokenizer_hash(target):
            raise InputError(
                f"{name} was indexed with the tokenizer of {metadata.get('model')}, and {target.name} has another. "
                f"Index the corpus again with --model {target.name}."
            )


def read_index(name: str, vocab_size: int) -> CorpusIndex:
    with _opened(name) as (metadata, file):
        index = CorpusIndex(*(file.get_tensor(field.name) for field in fields(CorpusIndex)))
    if metadata.get("hash") != _hash(index) or not index.is_valid():
        raise InputError(f"{name} is damaged. Index the corpus again.")
    if (largest := max(index.tokens.max(), index.labels.max())) >= vocab_size:
        raise InputError(f"{name} holds token id {largest}, and the target has only {vocab_size} ids. {_REMEDY}")
    return index


@contextmanager
def _opened(name: str) -> Iterator[tuple[dict[str, Any], Any]]:
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    if not path.is_file():
        raise InputError(f"There is no corpus index at {name}. {_REMEDY}")
    try:
        with safe_open(path, "np") as file:
            metadata = json.loads((file.metadata() or {}).get(_FORMAT, "null"))
            version = metadata.get("version") if isinstance(metadata, dict) else None
            refuse_newer_version(name, version, _VERSION)
            if version != _VERSION:
                raise InputError(f"{name} is not a corpus index. {_REMEDY}")
            yield metadata, file
    except (SafetensorError, OSError, TypeError, RecursionError, json.JSONDecodeError) as error:
        raise InputError(f"{name} is not a corpus index, or is cut short ({first_line(error)}). {_REMEDY}") from None


def _tokenizer_hash(model: "Checkpoint") -> str:
    """Leaves out the added tokens, which differ between a base model and its fine-tuned variants."""
    if (tokenizer := model.hf_tokenizer) is None:
        return "none"
    entries = tokenizer.get_vocab().items() - tokenizer.get_added_vocab().items()
    return hashlib.sha256(json.dumps(sorted(entries)).encode()).hexdigest()


def _hash(index: CorpusIndex) -> str:
    digest = hashlib.sha256()
    for array in vars(index).values():
        digest.update(array)
    return digest.hexdigest()
