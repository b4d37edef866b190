"""Omniglot (Lake, Salakhutdinov and Tenenbaum, 2015), from its zip files or the folders that they unpack to."""

import io
import zipfile
from collections import defaultdict
from pathlib import Path, PurePosixPath

import numpy as np
import torch
from PIL import Image, UnidentifiedImageError

DATA_HELP = "Omniglot zip files, or folders that hold them or their alphabet/character/drawing.png files"


def load(paths):
    """By alphabet, a list with a (drawings, 1, 28, 28) tensor per character. Ink is 1."""
    drawings = {}  # keyed by the last three path parts, because the published subsets overlap
    for path in paths:
        for name, data in _files(Path(path).expanduser()):
            parts = PurePosixPath(name).parts
            # The repository has other pictures too, such as its one-shot runs. macOS adds ._ files to archives.
            if len(parts) > 2 and parts[-2].startswith("character") and not parts[-1].startswith("."):
                drawings[parts[-3:]] = _pixels(name, data)
    if not drawings:
        raise SystemExit(f"--data: found no drawing in {', '.join(map(str, paths))}. Give {DATA_HELP}.")
    alphabets = defaultdict(lambda: defaultdict(list))
    for (alphabet, character, _), pixels in sorted(drawings.items()):
        alphabets[alphabet][character].append(pixels)
    return {name: [torch.stack(images) for images in characters.values()] for name, characters in alphabets.items()}


def _files(path):
    for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
        if file.suffix == ".png":
            yield file.absolute().as_posix(), file.read_bytes()
        elif file.suffix == ".zip" and not file.name.startswith("."):
            if not zipfile.is_zipfile(file):
                raise SystemExit(f"--data: {file} is missing, cut short or not a zip file. Download it again.")
            with zipfile.ZipFile(file) as archive:
                yield from ((name, archive.read(name)) for name in archive.namelist() if name.endswith(".png"))


def _pixels(name, data):
    try:
        image = Image.open(io.BytesIO(data)).convert("L").resize((28, 28), Image.Resampling.LANCZOS)
    except UnidentifiedImageError as error:
        raise SystemExit(f"--data: {name} is not a picture. Download it again.") from error
    return 1 - torch.tensor(np.asarray(image))[None] / 255
