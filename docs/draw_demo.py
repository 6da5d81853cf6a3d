"""Draw the pictures of the demo: python docs/draw_demo.py"""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import matplotlib.pyplot as plt
import numpy as np
import SimpleITK as sitk
from playwright.sync_api import sync_playwright

import itkcnnreg
from itkcnnreg.synthetic.sectioning import mount
from itkcnnreg.synthetic.specimen import larva

before = mount(larva(), angle=180, shift=25, damaged=True).images
stack = itkcnnreg.align_stack(before)
volume = stack.resample()
x, y, _ = volume.TransformPhysicalPointToIndex((*stack.record.focus[:2], 0))
after = sitk.GetArrayFromImage(volume[x - 128 : x + 128, y - 128 : y + 128])

figure, rows = plt.subplots(2, 6, figsize=(10.4, 3.6), layout="constrained")
for panels, name, planes in zip(rows, ("Before", "After"), (before, after), strict=True):
    pictures = {f"section {k}": planes[k] for k in (18, 19, 20, 21)}
    pictures |= {"x\N{EN DASH}z cut": planes[:, 128], "y\N{EN DASH}z cut": planes[:, :, 128]}
    for panel, (title, picture) in zip(panels, pictures.items(), strict=True):
        panel.imshow(np.asarray(picture), extent=(0, 1, 1, 0), interpolation="nearest")
        panel.set(xticks=[], yticks=[], title=title if name == "Before" else "")
    panels[0].set_ylabel(name, size=13)
figure.savefig(Path(__file__).with_name("demo.jpg"), dpi=110, pil_kwargs={"quality": 88})

with TemporaryDirectory() as folder, sync_playwright() as playwright:
    stack.save(Path(folder, "demo"))
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
    page = browser.new_page(viewport={"width": 1060, "height": 700})
    page.goto(Path(folder, "demo", "report.html").as_uri())
    page.locator("#slider").fill("20")
    for key in "eeeeeeee":
        page.keyboard.press(key)
    page.wait_for_timeout(500)
    page.locator("#sections").screenshot(path=Path(__file__).with_name("correcting.jpg"))
