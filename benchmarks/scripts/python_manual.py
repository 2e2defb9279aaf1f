"""English text that comes with Python: the chapters of its language reference."""

import re
from pydoc_data.topics import topics


def sentences(topic):
    """The chapter's prose, without its code and grammar."""
    paragraphs = [" ".join(text.split()) for text in topics[topic].split("\n\n") if not text.startswith(" ")]
    found = [sentence for text in paragraphs for sentence in re.split(r"(?<=\.) (?=[A-Z])", text)]
    return [sentence for sentence in found if sentence.endswith(".") and len(sentence.split()) >= 8]
