"""Draws ratios around 1 as an SVG of horizontal bars."""

COLOURS = ["#999999", "#0072b2", "#e69f00"]
# These are in pixels.
WIDTH = 720
X_OF_ONE = 210
LONGEST_BAR = 440
BAR_HEIGHT = 11
TOP = 62


def _text(x, y, words, size=12, anchor="start"):
    return f'<text x="{x:.0f}" y="{y}" font-size="{size}" text-anchor="{anchor}">{words}</text>'


def _box(x, y, width, height, colour):
    return f'<rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="{height}" fill="{colour}"/>'


def draw(title, legend, rows):
    """Returns the SVG's text. `rows` maps a label to one ratio for each entry of the legend."""
    shapes = [_text(12, 22, title, 15)]
    for index, (name, colour) in enumerate(zip(legend, COLOURS, strict=True)):
        shapes.append(_box(12 + 160 * index, 34, BAR_HEIGHT, BAR_HEIGHT, colour))
        shapes.append(_text(28 + 160 * index, 44, name))

    scale = LONGEST_BAR / max(abs(ratio - 1) for ratios in rows.values() for ratio in ratios)
    y = TOP
    for label, ratios in rows.items():
        shapes.append(_text(12, y + 2 * BAR_HEIGHT, label))
        for ratio, colour in zip(ratios, COLOURS, strict=True):
            length = (ratio - 1) * scale
            shapes.append(_box(X_OF_ONE + min(length, 0), y, abs(length), BAR_HEIGHT - 1, colour))
            shapes.append(_text(X_OF_ONE + max(length, 0) + 4, y + BAR_HEIGHT - 2, f"{ratio:.3f}", 10))
            y += BAR_HEIGHT
        y += 8
    shapes.append(_box(X_OF_ONE - 0.5, TOP - 4, 1, y - TOP, "black"))
    shapes.append(_text(X_OF_ONE, y + 10, "1.0", anchor="middle"))

    height = y + 20
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" font-family="sans-serif">'
    )
    background = _box(0, 0, WIDTH, height, "white")
    return "\n".join([opening, background, *shapes, "</svg>\n"])
