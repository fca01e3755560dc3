"""Draw coloured shapes, and write a chat about each: python examples/draw_shapes.py FOLDER"""

import json
import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw

COLOURS = ("red", "green", "blue", "yellow")
SHAPES = ("circle", "square", "triangle")
QUESTION = "What is this?"


def draw(pick: random.Random, colour: str, shape: str) -> Image.Image:
    width, height = pick.randint(200, 320), pick.randint(200, 320)
    radius = pick.randint(45, 85)
    x, y = pick.randint(radius, width - radius), pick.randint(radius, height - radius)
    picture = Image.new("RGB", (width, height), "white")
    pen, box = ImageDraw.Draw(picture), (x - radius, y - radius, x + radius, y + radius)
    if shape == "circle":
        pen.ellipse(box, colour)
    elif shape == "square":
        pen.rectangle(box, colour)
    else:
        pen.regular_polygon((x, y, radius), 3, fill=colour)
    return picture


def write_split(folder: Path, name: str, count: int) -> None:
    """Every colour meets every shape equally often."""
    pick = random.Random(name)
    with (folder / f"{name}.jsonl").open("w") as file:
        for number in range(count):
            colour, shape, path = COLOURS[number % 4], SHAPES[number % 3], f"{name}-{number}.png"
            draw(pick, colour, shape).save(folder / path)
            messages = [
                {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]},
                {"role": "assistant", "content": f"{shape}, {colour}"},
            ]
            print(json.dumps({"messages": messages, "images": [path]}), file=file)


if __name__ == "__main__":
    out = Path(sys.argv[1] if len(sys.argv) > 1 else "shapes")
    out.mkdir(parents=True, exist_ok=True)
    write_split(out, "train", 36)
    write_split(out, "test", 12)
    print(f"Wrote train.jsonl, test.jsonl and their pictures to {out}.")
