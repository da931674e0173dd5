"""Puts Transformer Engine's real Python layers, and apex's one function, on stand-ins for their compiled parts."""

import importlib
import importlib.util
import os
import sys
import types
from unittest import mock

from tests.null_cuda import library, te_twins

# te_twins.py reads the extension's arguments by position, so it fits this release only.
TRANSFORMER_ENGINE = "transformer-engine==2.20.2"


def install(choice: str) -> None:
    """`choice` is the value of NULL_CUDA_TE."""
    if choice in ("", "0"):
        return
    _install_transformer_engine()
    if choice == "apex":
        fused = sys.modules["fused_weight_gradient_mlp_cuda"] = types.ModuleType("fused_weight_gradient_mlp_cuda")
        fused.wgrad_gemm_accum_fp32 = te_twins.accumulate_weight_gradient


def _install_transformer_engine() -> None:
    sys.path.insert(1, str(library.unpacked_wheel(TRANSFORMER_ENGINE)))
    importlib.import_module("torch._dynamo")  # which would trip over the stand-ins below
    sys.modules["transformer_engine_torch"] = te_twins.extension
    sys.modules["transformer_engine.jax"] = None
    for name in ("onnx", "onnx.defs", "onnxscript"):  # imported for an export that nothing here uses
        sys.modules.setdefault(name, mock.MagicMock(__spec__=None))

    # The package loads its libraries while it is imported, so its `common` part is imported and disarmed first.
    spec = importlib.util.find_spec("transformer_engine")
    package = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    with mock.patch.dict(os.environ, NVTE_PROJECT_BUILDING="1"):
        importlib.import_module("transformer_engine.common").load_framework_extension = lambda framework: None
    spec.loader.exec_module(package)
    importlib.import_module("transformer_engine.pytorch.cpp_extensions").__getattr__ = te_twins.placeholder
