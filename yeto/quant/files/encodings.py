"""How a quantized checkpoint stores a tensor: its codes, and the scales that give them their values.

The forms are transformers' FP8 and MXFP4, and compressed-tensors' FP8, FP4 and packed integers. Any other is refused.
"""

import re
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from yeto.errors import BadInput
from yeto.families import text_config
from yeto.quant.files.checkpoint import CONFIG, Checkpoint
from yeto.quant.files.tensor_file import DTYPES, FLOATS, Array, StoredTensor

Packing = Literal["int4", "int8", "e2m1"]
Block = tuple[int, int]
_E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
_BYTES = np.arange(256)


def _pairs(nibbles: Array) -> Array:
    return np.stack([nibbles[_BYTES & 15], nibbles[_BYTES >> 4]], axis=1).astype(np.float32)


_VALUES_OF_BYTE: dict[Packing, Array] = {
    "int4": _pairs(np.arange(-8, 8)),
    "e2m1": _pairs(np.array([*_E2M1, *(-float(size) for size in _E2M1)])),
    "int8": (_BYTES[:, None] - 128).astype(np.float32),
}
"""The low nibble comes first."""
_EXPONENTS = ("U8", "F8_E8M0")
"""A scale of these types, with the byte b, is 2^(b - 127)."""
_MX_BLOCK = (1, 32)
_READ_FORMATS = (
    "float-quantized",
    "naive-quantized",
    "pack-quantized",
    "mxfp8-quantized",
    "mxfp4-pack-quantized",
    "nvfp4-pack-quantized",
)
_ACTIVATION_SCALE = re.compile(
    r"(\.|(proj|\bw\d+)_)(activation_scale|(input|output)_(scale|global_scale|zero_point)|qscale_act)$"
    r"|attn\.[qkv]_(scale|zero_point)$"
)
_PART_OF_A_WEIGHT = re.compile(r"weight_(packed|scale|scale_inv|scale_2|global_scale|zero_point|g_idx)$|_scale_inv$")


