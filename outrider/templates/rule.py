"""An acceptance rule for outrider. This rule changes the reply, so it is declared lossy."""

from dataclasses import dataclass

from outrider.parts import Readout, RuleOptions, Tree, option, rule


@dataclass(frozen=True)
class Options(RuleOptions):
    """The rule's options, which users set with --set NAME=VALUE. The base class adds `draft_length`."""

    margin: float = option(0.5, "How far a draft token's logprob may be below the target's", low=0, search=(0, 2))


@rule("my-method", Options, exactness="lossy")
def accept(options: Options, tree: Tree, readout: Readout) -> tuple[list[int], int]:
    """Accepts a draft token that is nearly as likely as the token that the target sampled."""
    rows = [0]  # row 0 is the last committed token, and row i + 1 holds tree.tokens[i]
    for row, token in enumerate(tree.tokens):
        logprob = readout.alternatives[row].get(token, float("-inf"))
        if token != readout.tokens[row][0] and logprob <= readout.logprobs[row] - options.margin:
            break
        rows.append(row + 1)
        tree.count("overruled", int(token != readout.tokens[row][0]))
    return rows, readout.tokens[rows[-1]][0]  # the accepted rows, and the token that follows them
