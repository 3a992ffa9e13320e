"""The images of a processor's output. In a row, each one's placeholder tokens become a negative key.

Equal images get equal keys. So the trie and the caches' indices share an image as they share text, and rows
with different images part where those begin. The model's own forward computes an image, in a pass of its own.
"""

import hashlib
import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from . import _internals
from ._model import Model
from ._tokens import unpadded_rows

#: What a tokenizer or a processor returns beside the ids and the mask.
TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
#: Inputs with a row for each image. Beside a grid, `pixel_values` has a row for each patch.
IMAGE_INPUTS = ("pixel_values", "image_grid_thw", "image_position_ids")


class Image(NamedTuple):
    tokens: int
    inputs: dict[str, torch.Tensor]
    """For a pass over its tokens alone."""
    offsets: NDArray[np.int64] | None
    """`[3, tokens]`: positions in time, height and width, from that of the first. None if they count on."""
    shift: int
    """The positions that it takes, less its tokens."""

    def equals(self, other: "Image") -> bool:
        if (self.tokens, self.shift, self.inputs.keys()) != (other.tokens, other.shift, other.inputs.keys()):
            return False
        pairs = ((tensor, other.inputs[name]) for name, tensor in self.inputs.items())
        return np.array_equal(self.offsets, other.offsets) and all(itertools.starmap(torch.equal, pairs))  # type: ignore[arg-type]

    def positions(self, indices: NDArray[np.int64], shift: int) -> NDArray[np.int64]:
        """`[tokens]` or `[4, tokens]`, of its tokens at `indices` in a row with that `Row.shift`."""
        if self.offsets is None:
            return indices + shift
        return np.vstack([indices, indices[0] + shift + self.offsets])


class Images:
    """Gives each different image a key, which holds for as long as this lives."""

    def __init__(self) -> None:
        self._keys: dict[bytes, int] = {}
        #: Those of the current call.
        self.by_key: dict[int, Image] = {}

    def keyed(self, model: Model, rows: list[torch.Tensor], inputs: Mapping[str, Any]) -> list[torch.Tensor]:
        """The unpadded `rows` with keys for placeholders. `inputs` are the processor's other outputs."""
        if inputs.get("pixel_values") is None:
            return rows
        token = image_token(model)
        spans = [_spans(row.numpy() == token) for row in rows]
        pixels = _split(model, inputs, sum(map(len, spans)))
        types = _checked_token_types(model, rows, inputs)
        keyed, first = [row.clone() for row in rows], 0
        for index, (row, row_spans) in enumerate(zip(rows, spans, strict=True)):
            if row_spans and row_spans[-1][1] == len(row):
                raise ValueError(f"{model.call}: row {index} ends in an image, expected a token after it")
            own, first = pixels[first : first + len(row_spans)], first + len(row_spans)
            for (start, end), image in zip(
                row_spans, _placed(model, row, row_spans, own, types), strict=True
            ):
                keyed[index][start:end] = self._key_of(image)
        return keyed

    def shift_of(self, tokens: NDArray[Any]) -> int:
        """`Row.shift` after these."""
        return sum(self.by_key[tokens[start]].shift for start, _ in _spans(tokens < 0))

    def _key_of(self, image: Image) -> int:
        # Many rows have the image before them again, and a comparison is far quicker than a hash.
        if (last := next(reversed(self.by_key), None)) is not None and image.equals(self.by_key[last]):
            return last
        digest = hashlib.sha256(repr((image.tokens, image.shift)).encode())
        digest.update(b"" if image.offsets is None else image.offsets.tobytes())
        for name, tensor in image.inputs.items():
            digest.update(repr((name, tensor.shape, tensor.dtype)).encode())
            digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        key = self._keys.setdefault(digest.digest(), -1 - len(self._keys))
        self.by_key[key] = image
        return key


def image_token(model: Model) -> int:
    token = getattr(model.module.config, "image_token_id", None)
    if "pixel_values" not in model.arguments or not isinstance(token, int):
        raise ValueError(f"{model.call}: pixel_values is not supported, as the model has no image_token_id")
    configs = model.module.config, getattr(model.module.config, "vision_config", model.config)
    if any("visual_indicator" in field for config in configs for field in vars(config)):
        raise model.refusal("an image also changes the indicator tokens around it")
    return token


