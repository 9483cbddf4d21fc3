"""Draws ratios around 1 as an SVG of horizontal bars."""

COLOURS = ["#999999", "#0072b2", "#e69f00"]
WIDTH, ORIGIN, ROOM, BAR = 720, 210, 440, 11


def _text(x, y, words, size=12, anchor="start"):
    return f'<text x="{x:.0f}" y="{y}" font-size="{size}" text-anchor="{anchor}">{words}</text>'


def _box(x, y, width, height, colour):
    return f'<rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="{height}" fill="{colour}"/>'


def draw(title, legend, rows):
    """`rows` maps a label to one ratio for each entry of the legend."""
    scale, y = ROOM / max(abs(ratio - 1) for ratios in rows.values() for ratio in ratios), 62
    shapes = [_text(12, 22, title, 15)]
    for index, (name, colour) in enumerate(zip(legend, COLOURS, strict=True)):
        shapes += [_box(12 + 160 * index, 34, BAR, BAR, colour), _text(28 + 160 * index, 44, name)]
    for label, ratios in rows.items():
        shapes.append(_text(12, y + 2 * BAR, label))
        for ratio, colour in zip(ratios, COLOURS, strict=True):
            length = (ratio - 1) * scale
            shapes.append(_box(ORIGIN + min(length, 0), y, abs(length), BAR - 1, colour))
            shapes.append(_text(ORIGIN + max(length, 0) + 4, y + BAR - 2, f"{ratio:.3f}", 10))
            y += BAR
        y += 8
    shapes += [_box(ORIGIN - 0.5, 58, 1, y - 62, "black"), _text(ORIGIN, y + 10, "1.0", anchor="middle")]
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y + 20}" font-family="sans-serif">'
    )
    return "\n".join([head, _box(0, 0, WIDTH, y + 20, "white"), *shapes, "</svg>\n"])
