"""Ops by kind, under their canonical names. The tables hold on both CPU and CUDA, whose autocast lists differ."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


LAYERS = _names("linear conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d conv_tbc convolution")
PRODUCTS = _names("matmul mm bmm addmm baddbmm addbmm mv addmv einsum tensordot multi_dot chain_matmul")
ATTENTION = _names("scaled_dot_product_attention multi_head_attention_forward")
# nn.MultiheadAttention reaches the runtime as one call, which a black-listed part keeps in fp32 as a whole.
ATTENTION_PARTS = _names("linear matmul bmm baddbmm softmax scaled_dot_product_attention")
RECURRENT = _names("lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell")
GATHERS = _names("index_select gather take_along_dim __getitem__")
LOOKUPS = _names("embedding embedding_bag")
ROW_NORMS = _names("layer_norm rms_norm")
RUNNING_STATISTICS = _names("batch_norm instance_norm")
OTHER_NORMS = _names("group_norm")

# Their results leave fp16's range. bf16 has fp32's range, so O2 lets them stay in it.
WIDE_RANGE = _names("pow square float_power mean nanmean reciprocal rsqrt softplus cosh sinh")

_REDUCTIONS = """
    sum nansum prod cumsum cumprod logsumexp logcumsumexp norm vector_norm matrix_norm frobenius_norm nuclear_norm
    std var std_mean var_mean dist cdist pdist pairwise_distance cosine_similarity normalize renorm trace trapezoid
    cumulative_trapezoid dot vdot vecdot inner outer ger addr kron cov corrcoef lp_pool1d lp_pool2d lp_pool3d
    local_response_norm bilinear index_add index_reduce scatter_add scatter_reduce segment_reduce
"""
# Steep or saturating: sigmoid rounds to exactly 1 from 6 up in bf16, and a logarithm then fails.
_SENSITIVE = """
    exp exp2 expm1 log log2 log10 log1p xlogy xlog1py logit sigmoid log_sigmoid log_softmax softmin gumbel_softmax
    erfinv erfc lgamma gammaln digamma polygamma acos asin atanh acosh arccos arcsin arctanh arccosh tan ndtri log_ndtr
    grid_sample affine_grid multinomial
"""
_LOSSES = """
    cross_entropy nll_loss binary_cross_entropy binary_cross_entropy_with_logits mse_loss l1_loss smooth_l1_loss
    huber_loss kl_div ctc_loss poisson_nll_loss gaussian_nll_loss cosine_embedding_loss hinge_embedding_loss
    margin_ranking_loss multi_margin_loss multilabel_margin_loss multilabel_soft_margin_loss soft_margin_loss
    triplet_margin_loss triplet_margin_with_distance_loss
"""
LOSSES = _names(_LOSSES)
NO_16_BIT_KERNEL = _names("""
    fft ifft fft2 ifft2 fftn ifftn rfft irfft rfft2 irfft2 rfftn irfftn hfft ihfft hfft2 ihfft2 hfftn ihfftn stft istft
    complex polar view_as_complex inv inv_ex inverse pinv pinverse solve solve_ex solve_triangular lstsq
    svd svdvals svd_lowrank pca_lowrank qr geqrf orgqr ormqr householder_product eig eigh eigvals eigvalsh cholesky
    cholesky_ex cholesky_solve cholesky_inverse lu lu_factor lu_factor_ex lu_solve det logdet slogdet matrix_exp
    matrix_power matrix_rank cond tensorinv tensorsolve quantile nanquantile histc histogram _sparse_mm _sparse_addmm
    sspaddmm smm hspmm spmm dsmm sparse_coo_tensor sparse_csr_tensor to_sparse numpy __array__ triangular_solve
""")
FP32 = _names(_REDUCTIONS + _SENSITIVE + _LOSSES) | NO_16_BIT_KERNEL

# Given 16-bit and fp32 operands, these raise instead of promoting.
EQUAL_DTYPES = _names("""
    lerp scatter index_put index_copy masked_scatter put cross prelu heaviside isclose allclose equal meshgrid
    cartesian_prod searchsorted slice_scatter select_scatter diagonal_scatter
""")
EQUAL_DTYPES_IN_PLACE = _names("""
    lerp_ scatter_ scatter_add_ scatter_reduce_ index_put_ index_copy_ index_add_ index_reduce_ masked_scatter_ put_
    addmm_ addmv_ addr_ addbmm_ baddbmm_
""")

# Where a Python number meets a tensor.
OFFSETS = _names("add sub clamp clamp_min clamp_max hardtanh threshold maximum minimum max min fmax fmin")
FACTORS = _names("mul div addcmul addcdiv")
FILLS = _names("masked_fill where fill index_fill pad nan_to_num")

# Tensors that the script makes in an activation's dtype: accumulators, grids, masks, constants.
MADE_LIKE = _names("""
    zeros_like ones_like empty_like full_like rand_like randn_like new_zeros new_ones new_empty new_full new_tensor
""")
MADE = _names("zeros ones empty full rand randn arange linspace logspace eye tensor as_tensor scalar_tensor")

# The ops from which a mask that depends on shapes alone is made. Each gives the same result for the same operands.
MASK_MAKING = _names("""
    ones zeros full arange ones_like zeros_like full_like new_ones new_zeros new_full fill_ tril triu tril_ triu_
    __getitem__ getitem view reshape unsqueeze squeeze expand expand_as repeat t transpose contiguous clone bool byte
    int long float to type type_as cuda logical_not __invert__ invert eq ne lt le gt ge __eq__ __ne__ __lt__ __le__
    __gt__ __ge__ masked_fill masked_fill_ where log mul sub add neg __mul__ __rmul__ __sub__ __rsub__ __add__
    __neg__
""")

# Handlers look at these operands by position. torch's Python functions pass them on so, but its native ones do not.
LEADING_OPERANDS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(MADE_LIKE | {"softmax", "batch_norm", "instance_norm"}, ("input",)),
    **dict.fromkeys(LAYERS, ("input", "weight", "bias")),
    "scaled_dot_product_attention": ("query", "key", "value", "attn_mask"),
    "matmul": ("input", "other"),
    "bmm": ("input", "mat2"),
}


def by_position(name: str, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
    leading = LEADING_OPERANDS.get(name, ())
    for keyword in leading[len(args) :]:
        if keyword not in kwargs:
            break
        args, kwargs = (*args, kwargs[keyword]), {key: value for key, value in kwargs.items() if key != keyword}
    return args, kwargs
