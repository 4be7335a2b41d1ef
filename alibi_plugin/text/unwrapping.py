"""Books are often saved with a line break every 70 characters or so, which a model should not have to learn."""

import re
from collections.abc import Iterable, Iterator
from itertools import pairwise

_SAMPLE_CHARS = 2**17
_MIN_EVIDENCE = 10  # lines that a paragraph continues after
_SENTENCE_END = re.compile(r"""[.!?]["'”’)\]]* *$""")


def is_hard_wrapped(text: str) -> bool:
    """True where blank lines part paragraphs, whose lines fill one width and mostly stop mid-sentence."""
    lines = [line.rstrip() for line in text[:_SAMPLE_CHARS].split("\n")]
    continued = [line for line, following in pairwise(lines) if line and following]
    paragraph_breaks = sum(1 for line, following in pairwise(lines) if following and not line)
    if len(continued) < _MIN_EVIDENCE or not paragraph_breaks:
        return False
    width = sorted(map(len, continued))[len(continued) * 9 // 10]
    wrapped = sum(0.75 * width <= len(line) <= 1.1 * width and not _SENTENCE_END.search(line) for line in continued)
    return 40 <= width <= 120 and wrapped >= 0.6 * len(continued)


def unwrapped(chunks: Iterable[str]) -> Iterator[str]:
    """One paragraph a line, without the blank lines between them."""
    in_paragraph = False
    for chunk in chunks:
        parts = []
        for line in map(str.strip, chunk.removesuffix("\n").split("\n")):
            if line:
                parts.append(" " + line if in_paragraph else line)
            elif in_paragraph:
                parts.append("\n")
            in_paragraph = bool(line)
        yield "".join(parts)
