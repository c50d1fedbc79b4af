"""Bounds far above real use, so that a wrong or hostile file ends in a message and not in exhausted memory."""

MAX_FILE_BYTES = 1 << 30  # after decompression
MAX_PROMPTS = 5_000_000
MAX_PROMPT_LENGTH = 10_000_000  # characters, or token ids
MAX_NESTING = 200
