"""Look-up's search, as its kernel and the runtime both know it.

A sequence's *history* is its tokens, as int32. A *match* is the longest run of them that both ends the text
and ends earlier in it, and of equals the latest. It is MATCH_WORDS numbers: its length, and the tokens that
followed it, where text that runs into its own copy repeats. Without a match they are all 0.
"""

from strata_compile.formats.kernels.scratch import WINDOW_TOKENS

LEAST_MATCHED, MOST_MATCHED = 2, 32  # a warp compares the most at once
MATCH_WORDS = WINDOW_TOKENS
# A block searches a tile at a time. Each that has any reports its own match, and later ones have later tiles.
TILE_TOKENS, SEARCH_BLOCKS = 4096, 16
