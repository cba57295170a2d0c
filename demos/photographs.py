"""Mix two photographs and separate them again. Needs scikit-image; writes photographs.png."""

import numpy as np
from PIL import Image
from skimage import data

import streambss as bss

pictures = np.column_stack([data.camera().ravel(), data.gravel().ravel()])
mixed = pictures @ [[0.6, 0.4], [0.4, 0.6]]
separated = bss.Separator().fit_transform(mixed)
print("PSNR in dB:", bss.metrics.psnr(pictures, separated).round())

# Order, sign and brightness cannot be known blindly, so take them from the originals to show them.
rows = [
    np.hstack(pair.T.reshape(2, 512, 512))
    for pair in (mixed, bss.metrics.match(pictures, separated))
]
with open("photographs.png", "xb") as file:  # noqa: PTH123
    Image.fromarray(np.vstack(rows).clip(0, 255).astype(np.uint8)).save(file)
