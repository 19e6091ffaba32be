"""CUDA's rules about devices, enforced on CPU tensors. It shows nothing of CUDA's own kernels or speed.

Each storage carries a label. Labelled tensors report a CUDA device, so that code takes its GPU branches,
and they refuse NumPy and operands from the host. Fake tensors would do this without values to compute on.
"""

from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from gpyx.vecchia.backends import choice

GPU, HOST = torch.device("cuda", 0), torch.device("cpu")

_CONSUMER_CARD = 8, 6
_WAITING = {"_local_scalar_dense", "nonzero", "equal", "_unique2", "masked_select", "_linalg_check_errors"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


@contextmanager
def simulated_gpu(has_triton=False):
    """Yields a list that records each transfer, and each operation that would wait for the GPU."""
    events = []
    with (
        patch.object(torch.cuda, "get_device_capability", lambda device: _CONSUMER_CARD),
        patch.object(choice, "runs_triton", lambda device: has_triton and device == GPU),
        # Checkpoints compare devices, but would see the label in only one of their two passes.
        patch.dict(
            checkpoint._allowed_determinism_checks_to_fns, default=lambda tensor: {"shape": tensor.shape}
        ),
        _Operations(events),
        _Calls(events),
    ):
        yield events


def interpreted_triton(monkeypatch, tile_entries=2**13):
    """Send work to Triton's interpreter. It pays by the program, so tiles larger than a GPU's are quicker.

    Returns:
        A list that records the name of each kernel launched.
    """
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        pytest.skip("Triton compiles for the GPU here")
    from gpyx.vecchia.backends.triton import blocks, launch, sparse

    def launch_unseen(kernel, programs, *arguments, **options):
        assert len({_place(tensor) for tensor in _tensors(arguments)} - {None}) == 1
        launches.append(kernel.__name__)
        # The interpreter's own copies of the arguments are no work of the device.
        with torch._C.DisableTorchFunction(), _disable_current_modes():
            launch.launch(kernel, programs, *arguments, **options)

    launches = []
    monkeypatch.setattr(choice, "runs_triton", lambda device: True)
    if tile_entries:
        monkeypatch.setattr(blocks, "MIN_TILE_ENTRIES", tile_entries)
        monkeypatch.setattr(sparse, "TILE_ENTRIES", min(tile_entries, 2**16))
    for module in blocks, sparse:
        monkeypatch.setattr(module, "launch", launch_unseen)
    return launches


def _place(tensor):
    """None for a tensor that torch made internally, and would have made in the right place."""
    return getattr(tensor.untyped_storage(), "place", HOST)


def _label(result, place):
    for tensor in _tensors(result):
        tensor.untyped_storage().place = place
    return result


def _tensors(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


class _Operations(TorchDispatchMode):
    """Checks operands and labels results, in the backward pass too."""

    def __init__(self, events):
        super().__init__()
        self.events = events

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name, operands = func.overloadpacket.__name__, _tensors((args, kwargs))
        if name in _INDEXING:
            indices = _tensors(args[1])
            if _place(args[0]) == GPU:
                operands = _tensors((args[0], args[2:]))
                self.events += [
                    name for index in indices if index.dtype == torch.bool or _place(index) == HOST
                ]
        elif name == "copy_":
            operands = operands[:1]
        places = {_place(tensor) for tensor in operands if tensor.dim() or _place(tensor) != HOST}
        if {GPU, HOST} <= places or (
            GPU in places and name.endswith("_") and _place(_tensors(args)[0]) == HOST
        ):
            raise RuntimeError(f"{func} got tensors on both the GPU and the host.")
        # CUDA's `equal` knows without looking that a tensor equals itself.
        if GPU in places and name in _WAITING and not (name == "equal" and args[0] is args[1]):
            self.events.append(name)
        is_host = HOST in places or (operands and not places)
        return _label(func(*args, **(kwargs or {})), GPU if GPU in places else HOST if is_host else None)


class _Calls(TorchFunctionMode):
    """Answers questions about devices, and carries out requests for them."""

    def __init__(self, events):
        super().__init__()
        self.events = events

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if name == "__get__" and func.__self__ in (Tensor.device, Tensor.is_cpu, Tensor.is_cuda):
            place = _place(args[0]) or GPU
            return {"device": place, "is_cpu": place == HOST, "is_cuda": place == GPU}[func.__self__.__name__]
        if func in (Tensor.backward, torch.autograd.backward, torch.autograd.grad):
            # A mode is suspended inside its own handler, but our autograd functions need it.
            with self:
                return torch.overrides.redispatch_function(func, types, args, kwargs)
        if name in ("numpy", "__array__", "tolist") and _place(args[0]) == GPU:
            if name != "tolist" and not kwargs.get("force"):
                raise TypeError("A GPU tensor cannot become a NumPy array. Use .cpu() first.")
            self.events.append(name)
            return func(args[0].detach().clone(), *args[1:], **kwargs)
        if name in ("to", "cpu"):
            return self._move(name, args[0], list(args[1:]), kwargs)
        if name == "_parse_to":
            is_like = args and isinstance(args[0], Tensor)
            return func(_place(args[0]), args[0].dtype) if is_like else func(*args, **kwargs)
        if wanted := kwargs.get("device") and _named(kwargs["device"]):
            kwargs["device"] = HOST
        result = func(*args, **kwargs)
        if name == "as_tensor" and isinstance(args[0], Tensor):
            return self._moved(result, wanted)
        if name in ("new_tensor", "__deepcopy__"):
            wanted = wanted or _place(args[0])
        if wanted or not _tensors((args, kwargs)):
            _label(result, wanted or HOST)
        return result

    def _move(self, name, tensor, args, kwargs):
        wanted = HOST if name == "cpu" else kwargs.pop("device", None)
        if args and isinstance(args[0], Tensor):
            wanted, args[0] = _place(args[0]), args[0].dtype
        elif args and not isinstance(args[0], torch.dtype):
            wanted = args.pop(0)
        return self._moved(tensor.to(HOST, *args, **kwargs), wanted and _named(wanted))

    def _moved(self, tensor, place):
        if not place or place == _place(tensor):
            return tensor
        self.events.append("transfer")
        return _Transfer.apply(tensor, place)


class _Transfer(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, place):
        ctx.origin = _place(tensor)
        return _label(tensor.clone(), place)

    @staticmethod
    def backward(ctx, gradient):
        return _label(gradient.clone(), ctx.origin), None


def _named(device):
    return GPU if torch.device(device).type == "cuda" else HOST
