"""Runs evaluation and inference in 16 bits.

    with torch.no_grad():
        with autohalf.autocast():
            logits = model(x)

It covers model calls under no_grad or inference_mode, those after `.eval()`, and every model call of a script that
trains nothing. Reported metrics then move by 16-bit rounding; ignore this rule to evaluate in fp32.
"""

from collections.abc import Iterator

from ..analysis import Analysis
from ..analysis.patterns.hazards import training_without_gradients
from ..blocks import block_finding, own_precision
from ..findings import Finding, Options, Rule


def find(analysis: Analysis, options: Options) -> Iterator[Finding]:
    if (sign := analysis.existing_precision) and sign.is_driver:
        return  # the framework's models are cast wherever it runs them, and the script's other models nowhere
    hazard = None if analysis.backward_sites else training_without_gradients(analysis.project)
    for source, call, is_inference in analysis.other_model_calls:
        if analysis.existing_precision and not is_inference:
            continue
        refusal = None if is_inference else "no loss was traced to this call, and it is not under no_grad or .eval()"
        refusal = own_precision(analysis, options, source, call) or refusal
        refusal = str(hazard) if hazard else refusal
        yield block_finding(analysis, source, call, f"evaluation runs at {options.precision}", refusal)


RULE = Rule("cast-inference", __doc__, find, is_needed=lambda options: bool(options.precision))
