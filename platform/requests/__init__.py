"""The one path from the body of an OpenAI request to engine requests. The server, `bench` and `tune` all use it.

`protocol` checks a body without any model. `processor` then applies one model's chat template, tool-call format and
sampling defaults, for which it needs the tokenizer and the config, and no weights. Nothing here knows of HTTP.
"""
