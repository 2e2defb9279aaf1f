"""Matches the lines of two versions of a file in close to linear time. difflib alone is quadratic in the edits."""

import bisect
import collections
import difflib


class LineMatcher(difflib.SequenceMatcher):
    """Lines that occur once in each version cut the file into short stretches, and difflib matches those."""

    def __init__(self, before: list[bytes], after: list[bytes]) -> None:
        super().__init__(None, [], [])
        self.before, self.after = before, after

    def get_matching_blocks(self) -> list[difflib.Match]:
        blocks: list[difflib.Match] = []

        def add(old: int, new: int, size: int) -> None:
            if blocks and (blocks[-1].a + blocks[-1].size, blocks[-1].b + blocks[-1].size) == (old, new):
                blocks[-1] = blocks[-1]._replace(size=blocks[-1].size + size)
            elif size:
                blocks.append(difflib.Match(old, new, size))

        end = len(self.before), len(self.after)
        old_start = new_start = 0
        for old, new in [*_anchors(self.before, self.after), end]:
            left, right = self.before[old_start:old], self.after[new_start:new]
            if left == right:
                add(old_start, new_start, len(left))
            else:
                for block in difflib.SequenceMatcher(None, left, right).get_matching_blocks():
                    add(old_start + block.a, new_start + block.b, block.size)
            add(old, new, (old, new) != end)
            old_start, new_start = old + 1, new + 1
        return [*blocks, difflib.Match(*end, 0)]


def _anchors(before: list[bytes], after: list[bytes]) -> list[tuple[int, int]]:
    """The longest run of unique lines that keep their order."""
    counts = collections.Counter(before), collections.Counter(after)
    position = {line: index for index, line in enumerate(after) if counts[0][line] == counts[1][line] == 1}
    ends: list[int] = []
    chains: list[tuple] = []  # the best chain of each length, as (pair, earlier chain)
    for old, line in enumerate(before):
        if line in position:
            length = bisect.bisect(ends, new := position[line])
            ends[length : length + 1] = [new]
            chains[length : length + 1] = [((old, new), chains[length - 1] if length else ())]
    found, chain = [], chains[-1] if chains else ()
    while chain:
        found.append(chain[0])
        chain = chain[1]
    return found[::-1]
