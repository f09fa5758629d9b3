"""Puts the stand-in's parts in place, in a process that has just imported torch."""

import gc
import logging
from importlib import import_module

import torch

from tests.gpu.standin import nccl, runtime
from tests.gpu.standin.operators import register_operators

_registrations = []


def install():
    gc.disable()  # the imports make many lasting objects, which each collection would walk again
    _replace(torch.distributed, nccl.torch_distributed())
    # These must load while torch still has no card, or they would look for parts that a CPU build lacks.
    handlers = list(logging.root.handlers)
    for module in ("torch._dynamo", "fbgemm_gpu.split_table_batched_embeddings_ops_training", "torchrec"):
        import_module(module)
    logging.root.handlers = handlers  # FBGEMM adds one unless the program has, and the program has yet to start
    import_module("fbgemm_gpu").__variant__ = "cuda"
    torch.version.cuda = "13.0"

    _registrations.append(register_operators())
    _replace(torch.cuda, runtime.TORCH_CUDA)
    deep_copy, compile_function = torch.Tensor.__deepcopy__, torch.compile
    tensor_methods = {
        "record_stream": runtime.record_stream,
        "pin_memory": torch.Tensor.clone,
        "__deepcopy__": lambda tensor, memo: tensor.clone() if tensor.is_cuda else deep_copy(tensor, memo),
    }
    _replace(torch.Tensor, tensor_methods)
    # There is no Triton. This traces and functionalises as the compiler does, and stops there.
    torch.compile = lambda function, options=None, **more: compile_function(function, backend="aot_eager", **more)
    gc.freeze()
    gc.enable()


def _replace(owner, attributes):
    for name, value in attributes.items():
        setattr(owner, name, value)
