"""The spellings under which one op reaches the runtime, and the single name that lists use for it."""

_ALIASES = {
    "truediv": "div",
    "true_divide": "div",
    "divide": "div",
    "multiply": "mul",
    "subtract": "sub",
    "clip": "clamp",
    "concat": "cat",
    "concatenate": "cat",
    "expit": "sigmoid",
    "logsigmoid": "log_sigmoid",
    "sdpa": "scaled_dot_product_attention",
    "rsub": "sub",
    "rdiv": "div",
}
_OPERATORS = ("add", "sub", "mul", "div", "truediv", "pow", "matmul")
_PREFIXES = ("torch.", "nn.", "functional.", "F.", "Tensor.", "aten::", "aten.", "linalg.", "fft.", "special.")


def canonical(name: str) -> str:
    """`torch.nn.functional.softmax`, `special_softmax` and `softmax` are one op, as are `__radd__` and `add`.

    In-place forms keep their trailing underscore.
    """
    for prefix in (*_PREFIXES, "linalg_", "fft_", "special_"):
        name = name.removeprefix(prefix)
    if name.startswith("__") and name.endswith("__"):
        stem = name[2:-2]
        if stem in _OPERATORS:
            name = stem
        elif stem[1:] in _OPERATORS and stem[0] in "ri":
            name = stem[1:] + ("_" if stem[0] == "i" else "")
        else:
            return name
    stem = name.removesuffix("_")
    return _ALIASES.get(stem, stem) + name[len(stem) :]
