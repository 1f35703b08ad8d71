"""What PyTorch is set to while we call a model. Everything is put back afterwards."""

import contextlib
import operator
from collections.abc import Iterator
from typing import Any

import torch

_KERNELS = ("cuda.matmul", "cudnn.conv", "cudnn.rnn", "mkldnn.matmul", "mkldnn.conv", "mkldnn.rnn")


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """Stops float32 products and convolutions from being rounded to TF32 or bfloat16."""
    with contextlib.ExitStack() as restoring:

        def change(owner: Any, name: str, value: Any) -> None:
            restoring.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        if hasattr(torch.backends.cudnn, "conv"):  # Since PyTorch 2.9 each kernel has a setting.
            for kernel in (operator.attrgetter(name)(torch.backends) for name in _KERNELS):
                if kernel.fp32_precision not in ("ieee", "none"):
                    change(kernel, "fp32_precision", "ieee")
        else:
            change(torch.backends.cudnn, "allow_tf32", False)
            before = torch.get_float32_matmul_precision()
            restoring.callback(torch.set_float32_matmul_precision, before)
            torch.set_float32_matmul_precision("highest")
        yield


@contextlib.contextmanager
def in_eval_mode(model: Any) -> Iterator[None]:
    """Puts a module, or else each module that a function calls, in eval mode."""
    training = []

    def switch(module: Any, _: Any = None) -> None:
        if parts := [part for part in module.modules() if getattr(part, "training", False)]:
            training.extend(parts)
            with contextlib.suppress(NotImplementedError):  # An exported module has no modes.
                module.eval()

    with contextlib.ExitStack() as hooks:
        if isinstance(model, torch.nn.Module):
            switch(model)
        else:
            hooks.enter_context(torch.nn.modules.module.register_module_forward_pre_hook(switch))
        try:
            yield
        finally:
            for part in training:
                part.training = True
