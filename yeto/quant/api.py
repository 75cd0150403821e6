"""The converter from Python. Its measurements, which need torch, are in `yeto.modeling`."""

from yeto.quant.comparison import Comparison, Difference, compare
from yeto.quant.convert import Conversion, requant
from yeto.quant.native.kernel import quantize_rows

__all__ = ["Comparison", "Conversion", "Difference", "compare", "quantize_rows", "requant"]
