"""One rule a file. A file's docstring is what `autohalf rules` shows."""

from . import (
    apex,
    batch_split,
    cast_inference,
    cast_training,
    compile_models,
    convolutions,
    cuda_graphs,
    data_parallel,
    direct_forward,
    framework_options,
    grads_to_none,
    loss_scaling,
    precision_lists,
    stored_weights,
    tf32,
    whole_step,
)
from .fusion import fused_attention, fused_clipping, fused_loss, fused_norm, fused_optimizer
from .transfers import deferred_reads, loader_workers, non_blocking, overlapped_copies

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
        direct_forward,
        whole_step,
        batch_split,
        apex,
        framework_options,
        data_parallel,
    )
}
