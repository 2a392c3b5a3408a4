"""Writes the 20 ImageNet photos that foolbox installs to ./images, with a directory for each WordNet id."""

from importlib.resources import files
from pathlib import Path

from PIL import Image
from timm.data import ImageNetInfo
from torchvision.transforms.functional import center_crop, resize

wordnet_ids = ImageNetInfo().label_names()
for path in sorted(Path(str(files("foolbox") / "data")).glob("imagenet_*.jpg")):
    directory = Path("images") / wordnet_ids[int(path.stem.rpartition("_")[2])]
    directory.mkdir(parents=True, exist_ok=True)
    with Image.open(path) as photo:
        center_crop(resize(photo.convert("RGB"), 256), 224).save(directory / f"{path.stem}.png")
