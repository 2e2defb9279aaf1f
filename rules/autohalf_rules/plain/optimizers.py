"""`fused=True`, where nothing in the project shows gradients that the fused step cannot take."""

import re
from collections.abc import Iterator

from .. import edits
from ..catalog.fusion.fused_optimizer import FUSED, torch_optimizers
from ..findings import Finding
from .casting import uses_scaler
from .context import Context
from .frameworks import lightning_may_clip

_UNSUITED = {
    r"sparse ?= ?True|sparse_grad": "a gradient is sparse",
    r"\b(cfloat|cdouble|complex64|complex128)\b": "a weight may be complex",
    r"channels_last|Parameter\(.*\.(t\(\)|T\b|transpose|permute)": "a weight may have unusual strides",
    r"torch_xla|apex": "another library steps the optimizer",
}


def find(context: Context) -> Iterator[Finding]:
    text = "\n".join(source.text for source in context.project.sources.values())
    reason = next((reason for pattern, reason in _UNSUITED.items() if re.search(pattern, text)), None)
    sign = context.analysis.existing_precision
    if sign and sign.is_engine:
        reason = sign.reason
    elif lightning_may_clip(context):
        reason = "Lightning does not clip for a fused optimizer, and it may be asked to"
    elif re.search(r"opt\w*\.load_state_dict", text) and (uses_scaler(context) or "GradScaler" in text):
        reason = "GradScaler fails on a fused optimizer that has loaded an unfused checkpoint"
    for source, call in context.project.calls:
        if not (kinds := torch_optimizers(context.analysis, source, call.func)):
            continue
        given = {keyword.arg for keyword in call.keywords}
        own = (
            None
            if given.isdisjoint(("fused", "foreach", "capturable", "differentiable", None))
            else "the script has its own options"
        )
        lacking = None if set(kinds) <= set(FUSED) else "torch has no fused form of it"
        if problem := own or lacking or reason:
            yield Finding(source, call, f"{' or '.join(kinds)} is left alone: {problem}", declined=True)
        else:
            yield Finding(
                source,
                call,
                f"{' or '.join(kinds)} takes a fused step",
                edits.add_keywords(source, call, {"fused": "True"}),
            )