@dataclass(frozen=True)
class Encoding:
    codes: StoredTensor
    """Under the name and the shape that the tensor has in a BF16 checkpoint."""
    scales: StoredTensor
    block: Block
    """The rows and columns that share a scale."""
    parts: tuple[str, ...] = ()
    """The other stored tensors that it stands for."""
    packing: Packing | None = None
    zero_points: StoredTensor | None = None
    """Packed as the codes are, and down the columns."""
    divisor: float = 1.0
    """NVFP4's scale for the whole tensor, by which the others are divided."""

    def read_rows(self, start: int, stop: int, scratch: Array | None = None) -> Array:
        """In BF16. The rows of several matrices are counted through."""
        height, width = self.codes.shape[-2:]
        if start == stop:
            return np.empty((0, width), DTYPES["BF16"])
        values = self._read_codes(start, stop, scratch)
        block_rows, block_columns = self.block
        rows = np.arange(start, stop)
        across = -(-width // block_columns)
        if self.zero_points:
            values -= _spread(self._read_zero_points(start, stop), block_columns, width)
        bands = rows // height * -(-height // block_rows) + rows % height // block_rows
        if self.scales.elements == 1:
            bands[:] = 0
        scales = self._read_scales(int(bands[0]) * across, int(bands[-1] - bands[0] + 1) * across)
        values *= _spread(scales.reshape(-1, across)[bands - bands[0]], block_columns, width)
        return values.astype(DTYPES["BF16"])

    def _read_codes(self, start: int, stop: int, scratch: Array | None) -> Array:
        width = self.codes.shape[-1]
        if self.packing:
            table = _VALUES_OF_BYTE[self.packing]
        else:  # a table is several times faster than converting 8-bit floats one by one
            table = _BYTES.astype(np.uint8).view(DTYPES[self.codes.dtype]).astype(np.float32)[:, None]
        row_bytes = width // table.shape[1]
        codes = self.codes.read(start * row_bytes, (stop - start) * row_bytes, scratch).view(np.uint8)
        values: Array = table.take(codes, axis=0)
        return values.reshape(stop - start, width)

    def _read_scales(self, start: int, count: int) -> Array:
        stored = self.scales.read(start, count)
        if self.scales.dtype in _EXPONENTS:
            return np.ldexp(np.float32(1), stored.astype(np.int32) - 127)
        return stored.astype(np.float32) / np.float32(self.divisor)

    def _read_zero_points(self, start: int, stop: int) -> Array:
        assert self.zero_points and self.packing
        table = _VALUES_OF_BYTE[self.packing]
        rows_in_word = 4 * table.shape[1]
        groups = self.zero_points.shape[1]
        first = start // rows_in_word
        words = self.zero_points.read(first * groups, (-(-stop // rows_in_word) - first) * groups)
        points: Array = table.take(words.view(np.uint8), axis=0).reshape(-1, groups, rows_in_word)
        return points.transpose(0, 2, 1).reshape(-1, groups)[start - first * rows_in_word :][: stop - start]


def _spread(by_block: Array, block_columns: int, width: int) -> Array:
    return by_block if by_block.shape[1] == 1 else np.repeat(by_block, block_columns, axis=1)[:, :width]


def _settings_of(config: dict[str, Any]) -> dict[str, Any]:
    settings = text_config(config).get("quantization_config")
    return settings if isinstance(settings, dict) else {}


def _groups_of(settings: dict[str, Any]) -> list[dict[str, Any]]:
    """compressed-tensors' settings for the weights of each group, with the group's format."""
    groups = settings.get("config_groups")
    listed = [group for group in groups.values() if isinstance(group, dict)] if isinstance(groups, dict) else []
    return [
        group["weights"] | {"format": group.get("format") or settings.get("format")}
        for group in listed
        if isinstance(group.get("weights"), dict)
    ]


def unread_form(config: dict[str, Any]) -> str | None:
    """What the config says of a quantized model that is no base to start from. None for any other."""
    settings = _settings_of(config)
    method = settings.get("quant_method", "unknown")
    if not settings or method in ("fp8", "mxfp4"):
        return None
    groups = _groups_of(settings)
    if method != "compressed-tensors" or not groups:
        return str(method)
    sparsity = settings.get("sparsity_config")
    if settings.get("transform_config") or (isinstance(sparsity, dict) and sparsity.get("format", "dense") != "dense"):
        return f"{method}, with rotated or sparse weights"
    for group in groups:
        is_plain_integer = group["format"] == "naive-quantized" and group.get("type", "int") == "int"
        if group["format"] not in _READ_FORMATS or group.get("num_bits") not in (4, 8) or is_plain_integer:
            return f"{method}, {group['format']} in {group.get('num_bits')} bits"
    return None


class Encodings:
    """Finds the encoding of each tensor of a checkpoint."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._tensors = checkpoint.tensors
        self._settings = _settings_of(checkpoint.config)
        self._groups = _groups_of(self._settings)

    def is_activation_scale(self, name: str) -> bool:
        """Whether it is a quantizer's scale for a linear's activations, which a dequantized model has no use for.

        A model may have parameters of its own with such endings, as Gemma 3n's `correct_output_scale`.
        """
        return bool(self._settings and _ACTIVATION_SCALE.search(name))

    def is_part_of_a_weight(self, name: str) -> bool:
        return name.endswith("weight_packed") or bool(self._settings and _PART_OF_A_WEIGHT.search(name))

    def of(self, tensor: StoredTensor) -> Encoding | None:
        """None for a tensor that holds its own values, or that is a part of another."""
        if tensor.dtype in FLOATS or len(tensor.shape) < 2:
            return None
        if tensor.name.endswith(".weight_packed") and len(tensor.shape) == 2 and tensor.dtype in ("I32", "U8"):
            return self._packed_integers(tensor) if tensor.dtype == "I32" else self._packed_floats(tensor)
        if tensor.name.endswith("_blocks") and tensor.dtype == "U8" and len(tensor.shape) == 4:
            return self._gpt_oss_experts(tensor)
        scales = self._scales_beside(tensor)
        if scales is None or tensor.dtype not in ("F8_E4M3", "F8_E5M2", "I8"):
            return None
        if tensor.dtype == "I8" and self._settings.get("quant_method") == "fp8":  # DeepSeek-V4's experts
            codes = tensor._replace(dtype="U8", shape=(*tensor.shape[:-1], 2 * tensor.shape[-1]))
            return Encoding(codes, scales, self._block(codes, scales), (scales.name,), "e2m1")
        zero_points = self._tensors.get(f"{tensor.name}_zero_point")
        if zero_points and zero_points.read(0, zero_points.elements).view(np.uint8).any():
            raise _unread(tensor, "has zero points")
        parts = (scales.name, f"{tensor.name}_zero_point")
        return Encoding(tensor, scales, self._block(tensor, scales), parts)

    def _scales_beside(self, tensor: StoredTensor) -> StoredTensor | None:
        names = [f"{tensor.name}_scale_inv", f"{tensor.name}_scale"]
        if tensor.name.endswith(".weight"):  # DeepSeek-V4's and Mistral's names
            names += [tensor.name.removesuffix("weight") + ending for ending in ("scale", "qscale_weight")]
        return next((self._tensors[name] for name in names if name in self._tensors), None)

    def _required(self, codes: StoredTensor, name: str) -> StoredTensor:
        if name not in self._tensors:
            raise BadInput(f"{codes.path}: {codes.name} has no {name}, which holds its scales. Copy the model again.")
        return self._tensors[name]

    def _packed_integers(self, tensor: StoredTensor) -> Encoding:
        name = tensor.name.removesuffix("_packed")
        rows, words = tensor.shape
        stated = self._tensors.get(f"{name}_shape")
        widths = {group.get("num_bits") for group in self._groups if group["format"] == "pack-quantized"} or {4}
        shapes = {(rows, words * 32 // bits): bits for bits in (4, 8) if bits in widths}
        if stated:
            shapes = {shape: bits for shape, bits in shapes.items() if shape == tuple(stated.read(0, stated.elements))}
        if len(shapes) != 1 or f"{name}_g_idx" in self._tensors:
            raise _unread(tensor, "is not int4 or int8 in whole groups of neighbouring columns")
        [(shape, bits)] = shapes.items()
        codes = tensor._replace(name=name, dtype="U8", shape=shape)
        scales = self._required(tensor, f"{name}_scale")
        block = self._block(codes, scales)
        zero_points = self._tensors.get(f"{name}_zero_point")
        if zero_points:
            packed_shape = (-(-rows * bits // 32), -(-shape[1] // block[1]))
            if (zero_points.dtype, zero_points.shape, block[0]) != ("I32", packed_shape, 1):
                raise _unread(tensor, "is not symmetric int4 or int8, and has no packed zero point for each group")
        elif self._groups and not any(group.get("symmetric", True) for group in self._groups):
            raise _unread(tensor, f"is asymmetric, and has no {name}_zero_point")
        parts = (tensor.name, scales.name, f"{name}_shape", f"{name}_zero_point")
        return Encoding(codes, scales, block, parts, "int4" if bits == 4 else "int8", zero_points)

    def _packed_floats(self, tensor: StoredTensor) -> Encoding:
        name = tensor.name.removesuffix("_packed")
        if not any(group["format"] in ("mxfp4-pack-quantized", "nvfp4-pack-quantized") for group in self._groups):
            raise _unread(tensor, f"is packed in bytes, and {CONFIG} names neither MXFP4 nor NVFP4")
        codes = tensor._replace(name=name, shape=(tensor.shape[0], 2 * tensor.shape[1]))
        scales = self._required(tensor, f"{name}_scale")
        divisor = 1.0
        if scales.dtype not in _EXPONENTS:
            global_scale = self._required(tensor, f"{name}_global_scale")
            if global_scale.elements != 1 or global_scale.dtype not in FLOATS:
                raise _unread(tensor, "has a global scale that is not one number")
            divisor = float(global_scale.read(0, 1)[0])
        parts = (tensor.name, scales.name, *[f"{name}_global_scale"] * (scales.dtype not in _EXPONENTS))
        return Encoding(codes, scales, self._block(codes, scales), parts, "e2m1", divisor=divisor)

    def _gpt_oss_experts(self, tensor: StoredTensor) -> Encoding:
        name = tensor.name.removesuffix("_blocks")
        experts, rows, groups, group_bytes = tensor.shape
        scales = self._required(tensor, f"{name}_scales")
        if scales.shape != tensor.shape[:3] or scales.dtype not in _EXPONENTS or not group_bytes:
            raise _unread(tensor, "has no exponent for each of its groups")
        codes = tensor._replace(name=name, shape=(experts, rows, 2 * groups * group_bytes))
        return Encoding(codes, scales, (1, 2 * group_bytes), (tensor.name, scales.name), "e2m1")

    def _stated_blocks(self) -> list[Block]:
        if self._groups:
            stated = [group.get("block_structure") or (1, group.get("group_size")) for group in self._groups]
        else:
            stated = [self._settings.get("weight_block_size") or (128, 128)]
        pairs = [block for block in stated if isinstance(block, list | tuple) and len(block) == 2]
        return [(rows, columns) for rows, columns in pairs if all(type(n) is int and n > 0 for n in (rows, columns))]

    def _block(self, codes: StoredTensor, scales: StoredTensor) -> Block:
        """The config's, if the scales fit it. Otherwise one that their shape leaves no doubt of."""
        if scales.dtype not in (*FLOATS, "F8_E4M3", *_EXPONENTS) or not codes.elements:
            raise _unread(codes, f"has scales of the type {scales.dtype}")
        *matrices, height, width = codes.shape
        if scales.elements == 1 or scales.shape == tuple(matrices):
            return height, width

        def fits(block: Block) -> bool:
            return scales.shape == (*matrices, -(-height // block[0]), -(-width // block[1]))

        stated = {(min(rows, height), min(columns, width)) for rows, columns in self._stated_blocks()}
        fitting = list(filter(fits, stated))
        plain = [(height, width), (1, width), (height, 1)]
        if scales.dtype in _EXPONENTS and width % _MX_BLOCK[1] == 0:  # experts may have it beside linears that do not
            plain.append(_MX_BLOCK)
        if len(fitting) == 1:
            return fitting[0]
        if not fitting and any(map(fits, plain)):
            return next(filter(fits, plain))
        if scales.shape == (*matrices, height):
            return 1, width
        raise BadInput(
            f"{scales.path}: {scales.name} has the shape {list(scales.shape)}, which does not cover "
            f"{list(codes.shape)} in the blocks {self._stated_blocks()}. Check `quantization_config` in {CONFIG}."
        )


def _unread(tensor: StoredTensor, cause: str) -> BadInput:
    return BadInput(f"{tensor.path}: {tensor.name} {cause}, a form that yeto does not read. Start from the BF16 model.")
