"""torch_npu and the compilers for Ascend's cards as mocks, under which the vendors' own Python code runs on a CPU."""

import importlib.abc
import importlib.machinery
import sys
from unittest.mock import MagicMock

import torch
import torch._dynamo
import torch.utils.flop_counter  # these two must not take the mock for Triton

_PACKAGES = ("torch_npu", "torchair", "acl")


class _Mocks(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, packages):
        self._packages = packages

    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] in self._packages:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        parent, _, own_name = spec.name.rpartition(".")
        module = getattr(sys.modules[parent], own_name) if parent else MagicMock(name=spec.name)
        module.configure_mock(__path__=[], __spec__=spec, __file__="mock", __version__="3.2.0")
        return module

    def exec_module(self, module):
        pass


def mock_packages(*names):
    sys.meta_path.insert(0, _Mocks(names))


def install(*operators, also=()):
    """Returns torch_npu, in which only `operators` compute. `also` names more packages to mock."""
    mock_packages(*_PACKAGES, *also)
    torch_npu = importlib.import_module("torch_npu")
    torch_npu.configure_mock(**{operator.__name__: operator for operator in operators})
    torch.npu = torch_npu.npu
    torch.npu.current_device = lambda: torch.device("cpu")
    torch.Tensor.npu = lambda tensor: tensor
    return torch_npu
