"""Pinned public weights, downloaded once from Hugging Face and then read from its cache."""

import errno
import hashlib
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from photograft.errors import ModelError
from photograft.io.serialization import WEIGHTS_FILENAME, read_tensors

DINO = "timm/vit_small_patch14_reg4_dinov2.lvd142m"
RESNET = "timm/resnet18.a1_in1k"
INCEPTION = "timm/inception_v3.tv_in1k"
SAM2 = "facebook/sam2.1-hiera-tiny"


class PinnedWeights(NamedTuple):
    revision: str
    sha256: str


PINNED_WEIGHTS = {
    DINO: PinnedWeights(
        "c04b5193082a8d5b0c4856c7937384a48136c5de",
        "dca70548ecd7b03ffba6172c4db403014511b5ee6073f9fca72ba9e6e602a25d",
    ),
    RESNET: PinnedWeights(
        "491b427b45c94c7fb0e78b5474cc919aff584bbf",
        "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612",
    ),
    INCEPTION: PinnedWeights(
        "393d84cc85c467d8fbc0dc81a65c04e87a32572c",
        "9c452c63a67fd03a38a78c401ba12d4be0e926df63c93403de3a29f6df20fefb",
    ),
    SAM2: PinnedWeights(
        "de431c4043854a71d8101e17995dfe596bf101a5",
        "48c14467e5cf9e51870511feb72c89688e82dd74523142c0538b663e193ac2a7",
    ),
}

_STORAGE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES)
_MAX_TIMEOUT_SECONDS = 86_400
_RETRY_DELAYS_SECONDS = (1, 2, 4, 8)


def load_pretrained_weights(repository: str) -> dict[str, Tensor]:
    """Load the pinned weights of `repository`. Hashing takes about 1 ms per MB, so every load verifies."""
    revision, expected_sha256 = PINNED_WEIGHTS[repository]
    path = _fetch_weights(repository, revision).resolve()
    with path.open("rb") as file:
        sha256 = hashlib.file_digest(file, "sha256").hexdigest()
    if sha256 != expected_sha256:
        raise ModelError(
            f"The downloaded weights {path} are damaged; delete that file and run again. "
            f"Expected SHA-256 {expected_sha256}, got {sha256}."
        )
    return read_tensors(path)


def _fetch_weights(repository: str, revision: str) -> Path:
    from huggingface_hub import try_to_load_from_cache

    cached_path = try_to_load_from_cache(repository, WEIGHTS_FILENAME, revision=revision)
    if isinstance(cached_path, str):
        return Path(cached_path)
    try:
        return Path(_download_weights(repository, revision))
    except Exception as error:  # the hub client lets its HTTP library's own errors through
        if isinstance(error, OSError) and error.errno in _STORAGE_ERRNOS:
            raise ModelError(
                f"The weights {repository} cannot be stored ({error.strerror}); "
                "set HF_HOME to a writable directory with free space."
            ) from error
        raise ModelError(
            f"The weights {repository} cannot be downloaded ({type(error).__name__}); "
            "connect to huggingface.co once, or copy its cache (HF_HOME) from another machine."
        ) from error


def _download_weights(repository: str, revision: str) -> str:
    from huggingface_hub import constants, get_hf_file_metadata, hf_hub_download, hf_hub_url
    from huggingface_hub.errors import HfHubHTTPError

    # The client prefers this setting to any argument, and a value above 24 days overflows its socket poll.
    timeout = constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    # With no network this fails at once, where the download would retry for half a minute.
    with suppress(HfHubHTTPError):  # any HTTP status proves that the server is reachable
        get_hf_file_metadata(hf_hub_url(repository, WEIGHTS_FILENAME, revision=revision), timeout=timeout)
    for delay in _RETRY_DELAYS_SECONDS:
        try:
            return hf_hub_download(repository, WEIGHTS_FILENAME, revision=revision)
        except HfHubHTTPError as error:
            # The client retries 429 on every request, but 5xx only on HEAD.
            if error.response.request.method != "GET" or not error.response.is_server_error:
                raise
        time.sleep(delay)
    return hf_hub_download(repository, WEIGHTS_FILENAME, revision=revision)


def load_dino_weights() -> dict[str, Tensor]:
    """Return the DINOv2 weights in float16, as a model directory stores them."""
    return {name: tensor.half() for name, tensor in load_pretrained_weights(DINO).items()}
