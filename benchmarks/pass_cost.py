"""What a pass of several tokens costs against a pass of one, for the target and for the draft model."""

import numpy as np
from common import decoder_config, parser, save

from outrider.dashboards import terminal
from outrider.platform.backends.loader import load_model, plan_model
from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.core.segments import Segment
from outrider.platform.profiling.cost import time_pass

WIDTHS = (1, 2, 4, 6, 8, 12, 16)


def main() -> None:
    flags = parser(__doc__, tunable=True)
    flags.add_argument("--context", type=int, default=256, help="tokens in the cache")
    flags.add_argument("--repeats", type=int, default=11, help="rounds over the widths; the median is reported")
    args = flags.parse_args()
    config, results = decoder_config(args), {}
    for role, name in (("target", args.model), ("draft", args.draft)):
        checkpoint = Checkpoint(name)
        model = load_model(checkpoint, plan_model(checkpoint, config, role))
        slots = np.arange(args.context + max(WIDTHS), dtype=np.int32)
        model.run([Segment(slots.tolist(), slots, slots, slots[:0])])
        rounds = [[time_pass(model, width, context=args.context) for width in WIDTHS] for _ in range(args.repeats)]
        results[f"{name}, {model.description}"] = np.median(rounds, 0).tolist()
    save(args.out, {"widths": WIDTHS, "context": args.context, "seconds": results})
    rows = ([name, *(f"{1e3 * s:.1f} ({s / times[0]:.2f}x)" for s in times)] for name, times in results.items())
    terminal.show_table(["ms, by tokens in the pass", *map(str, WIDTHS)], rows)


if __name__ == "__main__":
    main()
