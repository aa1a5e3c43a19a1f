"""Filters and affine warps for batches [n, SIDE, SIDE] of grayscale thumbnails with values from 0 to 255."""

from collections.abc import Callable, Iterator
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from unlearn_core.data.catalog import SampleTable
from unlearn_core.data.images.preprocessing import ImagePreprocessing
from unlearn_core.data.near_duplicates.neighbors import read_chunks

SIDE = 32
_MAX_FILL_VALUE = 12
_FILL_FRACTION, _BACKGROUND_FRACTION = 0.35, 0.55


def get_thumbnail_preprocessing(pixels: ImagePreprocessing) -> ImagePreprocessing:
    """Returns the preprocessing of thumbnails, for a model whose own is `pixels`."""
    return ImagePreprocessing(
        size=SIDE, crop_mode="squash", mean=(0.0,), std=(1 / 255,), levels=pixels.levels
    )


def read_thumbnails(samples: SampleTable, pixels: ImagePreprocessing) -> Iterator[Tensor]:
    """Yields chunks of uint8 thumbnails. Each shows the whole image, whatever the model's crop."""
    preprocessing = get_thumbnail_preprocessing(pixels)
    for images in read_chunks(samples, preprocessing):
        yield map_batches(lambda batch: preprocessing.to_inputs(batch)[:, 0].round().byte(), images)


def map_batches(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """Applies `function` to batches of rows, which fit a CPU's cache, and concatenates the results."""
    batch_size = 128 if tensors[0].is_cpu else 4096
    batches = zip(*(tensor.split(batch_size) for tensor in tensors), strict=True)
    return torch.cat([function(*batch) for batch in batches])


@cache
def _build_gaussian_matrix(side: int, sigma: float, device: torch.device) -> Tensor:
    offsets = torch.arange(side)[:, None] - torch.arange(side)
    # Truncation avoids denormal weights, which are slow on a CPU.
    weights = (-0.5 * (offsets / sigma) ** 2).exp() * (offsets.abs() <= 4 * sigma)
    return F.normalize(weights, p=1, dim=0).to(device)


def blur_images(images: Tensor, sigma: float) -> Tensor:
    """Applies a Gaussian filter with a standard deviation of `sigma` pixels."""
    matrix = _build_gaussian_matrix(images.shape[-1], sigma, images.device)
    rows = (images @ matrix).flatten(0, -3)
    return torch.bmm(matrix.T.contiguous().expand_as(rows), rows).view_as(images)


def mask_black_fill(images: Tensor) -> Tensor:
    """Returns 0 on and beside the black areas that a rotation, shift or cutout leaves, and 1 elsewhere.

    The outline of a black background is content, so the mask fades out as the black fraction rises from
    `_FILL_FRACTION` to `_BACKGROUND_FRACTION`. A hard limit would separate two versions of one image.
    """
    is_black = F.pad(images <= _MAX_FILL_VALUE, (1, 1, 1, 1), value=True)
    is_black = is_black[:, 1:] & is_black[:, :-1]
    is_fill = F.pad(is_black[:, :, 1:] & is_black[:, :, :-1], (1, 1, 1, 1))
    for offset in (1, 2):
        is_fill = is_fill[:, offset:] | is_fill[:, :-offset]
        is_fill = is_fill[:, :, offset:] | is_fill[:, :, :-offset]
    is_fill = is_fill.float()
    excess = (is_fill.mean((1, 2), keepdim=True) - _FILL_FRACTION) / (_BACKGROUND_FRACTION - _FILL_FRACTION)
    return 1 - is_fill * (1 - excess.clamp(0, 1))


def extract_band(images: Tensor, sigmas: tuple[float, float], mask: Tensor) -> Tensor:
    """Returns a difference of Gaussians with local contrast normalization.

    It is invariant to brightness and contrast, and a high-contrast edit changes it only locally.

    Args:
        images: The thumbnails, as floats.
        sigmas: The standard deviations of the two Gaussians, in pixels.
        mask: Each pixel's weight, from 0 to 1.
    """
    masked = images * mask
    narrow, wide = (blur_images(masked, sigma) / (blur_images(mask, sigma) + 1e-6) for sigma in sigmas)
    band = (narrow - wide) * mask
    energy = blur_images(band.square(), 1.5 * sigmas[1])
    return band * (energy + 0.2 * energy.mean((1, 2), keepdim=True) + 0.01).rsqrt()


def compute_gradients(images: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the central differences along x and y, per pixel."""
    padded = F.pad(images, (1, 1, 1, 1), "replicate") / 2
    return padded[:, 1:-1, 2:] - padded[:, 1:-1, :-2], padded[:, 2:, 1:-1] - padded[:, :-2, 1:-1]


def build_grid(side: int, device: torch.device) -> Tensor:
    """Returns the pixel centers [side * side, 3] as homogeneous (x, y, 1), in an image from -1 to 1."""
    centers = (torch.arange(side, device=device) + 0.5) * 2 / side - 1
    y, x = torch.meshgrid(centers, centers, indexing="ij")
    return torch.stack([x, y, torch.ones_like(x)], -1).view(-1, 3)


def sample_points(images: Tensor, points: Tensor, mode: str = "bilinear") -> Tensor:
    """Interpolates `images` at `points` [n, m, 2], and returns [n, m]."""
    return F.grid_sample(images[:, None], points[:, None], mode, "border", align_corners=False)[:, 0, 0]


def is_inside(points: Tensor) -> Tensor:
    """Returns which of `points` [..., 2] lie between the image's outermost pixel centers."""
    limit = 1 - 0.5 / SIDE
    return (points[..., 0].abs() < limit) & (points[..., 1].abs() < limit)
