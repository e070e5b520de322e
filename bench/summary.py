"""Runs every race, and estimates decoding on the chip."""

import embed
import estimate
import first_token
import generate
import resnet
import together
import train
import transcribe
import vit
from race import parser, show

if __name__ == "__main__":
    given = parser(__doc__, rounds=3).parse_args()
    # In this order, since a child's peak memory starts at that of its parent, which the later peers enlarge.
    races = [
        race
        for each in (generate, together, first_token, train, embed, resnet, vit, transcribe)
        for race in each.measure(given.threads, given.rounds)
    ]
    show(races, given.threads)
    print()
    estimate.show()
