"""Prints a made-up log of one application, which has a model extract JSON from each text of a prompt file.

A public prompt set has no system prompt or reply format of its own, as an application's traffic does.
"""

import argparse
import json
from pathlib import Path

from outrider.platform.prompts import load_prompts

SYSTEM_PROMPT = (
    "You index word problems for a tutoring site. Do not solve the problem. Reply with one JSON object that has the "
    'keys "topic", "people", "quantities" (a list of objects with "value" and "unit") and "asked_for".'
)


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("prompts", type=Path, help="a file of word problems, such as GSM8K")
    for prompt in load_prompts(flags.parse_args().prompts):
        messages = [{"role": "system", "content": SYSTEM_PROMPT}, {"role": "user", "content": prompt.text}]
        print(json.dumps({"messages": messages, "temperature": 0, "max_tokens": 192}))


if __name__ == "__main__":
    main()
