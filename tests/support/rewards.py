"""Scorers for the tests, as a user would write them."""

import time


def share_of_a(prompt, reply, reference):
    return reply.count("a") / max(1, len(reply))


def last_line_starts_with_a(prompt, reply, reference):
    return float(["", *reply.split()][-1].startswith("a"))


def slow(prompt, reply, reference):
    time.sleep(0.05)
    return last_line_starts_with_a(prompt, reply, reference)


def knows_the_question(prompt, reply, reference):
    return float(prompt == "Why?")


def brevity(prompt, reply, reference):
    return -1 - len(reply)


def picky(prompt, reply, reference):
    if prompt == "raise":
        raise KeyError("no such thing")
    return float("nan") if prompt == "nan" else 0.5
