"""In the Python of .servers/vllm-ascend: yeto's extension on vLLM's reload and vllm-ascend's weight processing.

Given two releases, it prints what happens to a small model of their quantized layers, with and without faults.
"""

import json
import re
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import torch
import torch_npu  # noqa: F401  (vllm-ascend expects it to be there first)
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.model_loader import reload
from vllm_ascend import utils
from vllm_ascend.quantization.methods.w4a8 import w4a8
from vllm_ascend.quantization.methods.w8a8 import w8a8_dynamic
from yeto_vllm_worker import Reloader, checkpoint, tensors

EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.(weight(?:_scale)?)")


def settle_configuration():
    """What a running engine would have been started with."""
    config = MagicMock()
    config.quant_config.quant_description = {}
    config.quant_config.get_name.return_value = "compressed-tensors"
    settings = SimpleNamespace(enable_fused_mc2=0, weight_nz_mode=1)
    answers = {"get_current_vllm_config": config, "get_mc2_group": None, "get_ascend_config": settings}
    answers |= {"use_cann_megamoe": False, "draft_megamoe_requires_mxfp": False, "get_current_hardware_profile": config}
    for module in (w4a8, w8a8_dynamic, utils):
        for name in answers.keys() & vars(module).keys():
            setattr(module, name, lambda *_, answer=answers[name]: answer)
    patch("vllm.config.set_current_vllm_config").start()


class Method(QuantizeMethodBase):
    create_weights = apply = None

    def __init__(self, scheme):
        self.process_weights_after_loading = scheme.process_weights_after_loading


def load_whole(param, loaded_weight):
    param.data.copy_(loaded_weight)


def load_expert(param, loaded_weight, expert, part):
    target = param.data[expert]
    (target if part == "down" else target.chunk(2)[part == "up"]).copy_(loaded_weight)


def quantized_module(scheme, parameters, loader):
    module = torch.nn.Module()
    module.quant_method = Method(scheme)
    for name, values in parameters.items():
        module.register_parameter(name, torch.nn.Parameter(values.zero_(), requires_grad=False))
        getattr(module, name).weight_loader = loader
    return module


class Model(torch.nn.Module):
    """The first two layers' experts, and their `o_proj` if that is quantized."""

    def __init__(self, config):
        super().__init__()
        is_int4 = config["quantization_config"]["config_groups"]["group_0"]["weights"]["num_bits"] == 4
        hidden = config["hidden_size"]
        sizes = (config["num_local_experts"], config["moe_intermediate_size"], hidden, torch.bfloat16)
        modules = {}
        for layer in range(2):
            scheme = (
                w4a8.AscendW4A8DynamicFusedMoEMethod() if is_int4 else w8a8_dynamic.AscendW8A8DynamicFusedMoEMethod()
            )
            parameters = scheme.get_weight(*sizes) | scheme.get_dynamic_quant_param(*sizes)
            modules[f"model.layers.{layer}.mlp.experts"] = quantized_module(scheme, parameters, load_expert)
            if not is_int4:
                scheme = w8a8_dynamic.AscendW8A8DynamicLinearMethod()
                parameters = scheme.get_weight(hidden, hidden, torch.bfloat16) | scheme.get_perchannel_param(
                    hidden, torch.bfloat16
                )
                modules[f"model.layers.{layer}.self_attn.o_proj"] = quantized_module(scheme, parameters, load_whole)
        self.by_name = modules
        self.parts = torch.nn.ModuleList(modules.values())

    def load_weights(self, named_tensors):
        for name, tensor in named_tensors:
            owner, _, attribute = name.rpartition(".")
            if expert := EXPERT.fullmatch(name):
                param = getattr(self.by_name[expert[1]], f"{'w2' if expert[3] == 'down' else 'w13'}_{expert[4]}")
                param.weight_loader(param, tensor, int(expert[2]), expert[3])
            elif owner in self.by_name:
                param = getattr(self.by_name[owner], attribute)
                param.weight_loader(param, tensor)


class Worker(Reloader):
    def __init__(self, folder, fault=None):
        self.fault = fault
        self.link = Path(tempfile.mkdtemp(dir=folder.parent), "engine")
        self.link.symlink_to(folder)
        self.model = Model(json.loads((folder / "config.json").read_text()))
        self.vllm_config = SimpleNamespace(model_config=SimpleNamespace(model=self.link))
        self.model_runner = SimpleNamespace(get_model=lambda: self.model)
        reload.record_metadata_for_reloading(self.model)
        self.model.load_weights(checkpoint.read_units(folder, None))
        for module in self.model.parts:
            module.quant_method.process_weights_after_loading(module)
        if fault == "keeps a stale tensor":  # as vllm-ascend 0.30 does with GLM's convolutions
            self.model.parts[0]._merged_weight = self.model.parts[0].w2_weight_scale.clone()

    def reload_weights(self, weights_iterator):
        if self.fault == "does nothing":
            return
        experts = self.model.parts[0]
        before = {name: parameter[1].clone() for name, parameter in experts.named_parameters()}
        reload.initialize_layerwise_reload(self.model)
        self.model.load_weights(weights_iterator)
        reload.finalize_layerwise_reload(self.model, None)
        if self.fault == "skips an expert":
            for name, values in before.items():
                getattr(experts, name).data[1] = values
        if self.fault == "moves a parameter":
            experts.w2_weight.data = experts.w2_weight.data.clone()


def every_tensor(worker):
    """Found without the extension. A graph would hold on to these very objects."""
    return {
        f"{path}.{name}": value
        for path, module in worker.model.by_name.items()
        for name, value in (vars(module) | module._parameters).items()
        if isinstance(value, torch.Tensor)
    }


def differences(captured, folder):
    cold = every_tensor(Worker(folder))
    return sorted(name for name in cold if name not in captured or not cold[name].equal(captured[name]))


def proof(folder, fault):
    worker = Worker(folder, fault)
    try:
        worker.yeto_load_altered()
        worker.yeto_load_true()
    except RuntimeError as error:
        return str(error)
    return differences(every_tensor(worker), folder)


def update(first, second, reload_by):
    worker = Worker(first)
    captured = every_tensor(worker)
    worker.link.unlink()
    worker.link.symlink_to(second)
    reload_by(worker)
    return differences(captured, second)


def outcomes(first, second):
    faults = ("none", "does nothing", "skips an expert", "keeps a stale tensor", "moves a parameter")
    return {
        "proofs": {fault: proof(first, fault) for fault in faults},
        "updated": update(first, second, Worker.yeto_update),
        "one layer updated": update(first, second, lambda worker: worker.yeto_update('["layer 00001"]')),
        "without the extension": update(
            first, second, lambda worker: worker.reload_weights(checkpoint.read_units(second, None))
        ),
        "watched": sorted(tensors.weight_digests(Worker(first).model)),
    }


settle_configuration()
root = Path(sys.argv[1])
print("\n" + json.dumps({scheme: outcomes(root / f"{scheme}-0", root / f"{scheme}-1") for scheme in ("w4a8", "w8a8")}))
