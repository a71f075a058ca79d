"""The command line on a stand-in card, with real workers: `python -m support.toy_command ToyBench tune row_sum`."""

import functools
import sys

from loopwright.cli import main
from loopwright.measure.runtime import device
from loopwright.measure.workers import resources
from support import benches

if __name__ == "__main__":
    device._probe = lambda ordinal: "there is no other" if ordinal else benches.toy_card()
    resources.local_resources = functools.partial(resources.local_resources, factory=getattr(benches, sys.argv.pop(1)))
    main()
