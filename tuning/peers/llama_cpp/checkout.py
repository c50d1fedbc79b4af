"""Finding llama.cpp and running its tools."""

import os
import subprocess
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Self

from outrider.platform.errors import InputError, OutriderError

FIX = "Run `benchmarks/build_llama_cpp.sh DIR` and set LLAMA_CPP_DIR to DIR."


@dataclass(frozen=True)
class Checkout:
    converter: Path
    server: Path
    bench: Path
    quantize: Path

    @classmethod
    def find(cls) -> Self:
        if not (named := os.environ.get("LLAMA_CPP_DIR")):
            raise InputError(f"The llama.cpp peer needs a build made on this machine. {FIX}")
        root = Path(named).expanduser().absolute()
        programs = [root / "build" / "bin" / f"llama-{name}" for name in ("server", "bench", "quantize")]
        files = [root / "convert_hf_to_gguf.py", *programs]
        for file in files:
            if not file.is_file():
                raise InputError(f"LLAMA_CPP_DIR lacks {file}. {FIX}")
        if find_spec("sentencepiece") is None:
            raise InputError("llama.cpp's converter needs sentencepiece. Run `pip install 'outrider[peers]'`.")
        return cls(*files)


def environment() -> dict[str, str]:
    """Ours, less the variables through which llama.cpp would take flags that go unrecorded."""
    return {name: value for name, value in os.environ.items() if not name.startswith(("LLAMA_ARG_", "LLAMA_API_"))}


def run(purpose: str, *command: str | Path) -> str:
    """Run a tool to its end and return its standard output."""
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", env=environment())
    if done.returncode:
        raise failure(purpose, done.stderr)
    return done.stdout


def failure(purpose: str, log: str) -> OutriderError:
    last_lines = "\n".join(log.strip().splitlines()[-6:])
    return OutriderError(f"llama.cpp could not {purpose}. Its log ends:\n{last_lines}")
