"""With Triton on the path: rehearses a model, and has torch generate a card's code for every stretch that it met.

Nothing is compiled or run. It prints each stretch's number of kernels, and the bytes that they allocate beside their
outputs, as a share of what the rehearsal counted.
"""

import json
import re
import sys
from unittest import mock

import torch
from torch._inductor.graph import GraphLowering

from yeto.exchange.models.rehearsals import RehearsalRequest
from yeto.modeling.kernels.fuser import compiled, compiler_options, signature
from yeto.trainer.rehearsal.step import rehearse
from yeto.trainer.rehearsal.stretches import RehearsedFuser


class Generated(BaseException):
    """It ends a compilation, and torch lets it through."""


def stop_after_generating(graph, *_):
    code = graph.codegen()[0].value
    allocated = 0
    for name in re.findall(r"(buf\d+) = empty_strided", code):
        buffer = graph.get_buffer(name)
        allocated += buffer.get_dtype().itemsize * graph.sizevars.optimization_hint(buffer.get_numel())
    calls = re.findall(r"\.run\(|extern_kernels\.|torch\.ops\.", code.partition("def call")[2])
    raise Generated(len(calls), allocated)


def count(stretch, shapes):
    inputs = [torch.empty(shape, dtype=dtype) for shape, dtype in shapes]
    # Triton's scheduler decides what is fused, as on a card.
    kernel = compiled(stretch, options=compiler_options() | {"cpu_backend": "triton", "fx_graph_cache": False})
    with torch.no_grad():
        shells = [values.to("meta") for values in inputs]
        outputs = [output for output in stretch.function(*shells) if not any(output is shell for shell in shells)]
        try:
            kernel(*inputs)
        except Generated as generated:
            kernels, allocated = generated.args
    written = sum(output.nbytes for output in outputs)
    return {"kernels": kernels, "spare": (allocated - written) / (written + sum(values.nbytes for values in inputs))}


def main():
    met = {}
    run = RehearsedFuser.run

    def noting(fuser, stretch, *inputs):
        met.setdefault(signature(stretch, inputs), (stretch, [(values.shape, values.dtype) for values in inputs]))
        return run(fuser, stretch, *inputs)

    with mock.patch.object(RehearsedFuser, "run", noting):
        rehearse(RehearsalRequest.model_validate_json(sys.stdin.read()))
    with (
        mock.patch.object(GraphLowering, "compile_to_module", stop_after_generating),
        mock.patch("torch._inductor.ir.is_cpu", lambda _: False),  # only a processor stores what took an exp to make
        mock.patch("torch.utils._triton.triton_hash_with_backend", lambda: "no card"),
    ):
        for stretch, shapes in met.values():
            print(json.dumps({"name": stretch.name, "shape": shapes[0][0], **count(stretch, shapes)}), flush=True)


if __name__ == "__main__":
    main()
