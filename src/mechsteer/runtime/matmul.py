"""Linear layers on oneDNN, which on many CPUs is twice as fast as torch's default."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_MIN_WEIGHT_SIZE = 2**15
_USES_BEFORE_PACKING = 4
_MANY_TOKENS = 512
_MAX_PACKED_BYTES = 2 * 2**30


class FastLinear:
    """`functional.linear` for the length of one job, during which no weight changes.

    A weight that is used again and again is copied into oneDNN's own layout, up to a limit of memory.
    """

    def __init__(self) -> None:
        self._uses: Counter[object] = Counter()
        self._packed: dict[object, tuple[Tensor, Tensor]] = {}
        self._room = _MAX_PACKED_BYTES
        self._dtypes = set()
        if torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX"):
            self._dtypes = {torch.float32, *[torch.bfloat16] * torch.ops.mkldnn._is_mkldnn_bf16_supported()}

    def __call__(
        self,
        inputs: Float[Tensor, "*token d_in"],
        weight: Float[Tensor, "d_out d_in"],
        bias: Float[Tensor, " d_out"] | None = None,
    ) -> Float[Tensor, "*token d_out"]:
        if not self.suits(inputs, weight):
            return functional.linear(inputs, weight, bias)
        n_tokens = inputs.numel() // inputs.shape[-1]
        key = (weight.data_ptr(), weight.shape, weight.stride())
        if isinstance(weight if weight._base is None else weight._base, torch.nn.Parameter):
            self._uses[key] += 1 + 2 * (n_tokens // _MANY_TOKENS)
        if (
            key not in self._packed
            and self._uses[key] >= _USES_BEFORE_PACKING
            and weight.nbytes <= self._room
        ):
            self._room -= weight.nbytes
            # Holding the weight keeps its address from being reused.
            self._packed[key] = weight, torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 256)
        if key in self._packed:
            weight = self._packed[key][1]
        elif not weight.is_contiguous():  # oneDNN is far slower on a strided weight
            if n_tokens < _MANY_TOKENS:
                return functional.linear(inputs, weight, bias)
            weight = weight.contiguous()
        return torch.ops.mkldnn._linear_pointwise.default(inputs.contiguous(), weight, bias, "none", [], "")

    def suits(self, inputs: Float[Tensor, "*token d_in"], weight: Float[Tensor, "..."]) -> bool:
        return (
            weight.is_cpu
            and weight.dtype in self._dtypes
            and inputs.dtype == weight.dtype
            and weight.ndim == 2
            and weight.numel() >= _MIN_WEIGHT_SIZE
            and not torch.is_grad_enabled()
        )


class FastLinearMode(TorchFunctionMode):
    """Sends a model's matrix products to `linear` without changing the model."""

    def __init__(self, linear: FastLinear) -> None:
        super().__init__()
        self._linear = linear

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if not kwargs:
            if func is functional.linear:
                return self._linear(*args)
            if func is torch.matmul and self._linear.suits(*args):
                return self._linear(args[0], args[1].T)
            if func is torch.addmm and args[0].ndim == 1 and self._linear.suits(*args[1:]):
                return self._linear(args[1], args[2].T, args[0].to(args[1].dtype))
        return func(*args, **kwargs or {})