def image_around(tokens: NDArray[Any], length: int) -> tuple[int, int]:
    """The start and end of the image that a cut at `length` would divide. Without one, both are `length`."""
    return next((span for span in _spans(tokens < 0) if span[0] < length < span[1]), (length, length))


def processor_inputs(model: Model, name: str, batch: object) -> Mapping[str, Any]:
    """The whole of a batch that is a processor's output, once no input of the model would be lost."""
    if not isinstance(batch, Mapping):
        return {}
    known = {"input_ids", "attention_mask", *TOKEN_TYPES, *IMAGE_INPUTS}
    for key in sorted((batch.keys() & model.arguments) - known):
        if batch[key] is not None:
            raise ValueError(f"{model.call}: {name}[{key!r}] is not supported")
    return batch


def _spans(is_image: NDArray[np.bool_]) -> list[tuple[int, int]]:
    edges = np.flatnonzero(np.diff(is_image, prepend=False, append=False)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))


def _split(model: Model, inputs: Mapping[str, Any], count: int) -> list[dict[str, torch.Tensor]]:
    """The inputs of each image."""
    tensors = {name: inputs[name] for name in IMAGE_INPUTS if inputs.get(name) is not None}
    for name, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{model.call}: {name} is a {type(tensor).__name__}, expected a tensor")
    parts = {}
    for name, tensor in reversed(tensors.items()):  # The grid is checked before it is used.
        sizes = [1] * count
        if name == "pixel_values" and "image_grid_thw" in tensors:
            sizes = tensors["image_grid_thw"].prod(-1).tolist()
        if len(tensor) != sum(sizes):
            raise ValueError(
                f"{model.call}: {name} has {len(tensor)} rows, expected {sum(sizes)} for the {count} runs "
                "of image tokens; an image in several runs is not supported"
            )
        parts[name] = tensor.split(sizes)
    return [{name: parts[name][index] for name in tensors} for index in range(count)]


def _checked_token_types(model: Model, rows: list[torch.Tensor], inputs: Mapping[str, Any]) -> list[str]:
    """The names of those that are given. Each must mark the images and nothing else."""
    names = [name for name in TOKEN_TYPES if inputs.get(name) is not None]
    mask = {} if inputs.get("attention_mask") is None else {"attention_mask": inputs["attention_mask"]}
    for name in names:
        given = unpadded_rows(model, name, {"input_ids": inputs[name], **mask})
        if [types.tolist() for types in given] != [(row == image_token(model)).tolist() for row in rows]:
            raise ValueError(f"{model.call}: {name} other than 1 for images and 0 for text are not supported")
    return names


def _placed(
    model: Model,
    row: torch.Tensor,
    spans: list[tuple[int, int]],
    pixels: list[dict[str, torch.Tensor]],
    types: list[str],
) -> list[Image]:
    """The images of one row, with the positions that the model's `generate` would give them."""
    if not spans:
        return []
    inputs = {name: (row == image_token(model)).long()[None] for name in types}
    if "image_grid_thw" in pixels[0]:
        inputs["image_grid_thw"] = torch.cat([one["image_grid_thw"] for one in pixels]).cpu()
    positions = (
        _internals.generation_positions(model.stand_in(), row[None], inputs).reshape(-1, len(row)).numpy()
    )
    indices = np.arange(len(row))
    images, shift, expected = [], 0, np.tile(indices, (len(positions), 1))
    for (start, end), own in zip(spans, pixels, strict=True):
        image = Image(end - start, own | {name: inputs[name][:, start:end] for name in types}, None, 0)
        if len(positions) == 4:
            offsets = positions[1:, start:end] - start - shift
            image = image._replace(offsets=offsets, shift=int(positions[1, end]) - end - shift)
        expected[:, start:end] = image.positions(indices[start:end], shift)
        expected[1:, end:] += image.shift
        shift += image.shift
        images.append(image)
    lacks_axes = len(positions) == 1 and hasattr(model.module.base_model, "get_rope_index")
    if lacks_axes or not np.array_equal(positions, expected):
        raise model.refusal("its positions around an image neither count tokens nor have three more axes")
    return images
