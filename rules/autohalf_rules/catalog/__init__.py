"""One rule a file. A file's docstring is what `autohalf rules` shows."""

from . import (
    batch_split,
    cast_inference,
    cast_training,
    compile_models,
    convolutions,
    cuda_graphs,
    deferred_reads,
    fused_attention,
    fused_clipping,
    fused_loss,
    fused_norm,
    fused_optimizer,
    grads_to_none,
    loader_workers,
    loss_scaling,
    non_blocking,
    overlapped_copies,
    precision_lists,
    stored_weights,
    tf32,
    whole_step,
)

RULES = {
    module.RULE.name: module.RULE
    for module in (
        cast_training,
        cast_inference,
        loss_scaling,
        precision_lists,
        tf32,
        stored_weights,
        deferred_reads,
        fused_attention,
        fused_norm,
        fused_loss,
        fused_clipping,
        fused_optimizer,
        grads_to_none,
        convolutions,
        loader_workers,
        non_blocking,
        overlapped_copies,
        compile_models,
        cuda_graphs,
        whole_step,
        batch_split,
    )
}
