"""A prompt with images, as the model's own processor encodes it."""

from pathlib import Path

import numpy as np
import transformers
from torch import Tensor

from ..hf.architectures.multimodal import ORIGIN
from ..hf.weights.configs import read_config
from ..hf.weights.hub import TEXT_FILES, fetch
from ..optional import require


def encode_with_images(
    model: str, paths: list[str], text: str, system: str | None
) -> tuple[list[int], dict[str, Tensor]]:
    """Return the ids of a user's turn that has the images before `text`, and the other inputs."""
    folder = fetch(model, TEXT_FILES)
    if not hasattr(read_config(folder), ORIGIN):
        raise ValueError(f"--image needs a multimodal model, and {model} is a text model")
    images = [read_image(path) for path in paths]
    processor = transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=False)
    for token in processor.tokenizer.added_tokens_decoder.values():
        if token.special and token.content in f"{system or ''}\n{text}":
            raise ValueError(
                f"the prompt has {token.content}, which beside --image would be read as a control "
                "token and not as text"
            )

    content = [{"type": "image", "image": image} for image in images]
    chat = [{"role": "user", "content": [*content, {"type": "text", "text": text}]}]
    if system is not None:
        chat.insert(0, {"role": "system", "content": [{"type": "text", "text": system}]})
    inputs = processor.apply_chat_template(
        chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    inputs.pop("attention_mask", None)
    return inputs.pop("input_ids")[0].tolist(), dict(inputs)


def read_image(path: str) -> object:
    """Read a file as a viewer shows it: upright by its EXIF tag, and on white where it is clear."""
    require("PIL", "images")
    from PIL import Image, ImageOps

    try:
        with Image.open(Path(path).expanduser()) as opened:
            image = ImageOps.exif_transpose(opened)
    except FileNotFoundError:
        raise
    except (OSError, Image.DecompressionBombError) as error:
        raise ValueError(f"{path} cannot be read as an image: {error}") from None

    if image.mode.startswith("I;16"):  # a conversion would clip its greys to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    white = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
