"""Other ways to split the same effective batch, through the script's own flags."""

import ast
import re

from autohalf_rules import Analysis

from .measurement import Measurement


def batch_splits(original: Measurement, analysis: Analysis) -> dict[int, tuple[str, ...]]:
    """By number of accumulation steps, the arguments that ask for it.

    Names only nominate a flag. Its value has to match what the original was seen to do, and each trial is then checked
    for the same samples, schedule and losses.
    """
    micro_batch, passes = original.batch_size, original.passes_per_step
    if not micro_batch or original.has_batch_statistics:
        return {}
    total = micro_batch * passes
    flags = original.flags
    accumulation = [flag for flag, value in flags.items() if re.search(r"acc|update.?freq", flag) and value == passes]
    sizes = [
        flag
        for flag, value in flags.items()
        if re.search(r"batch|\b(m?bs|bsz)\b", flag, re.IGNORECASE)
        and not re.search(r"eval|val|test|pred|dev\b", flag)
        and flag not in accumulation
        and value in (micro_batch, total)
    ]
    if len(accumulation) != 1 or len(sizes) != 1:
        return {}
    if not _length_is_independent(accumulation[0], micro_batch in original.loader_batch_sizes, analysis):
        return {}

    # With one pass a step, the flag could mean either. Dividing it by the accumulation shows that it is the total.
    is_total = flags[sizes[0]] != micro_batch if passes > 1 else _is_divided(sizes[0], accumulation[0], analysis)
    splits = {}
    for count in range(1, min(total, 2 * passes) + 1):
        if total % count == 0 and count != passes:
            splits[count] = (accumulation[0], str(count), *(() if is_total else (sizes[0], str(total // count))))
    return splits


def _attribute(flag: str) -> str:
    return flag.lstrip("-").replace("-", "_")


def _length_is_independent(flag: str, batches_come_from_loader: bool, analysis: Analysis) -> bool:
    """A run counted in forward passes would make another number of updates, which no short trial sees."""
    for site in analysis.backward_sites:
        loop = next((node for node in site.source.enclosing(site.call) if isinstance(node, ast.For | ast.While)), None)
        if loop is None:
            continue
        counted = ast.unparse(loop.iter if isinstance(loop, ast.For) else loop.test)
        if _attribute(flag) in counted or ("range(" in counted and "acc" in counted):
            return True
        if "range(" in counted or isinstance(loop, ast.While):
            return False
    return batches_come_from_loader


def _is_divided(size_flag: str, accumulation_flag: str, analysis: Analysis) -> bool:
    pattern = re.compile(
        rf"{re.escape(_attribute(size_flag))}\s*//?=?\s*[\w.]*{re.escape(_attribute(accumulation_flag))}"
    )
    return any(pattern.search(source.text) for source in analysis.project.sources.values())
