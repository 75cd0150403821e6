"""The integer grid and checkpoint conversion. The public functions are in `yeto.quant.api`."""
