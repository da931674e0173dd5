"""Transformer Engine's compiled extension, written with torch operators. Any other function of it raises by name."""

import types

import torch

aten = torch.ops.aten
extension = types.ModuleType("transformer_engine_torch")
DTYPES = {  # in the order of the extension's enumeration
    "kByte": torch.uint8,
    "kInt32": torch.int32,
    "kFloat32": torch.float32,
    "kFloat16": torch.float16,
    "kBFloat16": torch.bfloat16,
    "kFloat8E4M3": torch.float8_e4m3fn,
    "kFloat8E5M2": torch.float8_e5m2,
    "kFloat4E2M1": None,
}


class Placeholder(type):
    """A class, enumeration or function of the extension. Its members are numbered as they are asked for."""

    def __getattr__(cls, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return cls.__members__.setdefault(name, len(cls.__members__))

    def __call__(cls, *arguments, **keywords):
        raise NotImplementedError(f"transformer_engine_torch.{cls.__name__} needs a twin in {__file__}")


def placeholder(name, members=()):
    if name.startswith("__"):
        raise AttributeError(name)
    numbered = {member: number for number, member in enumerate(members)}
    return vars(extension).setdefault(name, Placeholder(name, (), {"__members__": numbered}))


def provides(function):
    setattr(extension, function.__name__, function)
    return function


def torch_dtype(code):
    return list(DTYPES.values())[int(code)]


# FP8, with one scale for a tensor, taken from its own values.


@provides
def quantize(x, quantizer, out=None, skip=None):
    from transformer_engine.pytorch import Float8Tensor, Float8TensorStorage

    if quantizer is None:
        return x
    narrow, wide = torch_dtype(quantizer.dtype), x.detach().float()
    peak = torch.cat([wide.abs().flatten(), wide.new_full((1,), 1e-20)]).amax()  # an expert may get no token
    if quantizer.with_amax_reduction:
        torch.distributed.all_reduce(peak, torch.distributed.ReduceOp.MAX, quantizer.amax_reduction_group)
    step = (peak / torch.finfo(narrow).max).reshape(1)
    data = (wide / step).to(narrow).view(torch.uint8).contiguous()
    transpose = fp8_transpose(data) if quantizer.columnwise_usage else None
    if out is not None:
        out._data, out._scale_inv, out._transpose, out._transpose_invalid = data, step, transpose, transpose is None
        return out
    parts = {"data": data, "fp8_scale_inv": step, "fp8_dtype": quantizer.dtype, "data_transpose": transpose}
    if quantizer.internal:
        return Float8TensorStorage(**parts, quantizer=quantizer, fake_dtype=x.dtype)
    return Float8Tensor(shape=x.shape, dtype=x.dtype, **parts, quantizer=quantizer)


@provides
def create_empty_quantized_tensor(quantizer, shape, dtype, device, pinned):
    local = quantizer.copy()
    local.with_amax_reduction = False
    return quantize(torch.zeros(shape, dtype=dtype, device=device), local)


@provides
def fp8_transpose(data, dtype=None, out=None):
    return data.movedim(-1, 0).contiguous()


@provides
def split_quantize(x, sizes, quantizers, **_):
    return [quantize(part, quantizer) for part, quantizer in zip(x.split(list(sizes)), quantizers, strict=True)]


@provides
def fused_multi_row_padding(x, out, sizes, out_sizes):
    for source, target in zip(x.split(sizes), out.zero_().split(out_sizes), strict=True):
        target[: len(source)] = source[: len(target)]


def is_fp8(x):
    return hasattr(x, "_scale_inv")


def dequantized(x):
    if not is_fp8(x):
        return x
    data = x._transpose.movedim(0, -1) if x._data is None else x._data
    return (data.view(torch_dtype(x._fp8_dtype)).float() * x._scale_inv).bfloat16().contiguous()


# Matrix products. They are column-major, as in cuBLAS, so `b` is the left factor.


def product(a, transpose_a, b, transpose_b, out, dtype=None, accumulate=False):
    fp8, a, b = is_fp8(a), dequantized(a), dequantized(b)
    assert a.is_contiguous() and b.is_contiguous()
    left = b.flatten(0, -2).T if transpose_b else b.flatten(0, -2)
    right = a.flatten(0, -2).T if transpose_a else a.flatten(0, -2)
    assert not fp8 or len(right) % 16 == 0, "cuBLAS wants FP8 rows of a multiple of 16"
    if out is None:
        leading = (len(left),) if transpose_b else b.shape[:-1]
        out = a.new_empty(*leading, right.shape[1], dtype=a.dtype if dtype is None else torch_dtype(dtype))
    flat = out.view(len(left), right.shape[1])
    widening = {"out_dtype": out.dtype} if out.dtype != a.dtype else {}
    torch.addmm(flat, left, right, **widening, beta=int(bool(accumulate)), out=flat)
    return out


@provides
def generic_gemm(a, transpose_a, b, transpose_b, out, quantizer, dtype, bias, _, gelu, __, backward, *rest, **___):
    assert quantizer is None and not gelu
    _workspace, _workspace_size, accumulate = rest[:3]
    out = product(a, transpose_a, b, transpose_b, out, dtype, accumulate)
    bias_grad = None
    if bias is not None and backward:
        bias_grad = dequantized(b).flatten(0, -2).sum(0)
    elif bias is not None:
        out += bias
    return out, bias_grad, None, None


@provides
def te_general_grouped_gemm(a, transpose_a, b, transpose_b, outs, dtype, splits, bias, _, one_output, __, ___, *rest):
    _workspace, _workspace_size, accumulate = rest[:3]
    for own_a, own_b, out in zip(a, b, outs[0].split(list(splits)) if one_output else outs, strict=True):
        product(own_a, transpose_a, own_b, transpose_b, out, dtype, accumulate)
    return bias


def accumulate_weight_gradient(x, grad, main_grad):
    """apex's wgrad_gemm_accum_fp32."""
    product(x, False, grad, True, main_grad, accumulate=True)


# Norms.


@provides
def rmsnorm_fwd(x, weight, eps, out, quantizer, dtype, margin, zero_centered):
    assert out is None and x.is_contiguous()
    normed, scales = aten._fused_rms_norm(x, weight.shape, 1 + weight if zero_centered else weight, eps)
    return quantize(normed.to(torch_dtype(dtype)), quantizer), None, scales.flatten()


@provides
def rmsnorm_bwd(grad, x, scales, weight, margin, zero_centered):
    scales, weight = scales.view(*x.shape[:-1], 1), 1 + weight if zero_centered else weight
    return aten._fused_rms_norm_backward(grad.reshape(x.shape), x, weight.shape, scales, weight, [True, True])


# The optimizer.


@provides
def multi_tensor_l2norm(chunk_size, flag, lists, per_tensor=False):
    return torch.stack(torch._foreach_norm(lists[0])).norm().reshape(1), None


@provides
def multi_tensor_scale(chunk_size, flag, lists, scale):
    for source, target in zip(*lists):
        torch.mul(source, scale, out=target)


@provides
def multi_tensor_adam(chunk_size, flag, lists, lr, beta1, beta2, eps, step, decoupled, corrected, weight_decay):
    assert decoupled and corrected
    grads, weights, means, squares = lists
    steps = [torch.tensor(float(step), device=weights[0].device)] * len(weights)
    settings = {"lr": lr, "beta1": beta1, "beta2": beta2, "weight_decay": weight_decay, "eps": eps}
    settings |= {"amsgrad": False, "maximize": False}
    assert {moment.dtype for moment in means + squares} in ({torch.float32}, {torch.bfloat16})
    if means[0].dtype == torch.float32:
        torch._fused_adamw_(weights, grads, means, squares, [], steps, **settings)
        return
    for grad, weight, mean, square in zip(*lists, strict=True):  # the kernel rounds the moments only to store them
        wide_mean, wide_square = mean.float(), square.float()
        torch._fused_adamw_([weight], [grad], [wide_mean], [wide_square], [], steps[:1], **settings)
        mean.copy_(wide_mean)
        square.copy_(wide_square)


placeholder("DType", DTYPES)
placeholder("NVTE_Fused_Attn_Backend", ["NVTE_No_Backend", "NVTE_F16_arbitrary_seqlen", "NVTE_FP8"])
placeholder("FP8BwdTensors", [f"GRAD_{side}{number}" for number in "123" for side in ("OUTPUT", "INPUT")])
vars(extension).update(
    __getattr__=placeholder,
    __all__=["DType", "rmsnorm_fwd", "rmsnorm_bwd"],
    multi_tensor_scale_tensor=multi_tensor_scale,
    fused_multi_row_unpadding=fused_multi_row_padding,
    get_cudnn_version=lambda: 92600,
    get_cublasLt_version=lambda: 130400,
    get_num_cublas_streams=lambda: 4,
)
