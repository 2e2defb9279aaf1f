"""One rule a file. A file's docstring is what `autohalf rules` shows."""

from . import (
    cast_inference,
    cast_training,
    cuda_graphs,
    fused_norm,
    fused_optimizer,
    grads_to_none,
    loader_workers,
    loss_scaling,
    non_blocking,
    precision_lists,
    tf32,
)

RULES = {
    module.RULE.name: module.RULE
    for module in (
        cast_training,
        cast_inference,
        loss_scaling,
        precision_lists,
        tf32,
        fused_norm,
        fused_optimizer,
        grads_to_none,
        loader_workers,
        non_blocking,
        cuda_graphs,
    )
}
