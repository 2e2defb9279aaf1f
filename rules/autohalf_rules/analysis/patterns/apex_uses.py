"""How a project uses NVIDIA's apex."""

import ast
import re
from collections.abc import Iterator

from ..origins import origins
from ..project import Project
from ..source import Source, last_name

# What autohalf.apex holds, by module. A test compares the two.
REPLACED = {
    "amp": """_amp_state disable_casts float_function half_function initialize load_state_dict master_params
        promote_function register_float_function register_half_function register_promote_function scale_loss
        state_dict""",
    "fp16_utils": """BN_convert_float FP16_Optimizer master_params_to_model_params model_grads_to_master_grads
        network_to_half prep_param_lists to_python_float tofp16""",
    "normalization": "FusedLayerNorm FusedRMSNorm MixedFusedLayerNorm MixedFusedRMSNorm",
    "optimizers": "FP16_Optimizer FusedAdam FusedSGD",
    "parallel": "DistributedDataParallel SyncBatchNorm convert_syncbn_model",
}
_INNER_MODULES = re.compile(r"(?<=normalization)\.fused_layer_norm\b|(?<=parallel)\.distributed\b")


def is_replaced(name: str) -> bool:
    """Of a dotted name that starts with `apex`."""
    module, member = [*_INNER_MODULES.sub("", name).split(".")[1:], "", ""][:2]
    return not module or (module in REPLACED and member in ("", "*", *REPLACED[module].split()))


def apex_calls(project: Project) -> Iterator[tuple[Source, ast.Call, str]]:
    """Each with its name below `apex`, whether it has been migrated or not."""
    if any("apex" in source.text for source in project.sources.values()):
        for source, call in project.calls:
            for name in project.full_names(source, call.func):
                if name.removeprefix("autohalf.").startswith("apex."):
                    yield source, call, name.removeprefix("autohalf.")


def stated_settings(project: Project) -> dict[str, object]:
    """The level and the loss scale that `amp.initialize` is plainly given."""
    settings: dict[str, object] = {}
    for source, call, name in apex_calls(project):
        given = dict(zip(("models", "optimizers", "enabled", "opt_level"), call.args, strict=False))
        given |= {keyword.arg or "": keyword.value for keyword in call.keywords}
        for option in ("opt_level", "loss_scale") if name == "apex.amp.initialize" else ():
            found = origins(project, source, given[option]) if option in given else []
            value = getattr(found[0][1], "value", None) if len(found) == 1 else None
            if option == "opt_level" and value in ("O0", "O1", "O2", "O3"):
                settings["level"] = value
            elif (
                option == "loss_scale"
                and isinstance(value, str | int | float)
                and re.fullmatch(r"[1-9]\d*(\.\d*)?", str(value))
            ):
                settings["loss_scale"] = float(value)
    return settings


def has_old_wrapper(project: Project) -> bool:
    return any(last_name(call.func) == "FP16_Optimizer" for _, call, _ in apex_calls(project))
