"""Fused stretches without the minutes that compiling them takes."""

from unittest import mock

from yeto.modeling.kernels import fuser


def skip_the_compiler(patch):
    """Each stretch runs the very code that the compiler would trace, operator by operator. `patch` is a MonkeyPatch."""

    def uncompiled(stretch):
        function = fuser.with_contiguous_results(stretch.function)

        def run(*inputs):
            with mock.patch("torch.compiler.is_compiling", lambda: True):
                return function(*inputs)

        return run

    patch.setattr(fuser, "compiled", uncompiled)
    patch.setattr(fuser, "_HOST_TRIAL_ELEMENTS", 0)


def not_taken(report):
    """The stretches whose kernels failed their trials."""
    return {name: verdict for name, verdict in report.items() if name.endswith("]") and "(not " in verdict}
